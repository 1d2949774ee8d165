"""Splits a long tool result into pages, which the model reads with an offset."""

import re

from sayso.adapters.documents import Unreadable, scans
from sayso.runtime.ports.tool import Result, ToolContext, ToolError

MORE = re.compile(r"\n\[\d+ more characters; read on with offset=\d+\]\s*\Z")
# Together with a heading, a page stays within the default limit for a tool result.
PAGE_CHARACTERS = 14_000


def page(text: str, offset: int, size: int = PAGE_CHARACTERS, name: str = "it") -> str:
    end = offset + size
    if end < len(text):
        return f"{text[offset:end]}\n[{len(text) - end} more characters; read on with offset={end}]"
    return text[offset:] or f"Nothing to read: {name} has {len(text)} characters."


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
