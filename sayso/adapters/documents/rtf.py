"""RTF files. What anydoc would drop or misread is first rewritten as ordinary text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sayso.adapters.documents.markdown import MarkdownWriter
from sayso.adapters.documents.notation import format_script
from sayso.adapters.documents.symbols import in_unicode, is_symbolic

_GROUP = re.compile(r"\{(?:\\\*)?\\(header|footer|annotation)[lrf]?(?![a-z]) ?")
_SHIFT = re.compile(
    r"(\\(super|sub)(?![a-z])(?:\s*\\(?!chftn|nosupersub|endash|u-?\d)[a-z]+-?\d*)*+ ?[\r\n]*)"
    r"((?:[^\\{};]|\\'[0-9a-f]{2}|\\(?:uc?-?\d+|endash) ?)++)(?=[\\{}])",
    re.ASCII,
)
_FONT = re.compile(r"\\f(\d+)(?:\\[a-z]+\d*| |\{[^{}]*\})*+([\w ]+)(?:\{[^{}]*\})?;")
_SYMBOL_FIELD = re.compile(
    r'\{\\field\s*\{\\\*\\fldinst\s*SYMBOL (\d{1,3}) \\\\f "([^"]+)"[^{}]*\}'
    r"\s*\{\\fldrslt[^{}]*\}\}"
)
_TOKEN = re.compile(r"(?s)\\([a-zA-Z]+)(-?\d+)? ?|\\'([0-9a-fA-F]{2})|\\.|[{}]|[^\\{}]+")
_NOT_TEXT = "fonttbl stylesheet listtable listtext pntext pict objdata fldinst bkmkstart".split()


class _Group(NamedTuple):
    font: str = ""
    fallback: int = 1  # How many characters follow a Unicode escape, for older readers.
    is_text: bool = True


def read(data: bytes) -> str:
    def label(found: re.Match[str]) -> str:
        return f"{{ [{found[1].replace('annotation', 'comment').title()}] "

    source = _SHIFT.sub(
        lambda found: (
            found[1] + _escape_text(format_script(found[3], up=found[2] == "super"), above=255)
        ),
        data.decode("latin-1"),
    )
    source = _SYMBOL_FIELD.sub(
        lambda found: _escape_text(in_unicode(chr(int(found[1])), found[2])), source
    )
    if fonts := {number: name for number, name in _FONT.findall(source) if is_symbolic(name)}:
        source = "".join(_with_symbols(source, fonts))
    return MarkdownWriter(_GROUP.sub(label, source).encode("latin-1"), "rtf").text()


def _with_symbols(source: str, fonts: dict[str, str]) -> Iterator[str]:
    """The source in pieces, with Unicode escapes for the text that is set in these fonts."""
    group, outer, skip = _Group(), [], 0
    for token in _TOKEN.finditer(source):
        piece, (word, number, byte) = token[0], token.groups()
        if piece == "{":
            outer.append(group)
        elif piece == "}":
            group, skip = outer.pop() if outer else group, 0
        elif word in ("f", "plain"):
            group = group._replace(font=fonts.get(number, ""))
        elif word == "uc":
            group = group._replace(fallback=int(number or 1))
        elif word in _NOT_TEXT:
            group = group._replace(is_text=False)
        elif group.font and group.is_text:
            if word == "u" and number:
                code, skip = int(number) % 0x10000, group.fallback
                piece = _escape_text(in_unicode(chr(code), group.font), above=0)
            elif byte or not piece.startswith("\\"):
                text = chr(int(byte, 16)) if byte else re.sub("[\r\n]", "", piece)
                text, skip = text[skip:], max(0, skip - len(text))
                # A caret here is the marker that `format_script` gave to a superscript.
                shown = "^(".join(in_unicode(part, group.font) for part in text.split("^("))
                piece = _escape_text(shown, above=0) or "{}"
        yield piece


def _escape_text(text: str, above: int = 127) -> str:
    """RTF for a text, in which each character above the given code is a Unicode escape."""

    def escape(character: str) -> str:
        units = memoryview(character.encode("utf-16", "surrogatepass")).cast("h")[1:]
        return "{\\uc0" + "".join(f"\\u{unit} " for unit in units) + "}"

    return "".join(escape(c) if ord(c) > above else c for c in text)
