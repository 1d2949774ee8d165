"""Buttons, laid out so that a phone shows their labels whole."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sayso.channels.markup.measure import utf16_head, utf16_length, width_of
from sayso.runtime.core.values import Button

ROW_COLUMNS = 30  # About what fits across a phone, shared equally among a row's buttons.
ROW_BUTTONS = 5
LABEL_UNITS = 75  # Slack's limit, the tightest. Counted in UTF-16, which is safe everywhere.


def rows(buttons: Sequence[Button], most: int) -> list[list[Button]]:
    """In order, short labels side by side and long ones alone, in at most so many rows."""
    buttons = [replace(button, label=_clipped(button.label)) for button in buttons]
    laid: list[list[Button]] = []
    for button in buttons:
        if laid and _fits([*laid[-1], button]):
            laid[-1].append(button)
        else:
            laid.append([button])
    if len(laid) <= most:
        return laid
    each = math.ceil(len(buttons) / most)
    return [buttons[start : start + each] for start in range(0, len(buttons), each)]


def _fits(row: list[Button]) -> bool:
    widest = max(width_of(button.label) for button in row)
    return len(row) <= ROW_BUTTONS and widest * len(row) <= ROW_COLUMNS


def _clipped(label: str) -> str:
    return label if utf16_length(label) <= LABEL_UNITS else utf16_head(label, LABEL_UNITS - 1) + "…"
