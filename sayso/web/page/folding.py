"""Lays out a card's diff and its long values, and chooses the parts that start folded.

Nothing is left out. A folded part is on the page, and opens without a script or a request.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import accumulate, groupby, pairwise, takewhile

from markupsafe import Markup

from sayso.runtime.core import diff_files
from sayso.runtime.core.safe_text import reveal_hidden

# Heights are in rows of the screen. A line takes another row for each `ROW_CHARACTERS`.
ROW_CHARACTERS = 60
WHOLE_ROWS = 24  # A value, or all files of a diff together, may be this tall without folding.
HEAD_ROWS, TAIL_ROWS = 12, 4  # What stays in view of something taller.
_HUNK = re.compile(r"@@ -(\d{1,9})(?:,\d+)? \+(\d{1,9})(?:,\d+)? @@")
_PIECE = re.compile(r"[A-Za-z0-9]+|.")  # A change is marked in whole words.
_NAMES = ("diff --git ", "--- ", "+++ ")  # The file's heading replaces these lines.
_KINDS = {"+": "added", "-": "removed", " ": "same"}


@dataclass(slots=True)
class Line:
    kind: str  # Its CSS class.
    text: str
    old: int | None = None  # Its number in each version of the file.
    new: int | None = None
    changed: tuple[int, int] | None = None  # Where it differs from its counterpart.


@dataclass(frozen=True, slots=True)
class FoldedFile:
    file: diff_files.FileDiff
    is_open: bool
    head: Sequence[Line]
    rest: Sequence[Line]  # These are folded even when the file is open.


def excerpt(value: str) -> tuple[str, str] | None:
    """Return the start and the end of a value that is too tall to show whole."""
    if value.count("\n") + len(value) // ROW_CHARACTERS < WHOLE_ROWS:
        return None
    head = value[: HEAD_ROWS * ROW_CHARACTERS].split("\n")[:HEAD_ROWS]
    tail = value[-TAIL_ROWS * ROW_CHARACTERS :].split("\n")[-TAIL_ROWS:]
    return "\n".join(head), "\n".join(tail)


def files(diff: str) -> list[FoldedFile]:
    """Split a diff into files, of which the first are open until they fill `WHOLE_ROWS`."""
    found, room = [], WHOLE_ROWS
    for file in diff_files.split(diff):
        lines = list(_numbered(file))
        _mark_changes(lines)
        heights = list(accumulate(1 + len(line.text) // ROW_CHARACTERS for line in lines))
        height, is_open = heights[-1] if heights else 0, room > 0
        shown = height if height <= (room if is_open else WHOLE_ROWS) else min(height, HEAD_ROWS)
        # Whoever opens a closed file wants to read all of it.
        count = sum(total <= shown for total in heights) if is_open else len(lines)
        found.append(FoldedFile(file, is_open, lines[:count], lines[count:]))
        room -= shown
    return found


def html(lines: Sequence[Line]) -> Markup:
    """Render lines of a diff. A template would take several times as long for a large one."""
    return Markup("".join(map(_line_html, lines)))


def _numbered(file: diff_files.FileDiff) -> Iterator[Line]:
    old = new = 0
    in_hunk = False
    for text in file.lines:
        if hunk := _HUNK.match(text):
            old, new = int(hunk[1]), int(hunk[2])
            if in_hunk or max(old, new) > 1:
                yield Line("place", "⋯")
            in_hunk = True
        elif in_hunk and (kind := _KINDS.get(text[:1])):
            in_old, in_new = kind != "added", kind != "removed"
            yield Line(kind, reveal_hidden(text), old if in_old else None, new if in_new else None)
            old, new = old + in_old, new + in_new
        elif text and (in_hunk or not (file.path and text.startswith(_NAMES))):
            yield Line("place", reveal_hidden(text))


def _mark_changes(lines: list[Line]) -> None:
    """Where lines replace as many others, find the part of each pair that differs."""
    blocks = [list(block) for _, block in groupby(lines, lambda line: line.kind)]
    for before, after in pairwise(blocks):
        if (before[0].kind, after[0].kind, len(before)) != ("removed", "added", len(after)):
            continue
        for old, new in zip(before, after, strict=True):
            olds, news = (_PIECE.findall(line.text, 1) for line in (old, new))
            first = _common_start(olds, news)
            last = _common_start(olds[len(first) :][::-1], news[len(first) :][::-1])
            start, end = 1 + sum(map(len, first)), sum(map(len, last))
            if start + end > min(len(old.text), len(new.text)) / 2 + 1:  # They are mostly alike.
                for line in (old, new):
                    line.changed = (start, len(line.text) - end)


def _common_start(one: list[str], other: list[str]) -> list[str]:
    pairs = zip(one, other, strict=False)
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _line_html(line: Line) -> str:
    text = escape(line.text)
    if line.changed:
        start, end = line.changed
        parts = (line.text[:start], line.text[start:end], line.text[end:])
        text = "{}<mark>{}</mark>{}".format(*map(escape, parts))
    numbers = f'data-old="{line.old or ""}" data-new="{line.new or ""}"'
    return f'<span class="{line.kind}" {numbers}>{text}\n</span>'
