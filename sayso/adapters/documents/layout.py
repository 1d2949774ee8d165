"""Positioned text from a PDF page, laid out with spaces so that values stay under their headings.

A PDF has no tables, only text at positions. Guessing the cells moves or loses values, whereas
alignment can be read by a model as it is by a person.
"""

import re
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from pdf_inspector import TextItem

from sayso.adapters.documents.notation import shifted

MAX_INDENT = 300  # In characters.
PROSE_CHARACTERS, PROSE_LINES = 20, 5
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]")
_LEADER = re.compile(r"(?:\. ?){8,}")


@dataclass(slots=True)
class Phrase:
    """Text on one line without a wide gap: a table's cell, or a line of a column."""

    text: str
    left: float
    right: float
    y: float
    size: float


Line = list[Phrase]


def text(items: list[TextItem]) -> str:
    upright = [item for item in items if min(item.rotation, 360 - item.rotation) < 5]
    turned = [item.text for item in items if min(item.rotation, 360 - item.rotation) >= 5]
    blocks = _columns([_phrases(line) for line in _lines(upright)])
    return _LEADER.sub("... ", "\n\n".join([*map(_aligned, filter(None, blocks)), *turned]))


def _lines(items: list[TextItem]) -> list[list[TextItem]]:
    lines: list[list[TextItem]] = []
    top = size = 0.0
    for item in sorted(items, key=lambda item: item.baseline_shift - item.y):
        y = item.y - item.baseline_shift
        if not lines or top - y > 0.45 * max(size, item.font_size):
            lines.append([])
            top, size = y, item.font_size
        lines[-1].append(item)
    return lines


def _phrases(items: list[TextItem]) -> Line:
    line: Line = []
    for item in sorted(items, key=lambda item: item.x):
        last, words, right = line[-1] if line else None, item.text, item.x + item.width
        if last is None or item.x - last.right > 0.8 * min(last.size, 1.5 * item.font_size):
            line.append(Phrase(words, item.x, right, item.y, item.font_size))
            continue
        rise = item.y - last.y
        if item.font_size < 0.85 * last.size and abs(rise) > 0.05 * last.size:
            words = shifted(words, up=rise > 0)
        else:
            last.y, last.size = item.y, item.font_size
        space = " " * (abs(item.x - last.right) > 0.15 * last.size)
        backwards = _RIGHT_TO_LEFT.search(last.text + words)
        last.text = space.join((words, last.text) if backwards else (last.text, words))
        last.right = max(last.right, right)
    for phrase in line:
        phrase.text = " ".join(phrase.text.split())
    return line


def _columns(lines: list[Line]) -> list[list[Line]]:
    """Blocks of lines in reading order: columns of prose follow one another."""
    long = [p for line in lines for p in line if len(p.text) >= PROSE_CHARACTERS]
    starts = Counter(round(phrase.left) for phrase in long)
    for start in sorted(x for x, count in starts.items() if count >= PROSE_LINES):
        blocks: list[list[Line]] = []
        gutter, divided = start - 2, False
        for crossed, group in groupby(lines, partial(_crosses, gutter)):
            block = list(group)
            left = [part for line in block if (part := [p for p in line if p.left < gutter])]
            right = [part for line in block if (part := [p for p in line if p.left >= gutter])]
            if not crossed and _is_prose(left) and _is_prose(right):
                blocks, divided = [*blocks, left, *_columns(right)], True
            else:
                blocks.append(block)
        if divided:
            return blocks
    return [lines]


def _crosses(gutter: float, line: Line) -> bool:
    return any(phrase.left < gutter < phrase.right for phrase in line)


def _is_prose(lines: list[Line]) -> bool:
    """Whether most lines are long and continue a sentence, as a table's rows do not."""
    starts = [line[0].text for line in lines]
    running = sum(
        len(s) >= PROSE_CHARACTERS and s[0].isalpha() and not s[0].isupper() for s in starts
    )
    return running >= max(PROSE_LINES - 1, 0.4 * len(lines))


def _aligned(lines: list[Line]) -> str:
    phrases = [phrase for line in lines for phrase in line]
    margin = min(phrase.left for phrase in phrases)
    # A little narrower than the usual character, so that a long cell does not push the next aside.
    unit = max(1, 0.85 * statistics.median((p.right - p.left) / len(p.text) for p in phrases))
    written, above = [], lines[0][0].y
    for line in lines:
        if above - line[0].y > 1.9 * line[0].size:
            written.append("")
        row, above = "", line[0].y
        for phrase in line:
            column = min(round((phrase.left - margin) / unit), MAX_INDENT)
            row = (f"{row}  " if row else "").ljust(column) + phrase.text
        written.append(row)
    return "\n".join(written)
