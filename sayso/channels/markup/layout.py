"""Lays out buttons in rows, so that a phone shows their whole labels.

Measures text: its length as a platform counts it, and its width on a screen.
"""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from sayso.runtime.core.values import Button

ROW_COLUMNS = 30  # About the width of a phone, which the buttons of a row share equally.
ROW_BUTTONS = 5
LABEL_UNITS = 75  # Slack's limit, the tightest. Counted in UTF-16, which is safe everywhere.


def button_rows(buttons: Sequence[Button], max_rows: int) -> list[list[Button]]:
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


def utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def utf16_head(text: str, units: int) -> str:
    """Return the start of the text that fits in this many UTF-16 code units."""
    return text.encode("utf-16-le")[: 2 * units].decode("utf-16-le", "ignore")


def width_of(text: str) -> int:
    """Return the width in a monospace font, where CJK and emoji take two columns, accents none."""
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)
