"""Cuts styled runs into messages, by rendering each candidate and measuring the result."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate, groupby

from sayso.channels.markup import Part
from sayso.channels.markup.parse import Run, spelled_out

# Renders one message, and says how full it is: above 1, it does not fit.
Draw = Callable[[list[Run]], tuple[Part, float]]

_VISIBLE = re.compile(r"[^\s\u200b-\u200f\u2060\ufeff]")
# Best first. An unindented line makes the better start, as platforms may trim a message.
_BREAKS = [re.compile(f"(?s:.*)({space})") for space in (r"\n(?=\S)", r"\n", r"[ \t]")]
_EMOJI_TAIL = re.compile(r"[\u200d\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]")
_LONGEST_CLUSTER = 32
_FLAG_LETTERS = "".join(map(chr, range(0x1F1E6, 0x1F200)))


def split(runs: list[Run], draw: Draw, limit: int) -> list[Part]:
    """`limit` is the most characters that a message could hold."""
    document = _Document([_unlink_if_long(run, draw) for run in runs])
    parts = []
    start, room = 0, limit
    while start < len(document.text):
        end, resume = document.cut(start, room)
        if _VISIBLE.search(document.text, start, end):
            part, fullness = draw(document.slice(start, end))
            if fullness > 1 and end - start > 1:
                # Shrinking by a tenth at least bounds the tries when the weight is uneven.
                room = max(int((end - start) * min(1 / fullness, 0.9)), 1)
                continue
            parts.append(part)
        room = min(room * 3, limit)  # Not all at once: the next message may be as dense.
        start = resume
    return parts


def _unlink_if_long(run: Run, draw: Draw) -> Run:
    """An address cannot be cut, so one that leaves little room for its label becomes text."""
    if run.style.url and draw([Run(run.text[0], run.style)])[1] > 0.8:
        return Run(spelled_out(run), run.style._replace(url="", strike=False))
    return run


class _Document:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.text = "".join(run.text for run in runs)
        self.offsets = [0, *accumulate(len(run.text) for run in runs)]

    def run_at(self, offset: int) -> int:
        return bisect_right(self.offsets, offset) - 1

    def slice(self, start: int, end: int) -> list[Run]:
        runs = []
        for index in range(self.run_at(start), bisect_left(self.offsets, end)):
            run, offset = self.runs[index], self.offsets[index]
            runs.append(Run(run.text[max(start - offset, 0) : end - offset], run.style))
        # Neighbours of one style are joined, since `@` and `everyone` are harmless only apart.
        groups = groupby(runs, lambda run: run.style)
        return [Run("".join(run.text for run in group), style) for style, group in groups]

    def cut(self, start: int, room: int) -> tuple[int, int]:
        """Where a message of at most `room` characters ends, and where the next begins."""
        end = start + room
        if end >= len(self.text):
            return len(self.text), len(self.text)
        earliest = start + room // 3  # A tidy break is not worth a nearly empty message.
        for index in range(self.run_at(end), self.run_at(earliest), -1):
            if self.runs[index].gap:
                return self.offsets[index], self.offsets[index + 1]
        for pattern in _BREAKS:
            if found := pattern.match(self.text, earliest, end):
                # The end of a message stands for a line break; a space is kept, for code's sake.
                return found.start(1) if found[1] == "\n" else found.end(), found.end()
        for offset in range(end, max(end - _LONGEST_CLUSTER, earliest), -1):
            if not self.is_joined(start, offset):
                return offset, offset
        return end, end

    def is_joined(self, start: int, offset: int) -> bool:
        """Whether the characters on either side of `offset` are drawn as one."""
        char = self.text[offset]
        if char in _FLAG_LETTERS:
            before = self.text[start:offset]
            return (len(before) - len(before.rstrip(_FLAG_LETTERS))) % 2 == 1
        return (
            self.text[offset - 1] == "\u200d"
            or unicodedata.category(char).startswith("M")
            or _EMOJI_TAIL.match(char) is not None
        )
