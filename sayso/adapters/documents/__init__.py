"""The text of a document, and a picture as models take it. The parsers run in a child process."""

import asyncio
import mimetypes
from pathlib import Path, PurePath

from sayso.adapters.documents import child
from sayso.adapters.documents.child import Absent, Unreadable
from sayso.runtime.values import new_id

__all__ = ["Absent", "Unreadable", "fitted", "is_html", "kind_of", "plain_text", "text_of"]

_PARSED = (b"%PDF-", b"{\\rtf")  # They may be valid UTF-8, and still are not plain text.


async def text_of(data: bytes, name: str, media_type: str | None = None) -> str:
    """Raises `Unreadable`. The bytes decide the format; the labels only tell HTML from text."""
    if is_html(data, name, media_type):
        return (await child.run("documents.parsers:html", data)).decode()
    if (text := await asyncio.to_thread(plain_text, data)) is not None:
        return text
    return (await child.run("documents.parsers:document", data)).decode()


async def fitted(kept: Path) -> Path:
    """A kept picture's copy that every provider accepts, made once. Raises `Unreadable`."""
    if not (copy := kept.with_suffix(".fit")).exists():
        data = await child.run(
            "documents.pictures:fitted", await asyncio.to_thread(kept.read_bytes)
        )
        await asyncio.to_thread((draft := kept.with_name(new_id())).write_bytes, data)
        draft.replace(copy)
    return copy


def kind_of(data: bytes, name: str) -> str:
    """The media type, by the bytes. The name only says what kind of text a text is."""
    import filetype  # type: ignore[import-untyped]

    if plain_text(data) is None:
        return filetype.guess_mime(data) or "application/octet-stream"
    named = mimetypes.guess_type(name)[0] or ""
    return named if named.startswith("text/") or named == "application/json" else "text/plain"


def plain_text(data: bytes) -> str | None:
    """UTF-8 text needs no parser, and so no process."""
    if b"\0" in data or data[:64].lstrip().startswith(_PARSED):
        return None
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        return None


def is_html(data: bytes, name: str, media_type: str | None) -> bool:
    label = (media_type or "").partition(";")[0].strip().lower()
    start = data[:64].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"%pdf-", b"pk\x03\x04")):
        return False
    if label not in ("", "application/octet-stream"):
        return label in ("text/html", "application/xhtml+xml")
    suffix = PurePath(name).suffix.strip().lower()
    return suffix in (".html", ".htm", ".xhtml") or start.startswith((b"<!doctype html", b"<html"))
