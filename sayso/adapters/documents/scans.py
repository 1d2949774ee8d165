"""A part of a document's text, with pictures of the scanned pages in that part."""

import asyncio
import base64
import re

from sayso.adapters import child_process, documents
from sayso.adapters.documents.notation import SCAN
from sayso.runtime.core.values import File
from sayso.runtime.ports.tool import ToolContext

AT_ONCE = 5  # A request holds ten pictures.
_MARK = re.compile("^" + re.escape(SCAN).replace(r"\{\}", r"(\d+)") + "$", re.MULTILINE)


def has_text(text: str) -> bool:
    """Whether there is more than the marks of scanned and empty pages."""
    return bool(re.sub(r"\[Page \d+ has no text\]", "", _MARK.sub("", text)).strip())


async def within(
    data: bytes, name: str, text: str, span: range, context: ToolContext, most: int = AT_ONCE
) -> tuple[int, tuple[File, ...]]:
    """Where the part of `text` has to end so as to hold at most `most` scans, and their pictures.

    Reading on from that offset gives the next scans. Raises `Unreadable`.
    """
    end, numbers = span.stop, list[str]()
    for mark in _MARK.finditer(text, span.start) if documents.is_pdf(data) else ():
        if len(numbers) == most or mark.end() > end:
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
