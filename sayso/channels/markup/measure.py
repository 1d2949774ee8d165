"""How long a text is to a platform, and how wide on a screen."""

import unicodedata


def utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def utf16_head(text: str, units: int) -> str:
    return text.encode("utf-16-le")[: 2 * units].decode("utf-16-le", "ignore")


def width_of(text: str) -> int:
    """Columns in a monospace font, where CJK and emoji take two and accents none."""
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)
