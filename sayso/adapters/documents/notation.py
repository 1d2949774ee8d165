"""How superscripts, comments and omissions are written in a document's text, in every format."""

import re

ENCRYPTED = "It is encrypted. Send a copy without the password."
SCAN = "[Page {} is a scan, which can only be read as a picture]"
TOO_LONG = "[The document goes on. It is too long to be read beyond this point.]"

_PLAIN = "0123456789+-−=()"
_RAISED = str.maketrans(_PLAIN, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾")
_LOWERED = str.maketrans(_PLAIN, "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎")
_NEEDS_NO_MARK = re.compile(r"st|nd|rd|th|[®™©*†‡]*")


def format_script(text: str, *, up: bool) -> str:
    """Format a superscript or subscript: `⁶` if Unicode has the characters, otherwise `^(n+1)`."""
    if _NEEDS_NO_MARK.fullmatch(core := text.strip()):
        return text
    if set(core) <= set(_PLAIN):
        return text.translate(_RAISED if up else _LOWERED)
    return text.replace(core, f"{'^' if up else '_'}({core})")


def strike_through(text: str) -> str:
    return text.replace(core, f"~~{core}~~") if (core := text.strip()) else text


def formula_link(formula: str) -> str:
    """Return the text to add to a cell with a HYPERLINK formula: the address or the formula."""
    if "HYPERLINK(" not in formula.upper():
        return ""
    written = re.match(r'(?i)\s*HYPERLINK\(\s*"([^"]*)"\s*[,;)]', formula)
    return f" ({written[1]})" if written else f" (={formula})"


def comment(author: str | None, text: str) -> str:
    by = f" by {author.strip()}" if author and author.strip() else ""
    return f" [Comment{by}: {' '.join(text.split())}]"
