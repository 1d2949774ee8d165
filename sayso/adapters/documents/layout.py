"""Positioned text from a PDF page, laid out with spaces so that values stay under their headings.

A PDF has no tables, only text at positions. Guessing the cells moves or loses values, whereas
alignment can be read by a model as it is by a person.
"""

import re
import statistics
from collections import Counter
from functools import partial
from itertools import groupby, pairwise

from sayso.adapters.documents.phrases import Phrase, join

MAX_INDENT = 300  # In characters.
PROSE_CHARACTERS, PROSE_LINES = 20, 5
_LEADER = re.compile(r"(?:\. ?){8,}")


Line = list[Phrase]


def text(phrases: list[Phrase]) -> str:
    blocks = filter(None, _columns(list(map(_in_order, _lines(phrases)))))
    return _LEADER.sub("... ", "\n\n".join(map(_aligned, blocks)))


def _lines(phrases: list[Phrase]) -> list[Line]:
    lines: list[Line] = []
    for phrase in sorted(phrases, key=lambda phrase: -phrase.y):
        if not lines or lines[-1][0].y - phrase.y > 0.45 * max(lines[-1][0].size, phrase.size):
            lines.append([])
        lines[-1].append(phrase)
    return lines


def _in_order(phrases: Line) -> Line:
    """From left to right, with adjacent phrases joined even if they were not drawn in turn."""
    line: Line = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.left):
        if not line or not join(line[-1], phrase, spaced=True):
            line.append(phrase)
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
    steps = [upper[0].y - lower[0].y for upper, lower in pairwise(lines)]
    spacing, written, above = statistics.median_low(steps or [0]), [], lines[0][0].y
    for line in lines:
        if above - line[0].y > 1.3 * spacing:
            written.append("")
        row, above = "", line[0].y
        for phrase in line:
            column = min(round((phrase.left - margin) / unit), MAX_INDENT)
            row = (f"{row}  " if row else "").ljust(column) + phrase.text
        written.append(row)
    return "\n".join(written)
