"""The phrases on a PDF page and their positions, from the characters that PDFium finds."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pypdfium2 import raw

from sayso.adapters.documents.notation import format_script

_HYPHENS = "\x02\ufffe"  # PDFium's marks for a hyphen at the end of a line.
_WORD = re.compile(rf"[^\s{_HYPHENS}]+[{_HYPHENS}]?")
_INNER_DIGIT = re.compile(r"[^\W\d]\d+\D|\d[^\w]$")


@dataclass(slots=True)
class Phrase:
    """Text on one line without a wide gap: a table's cell, or a line of a column."""

    text: str
    left: float
    right: float
    y: float  # The baseline, counted upwards.
    size: float  # The height of its font.


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float


class Characters:
    """Positions are given as if the page were turned so that most of its text is upright."""

    def __init__(self, text_page: Any) -> None:
        self._page, count = text_page.raw, text_page.count_chars()
        self.text: str = text_page.get_text_range()
        # PDFium skips unknown characters here, which shifts the indexes.
        if len(self.text) != count:
            codes = (raw.FPDFText_GetUnicode(self._page, index) for index in range(count))
            self.text = "".join(chr(code) if 0 < code < 0x110000 else "\ufffd" for code in codes)
        sample = [i for i in range(0, count, count // 20 + 1) if not self.text[i].isspace()]
        turns = Counter(map(self._turns_at, sample))
        self._turns = max(turns, key=turns.__getitem__, default=0)
        unknown = sum(raw.FPDFText_HasUnicodeMapError(self._page, index) == 1 for index in sample)
        self.garbled = unknown > len(sample) / 2  # The fonts do not say which letters they draw.
        self._box, self._x, self._y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()

    def phrases(self) -> list[Phrase]:
        found: list[Phrase] = []
        last, end, was_sideways = None, 0, False
        for word in _WORD.finditer(self.text):
            spaced, pieces = word.start() > end, list(self._pieces(word[0], word.start()))
            odd = was_sideways or len(pieces) > 1
            if sideways := odd and self._turns_at(word.start()) != self._turns:
                # A turned heading or a stamp is written whole, at the place where it starts.
                pieces[0].text, pieces[1:] = word[0], []
            if sideways and was_sideways and last and abs(last.left - pieces[0].left) < 3:
                last.text += (" " if spaced else "") + pieces.pop().text
            for piece in pieces:
                if last is None or sideways or not join(last, piece, spaced=spaced):
                    found.append(last := piece)
                spaced = False
            end, was_sideways = word.end(), sideways
        for phrase in found:
            whole = phrase.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            phrase.text = re.sub(f"[{_HYPHENS}]", "-", whole)
        return found

    def upright(self, box: Box) -> Box:
        """A box on the page, turned as the phrases are."""
        for _ in range(self._turns):
            box = Box(-box.top, box.left, -box.bottom, box.right)
        return box

    def _turns_at(self, index: int) -> int:
        return round(float(raw.FPDFText_GetCharAngle(self._page, index)) / (math.pi / 2)) % 4

    def _pieces(self, word: str, start: int) -> Iterator[Phrase]:
        """A word, in several pieces if a part of it is raised or lowered."""
        piece = self._at(start, word)
        if len(word) > 1:
            last = self._at(start + len(word) - 1, "")
            if abs(last.y - piece.y) < 0.05 * piece.size and not _INNER_DIGIT.search(word):
                piece.left, piece.right = min(piece.left, last.left), max(piece.right, last.right)
            else:
                piece.text = word[0]
                for index, character in enumerate(word[1:], start + 1):
                    if abs((current := self._at(index, character)).y - piece.y) < 0.05 * piece.size:
                        piece.text, piece.right = (
                            piece.text + character,
                            max(piece.right, current.right),
                        )
                    else:
                        yield piece
                        piece = current
        yield piece

    def _at(self, index: int, text: str) -> Phrase:
        box = self._box
        raw.FPDFText_GetLooseCharBox(self._page, index, box)
        raw.FPDFText_GetCharOrigin(self._page, index, self._x, self._y)
        match self._turns:  # Clockwise.
            case 0:
                return Phrase(text, box.left, box.right, self._y.value, box.top - box.bottom)
            case 1:
                return Phrase(text, -box.top, -box.bottom, self._x.value, box.right - box.left)
            case 2:
                return Phrase(text, -box.right, -box.left, -self._y.value, box.top - box.bottom)
        return Phrase(text, box.bottom, box.top, -self._x.value, box.right - box.left)


def join(phrase: Phrase, piece: Phrase, *, spaced: bool) -> bool:
    """Append a piece to a phrase if it adjoins either side, as some scripts run leftwards."""
    gap, rise = max(piece.left - phrase.right, phrase.left - piece.right), piece.y - phrase.y
    if gap > 0.7 * phrase.size or abs(rise) > 0.6 * phrase.size:
        return False
    text = piece.text
    if abs(rise) > 0.05 * phrase.size and piece.size < 0.9 * phrase.size:
        text = format_script(text, up=rise > 0)
    elif rise < -0.1 * piece.size and phrase.size < 0.9 * piece.size and len(phrase.text) < 4:
        phrase.text = format_script(phrase.text, up=True)  # A footnote's number, before the note.
        phrase.y, phrase.size = piece.y, piece.size
    else:
        phrase.y, phrase.size = piece.y, max(phrase.size, piece.size)
    phrase.text += f" {text}" if spaced and not 0.1 * phrase.size > gap > -phrase.size else text
    phrase.left, phrase.right = min(phrase.left, piece.left), max(phrase.right, piece.right)
    return True
