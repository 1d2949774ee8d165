"""Lays out buttons in rows, so that a phone shows their whole labels."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sayso.channels.markup.measure import utf16_head, utf16_length, width_of
from sayso.runtime.core.values import Button

ROW_COLUMNS = 30  # About the width of a phone, which the buttons of a row share equally.
ROW_BUTTONS = 5
LABEL_UNITS = 75  # Slack's limit, the tightest. Counted in UTF-16, which is safe everywhere.


def rows(buttons: Sequence[Button], max_rows: int) -> list[list[Button]]:
    """Arrange buttons in order, with short labels side by side and long labels alone."""
    buttons = [replace(button, label=_clip(button.label)) for button in buttons]
    layout: list[list[Button]] = []
    for button in buttons:
        if layout and _fits([*layout[-1], button]):
            layout[-1].append(button)
        else:
            layout.append([button])
    if len(layout) <= max_rows:
        return layout
    per_row = math.ceil(len(buttons) / max_rows)
    return [buttons[start : start + per_row] for start in range(0, len(buttons), per_row)]


def _fits(row: list[Button]) -> bool:
    widest = max(width_of(button.label) for button in row)
    return len(row) <= ROW_BUTTONS and widest * len(row) <= ROW_COLUMNS


def _clip(label: str) -> str:
    return label if utf16_length(label) <= LABEL_UNITS else utf16_head(label, LABEL_UNITS - 1) + "…"
