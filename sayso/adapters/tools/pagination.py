"""Splits a long tool result into pages, which the model reads with an offset or by line."""

import re

from sayso.adapters.documents import Unreadable, scans
from sayso.runtime.ports.tool import Result, ToolContext, ToolError

MORE = re.compile(r"\n\[\d+ more characters; read on with offset=\d+\]\s*\Z")
# Together with a heading, a page stays within the default limit for a tool result.
PAGE_CHARACTERS = 14_000
_BLOCK = 2**16


def page(text: str, offset: int, size: int = PAGE_CHARACTERS, name: str = "it") -> str:
    end = offset + size
    if end < len(text):
        return f"{text[offset:end]}\n[{len(text) - end} more characters; read on with offset={end}]"
    return text[offset:] or f"Nothing to read: {name} has {len(text)} characters."


def line_span(text: str, first: int | None, last: int | None, name: str) -> tuple[int, int]:
    """Return the offsets at which a range of lines starts and ends. Both lines are included.

    Lines count from 1. A negative number counts from the end, so that -1 is the last line. Models
    write 0 for a bound that they do not want.
    """
    total = text.count("\n") + bool(text and not text.endswith("\n"))
    first, last = (n + total + 1 if n < 0 else n for n in (first or 1, last or -1))
    first = max(first, 1)
    if first > max(total, 1):
        raise ToolError(f"{name} has only {total} lines, so there is no line {first}.")
    if total and last < first:
        raise ToolError("end_line must not be before start_line. The first line is line 1.")
    start = _skip_lines(text, 0, first - 1)
    return start, len(text) if last >= total else _skip_lines(text, start, last - first + 1)


def _skip_lines(text: str, offset: int, count: int) -> int:
    """Return the offset after `count` more line feeds. A log can have millions, so go by blocks."""
    while (in_block := text.count("\n", offset, offset + _BLOCK)) < count:
        offset, count = offset + _BLOCK, count - in_block
    for _ in range(count):
        offset = text.index("\n", offset) + 1
    return offset


async def document_page(
    data: bytes,
    name: str,
    text: str,
    offset: int,
    context: ToolContext,
    size: int = PAGE_CHARACTERS,
) -> str | Result:
    """Return one page of a document's text, with pictures of any scanned pages within it."""
    try:
        end, images = await scans.render_scans(
            data, name, text, range(offset, offset + size), context
        )
    except Unreadable as error:
        raise ToolError(f"The scanned pages of {name} cannot be shown. {error}") from None
    part = page(text, offset, end - offset, name)
    return Result(part, images=images) if images else part
