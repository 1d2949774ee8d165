"""Measures text: its length as a platform counts it, and its width on a screen."""

import unicodedata


def utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def utf16_head(text: str, units: int) -> str:
    """Return the start of the text that fits in this many UTF-16 code units."""
    return text.encode("utf-16-le")[: 2 * units].decode("utf-16-le", "ignore")


def width_of(text: str) -> int:
    """Return the width in a monospace font, where CJK and emoji take two columns, accents none."""
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)
