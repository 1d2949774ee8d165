"""Positioned text from a PDF page, laid out with spaces so that values stay under their headings.

A PDF has no tables, only text at positions. Guessing the cells moves or loses values, whereas
alignment can be read by a model as it is by a person.
"""

import re
import statistics
from bisect import bisect
from collections import Counter
from itertools import groupby, pairwise

from sayso.adapters.documents.phrases import Box, Phrase, join

MAX_INDENT = 300  # In characters.
PROSE_CHARACTERS, PROSE_LINES = 20, 5
ROW_LINES = 8  # More lines than this between two rules are not taken for a table's row.
_INNER_PUNCTUATION = re.compile(r"[，。、；！？．،؛।]\s*\w|[,.;] \w")
_LEADER = re.compile(r"(?:\. ?){8,}")


Line = list[Phrase]


def text(phrases: list[Phrase], shapes: list[Box]) -> str:
    """`shapes` are the lines and boxes drawn on the page, which may be a table's borders."""
    blocks = filter(None, _columns(list(map(_sort_and_join, _lines(phrases))), shapes))
    return _LEADER.sub("... ", "\n\n".join(map(_align, blocks)))


def _lines(phrases: list[Phrase]) -> list[Line]:
    lines: list[Line] = []
    for phrase in sorted(phrases, key=lambda phrase: -phrase.y):
        if not lines or lines[-1][0].y - phrase.y > 0.45 * max(lines[-1][0].size, phrase.size):
            lines.append([])
        lines[-1].append(phrase)
    return lines


def _sort_and_join(phrases: Line) -> Line:
    """From left to right, with adjacent phrases joined even if they were not drawn in turn."""
    line: Line = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.left):
        if not line or not join(line[-1], phrase, spaced=True):
            line.append(phrase)
    return line


def _columns(lines: list[Line], shapes: list[Box]) -> list[list[Line]]:
    """Split lines into blocks in reading order, so that columns of prose follow one another."""
    long = [p for line in lines for p in line if len(p.text) >= PROSE_CHARACTERS]
    starts = Counter(round(phrase.left) for phrase in long)
    for start in sorted(x for x, count in starts.items() if count >= PROSE_LINES):
        blocks: list[list[Line]] = []
        gutter, divided = start - 2, False
        ruled = _in_ruled_table(lines, shapes, gutter)
        whole = [row or _crosses(gutter, line) for row, line in zip(ruled, lines, strict=True)]
        for kept, group in groupby(zip(whole, lines, strict=True), lambda pair: pair[0]):
            block = [line for _, line in group]
            left = [part for line in block if (part := [p for p in line if p.left < gutter])]
            right = [part for line in block if (part := [p for p in line if p.left >= gutter])]
            if not kept and _is_prose(left) and _is_prose(right) and not _has_short_cells(block):
                blocks, divided = [*blocks, left, *_columns(right, shapes)], True
            else:
                blocks.append(block)
        if divided:
            return blocks
    return [lines]


def _crosses(gutter: float, line: Line) -> bool:
    return any(phrase.left < gutter < phrase.right for phrase in line)


def _in_ruled_table(lines: list[Line], shapes: list[Box], gutter: float) -> list[bool]:
    """For each line, whether it is in a table whose rules run on both sides of the gutter."""
    left, right = (
        {round(y) for box in shapes if box.left < x < box.right for y in (box.bottom, box.top)}
        for x in (gutter - 40, gutter + 10)
    )
    rules = sorted(left & right)
    bands = [bisect(rules, line[0].y) for line in lines]
    rows = {n for n, count in Counter(bands).items() if 0 < n < len(rules) and count <= ROW_LINES}
    return [len(rows) > 1 and band in rows for band in bands]


def _has_short_cells(lines: list[Line]) -> bool:
    """Whether most lines with two long phrases also carry a short one, such as an amount."""
    long = [[len(phrase.text) >= PROSE_CHARACTERS for phrase in line] for line in lines]
    rows = [row for row in long if sum(row) > 1]
    return sum(not all(row) for row in rows) > len(rows) / 2


def _is_prose(lines: list[Line]) -> bool:
    """Whether most lines are long and continue a sentence, as a table's rows do not."""
    long = [line[0].text for line in lines if len(line[0].text) >= PROSE_CHARACTERS]
    running = sum(s[0].islower() and " " in s for s in long)
    # In a script without capitals, only punctuation shows that sentences run through the lines.
    uncased = [s for s in long if s[0].isalpha() and s[0].lower() == s[0].upper()]
    if sum(bool(_INNER_PUNCTUATION.search(s)) for s in uncased) >= len(uncased) / 4:
        running += len(uncased)
    return running >= max(PROSE_LINES - 1, 0.4 * len(lines))


def _align(lines: list[Line]) -> str:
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
