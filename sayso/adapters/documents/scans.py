"""Finds the scanned pages in a part of a document's text, and renders them as pictures."""

import asyncio
import base64
import re

from sayso.adapters import child_process, documents
from sayso.adapters.documents.notation import SCAN
from sayso.runtime.core.values import File
from sayso.runtime.ports.tool import ToolContext

MAX_SCANS = 5  # A model request holds at most ten pictures.
_MARK = re.compile("^" + re.escape(SCAN).replace(r"\{\}", r"(\d+)") + "$", re.MULTILINE)


def has_text(text: str) -> bool:
    """Whether there is more than the marks of scanned and empty pages."""
    return bool(re.sub(r"\[Page \d+ has no text\]", "", _MARK.sub("", text)).strip())


async def render_scans(
    data: bytes, name: str, text: str, span: range, context: ToolContext, max_scans: int = MAX_SCANS
) -> tuple[int, tuple[File, ...]]:
    """Render the scanned pages in a span of `text`. Raises `Unreadable`.

    Returns the pictures, preceded by the offset at which the span must end to hold at most
    `max_scans` of them. Reading on from that offset gives the next scans.
    """
    end, numbers = span.stop, list[str]()
    for mark in _MARK.finditer(text, span.start) if documents.is_pdf(data) else ():
        if len(numbers) == max_scans or mark.end() > end:
            end = min(end, mark.start()) if mark.start() > span.start else end
            break
        numbers.append(mark[1])
    if not numbers:
        return end, ()
    lines = (await child_process.run("documents.pdf:pictures", data, *numbers)).split()

    def keep() -> tuple[File, ...]:
        return tuple(
            context.keep(f"{name}, page {number}", base64.b64decode(line), "image/jpeg")
            for number, line in zip(numbers, lines, strict=True)
        )

    return end, await asyncio.to_thread(keep)
