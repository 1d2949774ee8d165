"""Writes CSV that a spreadsheet opens with its text still as text."""

import csv
import io
import re
from collections.abc import Iterable
from datetime import date

Cell = str | int | float | date | None

BYTE_ORDER_MARK = "\ufeff".encode()  # Without it, Excel does not read the file as UTF-8.
# Text that would be read as a formula or an error, or that starts with the escaping quote itself.
_FORMULA = re.compile(r"\s*[=+\-@#\uff1d\uff0b\uff0d\uff20]|['\t\r\n]")
# The letters that can be part of a number, a date or a time.
_IN_A_VALUE = re.compile(
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}|[ap]m?|e|[年月日]", re.IGNORECASE
)
_LETTER = re.compile(r"[^\W\d_]")


def lines(rows: Iterable[Iterable[Cell]]) -> bytes:
    """Encode rows. Text that a spreadsheet would run or convert gets a `'` before it."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(_escaped, row) for row in rows)
    return text.getvalue().encode()


def _escaped(cell: Cell) -> Cell:
    if isinstance(cell, float):  # `str` would use an exponent for a small cost.
        return f"{cell:.9f}".rstrip("0").rstrip(".")
    if isinstance(cell, str) and (_FORMULA.match(cell) or _would_be_converted(cell)):
        return f"'{cell}"
    return cell


def _would_be_converted(text: str) -> bool:
    """Whether text looks like a value, as `007`, `12e45`, `3-4`, `Mar 1` and `true` do."""
    if text.strip().lower() in ("true", "false"):
        return True
    return any(map(str.isdigit, text)) and not _LETTER.search(_IN_A_VALUE.sub("", text))
