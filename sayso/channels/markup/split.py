"""Cuts styled spans into messages, by rendering each candidate and measuring the result."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate, groupby

from sayso.channels.markup import Part
from sayso.channels.markup.parse import Span, as_plain_text

# Renders one message, and returns it with its fullness. Above 1, the message does not fit.
RenderPart = Callable[[list[Span]], tuple[Part, float]]

_VISIBLE = re.compile(r"[^\s\u200b-\u200f\u2060\ufeff]")
# Places to break, best first. Platforms may trim a message, so an unindented line starts it best.
_BREAKS = [re.compile(f"(?s:.*)({space})") for space in (r"\n(?=\S)", r"\n", r"[ \t]")]
_EMOJI_TAIL = re.compile(r"[\u200d\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]")
_LONGEST_CLUSTER = 32
_FLAG_LETTERS = "".join(map(chr, range(0x1F1E6, 0x1F200)))


def split(spans: list[Span], render_part: RenderPart, limit: int) -> list[Part]:
    """Return the messages that show the spans. No message can exceed `limit` characters."""
    document = _Document([_unlink_if_long(span, render_part) for span in spans])
    parts = []
    start, room = 0, limit
    while start < len(document.text):
        end, resume = document.cut(start, room)
        if _VISIBLE.search(document.text, start, end):
            part, fullness = render_part(document.slice(start, end))
            if fullness > 1 and end - start > 1:
                # Shrink by at least a tenth, to limit the tries when the markup is uneven.
                room = max(int((end - start) * min(1 / fullness, 0.9)), 1)
                continue
            parts.append(part)
        room = min(room * 3, limit)  # Grow back gradually, as the next message may be as dense.
        start = resume
    return parts


def _unlink_if_long(span: Span, render_part: RenderPart) -> Span:
    """Turn a link into text if its URL, which cannot be cut, leaves little room for its label."""
    if span.style.url and render_part([Span(span.text[0], span.style)])[1] > 0.8:
        return Span(as_plain_text(span), span.style._replace(url="", strike=False))
    return span


class _Document:
    """A list of spans that can be sliced by character offset."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.text = "".join(span.text for span in spans)
        self.offsets = [0, *accumulate(len(span.text) for span in spans)]

    def span_at(self, offset: int) -> int:
        return bisect_right(self.offsets, offset) - 1

    def slice(self, start: int, end: int) -> list[Span]:
        spans = []
        for index in range(self.span_at(start), bisect_left(self.offsets, end)):
            span, offset = self.spans[index], self.offsets[index]
            spans.append(Span(span.text[max(start - offset, 0) : end - offset], span.style))
        # Join adjacent spans of one style, so that `@` and `everyone` are escaped together.
        groups = groupby(spans, lambda span: span.style)
        return [Span("".join(span.text for span in group), style) for style, group in groups]

    def cut(self, start: int, room: int) -> tuple[int, int]:
        """Return where a message of at most `room` characters ends, and where the next begins."""
        end = start + room
        if end >= len(self.text):
            return len(self.text), len(self.text)
        earliest = start + room // 3  # An earlier break would leave the message nearly empty.
        for index in range(self.span_at(end), self.span_at(earliest), -1):
            if self.spans[index].gap:
                return self.offsets[index], self.offsets[index + 1]
        for pattern in _BREAKS:
            if found := pattern.match(self.text, earliest, end):
                # The end of a message replaces a line break. A space is kept, as code may need it.
                return found.start(1) if found[1] == "\n" else found.end(), found.end()
        for offset in range(end, max(end - _LONGEST_CLUSTER, earliest), -1):
            if not self.is_joined(start, offset):
                return offset, offset
        return end, end

    def is_joined(self, start: int, offset: int) -> bool:
        """Return whether the characters on either side of `offset` are drawn as one symbol."""
        char = self.text[offset]
        if char in _FLAG_LETTERS:
            before = self.text[start:offset]
            return (len(before) - len(before.rstrip(_FLAG_LETTERS))) % 2 == 1
        return (
            self.text[offset - 1] == "\u200d"
            or unicodedata.category(char).startswith("M")
            or _EMOJI_TAIL.match(char) is not None
        )
