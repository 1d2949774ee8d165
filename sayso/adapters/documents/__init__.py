"""The text of a document, and a picture as models take it. The parsers run in a child process."""

from pathlib import PurePath

from sayso.adapters.documents import child
from sayso.adapters.documents.child import Unreadable

__all__ = ["Unreadable", "picture_of", "text_of"]

_PARSED = (b"%PDF-", b"{\\rtf")  # They may be valid UTF-8, and still are not plain text.


async def text_of(data: bytes, name: str, media_type: str | None = None) -> str:
    """Raises `Unreadable`. The bytes decide the format; the labels only tell HTML from text."""
    if _is_html(data, name, media_type):
        return (await child.run("documents.parsers", "html", data)).decode()
    if (text := plain_text(data)) is not None:
        return text
    return (await child.run("documents.parsers", "document", data)).decode()


async def picture_of(data: bytes) -> tuple[bytes, str]:
    """An upright PNG or JPEG that every provider accepts, and its type. Raises `Unreadable`."""
    picture = await child.run("documents.pictures", "fitted", data)
    return picture, "image/png" if picture.startswith(b"\x89PNG") else "image/jpeg"


def plain_text(data: bytes) -> str | None:
    """UTF-8 text needs no parser, and so no process."""
    if b"\0" in data or data[:64].lstrip().startswith(_PARSED):
        return None
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        return None


def _is_html(data: bytes, name: str, media_type: str | None) -> bool:
    label = (media_type or "").partition(";")[0].strip().lower()
    start = data[:64].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"%pdf-", b"pk\x03\x04")):
        return False
    if label not in ("", "application/octet-stream"):
        return label in ("text/html", "application/xhtml+xml")
    suffix = PurePath(name).suffix.strip().lower()
    return suffix in (".html", ".htm", ".xhtml") or start.startswith((b"<!doctype html", b"<html"))
