"""Converts text in fonts such as Symbol, which draw `μ` where the file has an `m`, to Unicode."""

import re

LEFT_OUT = "[Symbol left out]"

# The Symbol font's characters, by the code of the first in each stretch.
_SYMBOL = {
    0x21: "!∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾"
    "αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
    0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑",
    0xF1: "⟩∫",
}
_FONTS = {
    "symbol": {chr(code): c for first, row in _SYMBOL.items() for code, c in enumerate(row, first)},
    "wingdings": dict(zip("oq¨ûüýþßàçè§ln\x9fØJKL(*", "☐☐☐✗✓☒☑←→←→▪●■•➢☺😐☹☎✉", strict=True)),
    "wingdings 2": dict(zip("£OPRST", "☐✗✓☑☒☒", strict=True)),
    "wingdings 3": {},
    "webdings": {},
}
# Office stores such a character either under its code or under that code plus 0xF000.
_CODE = re.compile("[!-\x9f\xa1-\xff\uf020-\uf0ff]")


def is_symbolic(font: str) -> bool:
    return _name(font) in _FONTS


def in_unicode(text: str, font: str) -> str:
    """The characters that a reader sees when the text is shown in this font."""
    if (drawn := _FONTS.get(_name(font))) is None:
        return text
    drawn = drawn | {" ": " "}
    return _CODE.sub(lambda found: drawn.get(chr(ord(found[0]) & 0xFF), LEFT_OUT), text)


def _name(font: str) -> str:
    return font.partition(",")[0].strip("'\" ").lower()
