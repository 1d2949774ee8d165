"""The text of a document, and a picture as models take it. The parsers run in a child process."""

import asyncio
import codecs
import mimetypes
from pathlib import Path, PurePath

from sayso.adapters import child
from sayso.adapters.child import Absent, Unreadable
from sayso.runtime.values import new_id

__all__ = [
    "Absent",
    "Unreadable",
    "decoded",
    "decoded_with_encoding",
    "fitted",
    "is_document",
    "is_html",
    "kind_of",
    "text_of",
]

_PARSED = (b"%PDF-", b"{\\rtf", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def decoded(data: bytes, charset: str | None = None) -> str:
    """How every file and page becomes text. A long one takes a while: call it in a thread."""
    return decoded_with_encoding(data, charset)[0]


def decoded_with_encoding(data: bytes, charset: str | None = None) -> tuple[str, str]:
    """The text, and Python's name for the encoding that it was read in."""
    from bs4 import UnicodeDammit

    if not data:  # For which it would log that characters were lost.
        return "", "utf-8"
    read = UnicodeDammit(data, [charset] if charset else [], is_html=True, user_encodings=["utf-8"])
    return read.unicode_markup or "", codecs.lookup(read.original_encoding or "utf-8").name


async def text_of(
    data: bytes, name: str, media_type: str | None = None, charset: str | None = None
) -> str:
    """Raises `Unreadable`. The bytes decide the format; the labels only tell HTML from text."""
    if is_document(data):
        return (await child.run("documents.parsers:document", data)).decode()
    if (kind := _binary_kind(data)) or "\0" in (
        text := await asyncio.to_thread(decoded, data, charset)
    ):
        raise Unreadable(f"It is not text, a PDF or an Office file, but {kind or 'binary data'}.")
    if is_html(data, name, media_type):
        return (await child.run("documents.parsers:html", text.encode(errors="replace"))).decode()
    return text.replace("\r\n", "\n")


async def fitted(kept: Path) -> Path:
    """A kept picture's copy that every provider accepts, made once. Raises `Unreadable`."""
    if not (copy := kept.with_suffix(".fit")).exists():
        data = await child.run(
            "documents.pictures:fitted", await asyncio.to_thread(kept.read_bytes)
        )
        (draft := kept.with_name(new_id())).touch(mode=0o600)
        await asyncio.to_thread(draft.write_bytes, data)
        draft.replace(copy)
    return copy


def kind_of(data: bytes, name: str) -> str:
    """The media type, by the bytes. The name only says what kind of text a text is."""
    if b"\0" in data or is_document(data):
        return _binary_kind(data) or "application/octet-stream"
    named = mimetypes.guess_type(name)[0] or ""
    return named if named.startswith("text/") or named == "application/json" else "text/plain"


def is_document(data: bytes) -> bool:
    """Some programs write a few bytes before a PDF's header."""
    return data[:64].lstrip().startswith(_PARSED) or (b"%PDF-" in data[:1024] and b"\0" in data)


def _binary_kind(data: bytes) -> str | None:
    """Text may begin as a format does: `BMW` as a bitmap, say."""
    import filetype  # type: ignore[import-untyped]

    return filetype.guess_mime(data) if b"\0" in data or is_document(data) else None


def is_html(data: bytes, name: str, media_type: str | None) -> bool:
    label = (media_type or "").partition(";")[0].strip().lower()
    start = data[:64].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if is_document(data):
        return False
    if label not in ("", "application/octet-stream"):
        return label in ("text/html", "application/xhtml+xml")
    suffix = PurePath(name).suffix.strip().lower()
    return suffix in (".html", ".htm", ".xhtml") or start.startswith((b"<!doctype html", b"<html"))
