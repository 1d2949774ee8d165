"""The text of a document, and a picture as models take it. The parsers run in a child process."""

import asyncio
import codecs
import contextlib
import mimetypes
import re
from pathlib import Path, PurePath

from sayso.adapters import child_process
from sayso.adapters.child_process import Absent, Unreadable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import new_id

__all__ = [
    "PARSERS",
    "Absent",
    "Unreadable",
    "decoded",
    "decoded_with_encoding",
    "encoding_named",
    "fitted",
    "is_document",
    "is_html",
    "is_mail",
    "is_pdf",
    "kind_of",
    "picture_note",
    "plain_text",
    "text_of",
    "without_note",
]

# The modules of the `documents` extra.
PARSERS = ("anydoc", "lxml", "olefile", "oxmsg", "pi_heif", "pypdfium2")

_CONTAINERS = (b"{\\rtf", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_MAIL_HEADERS = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*+(?:From \S+ .*\n)?((?:[!-9;-~]++:.*+\n(?:[ \t].*\S.*+\n)*+)++)\r?\n"
)
_MAIL_SIGNS = re.compile(
    rb"(?im)^(?:mime-version|message-id|received|content-type|content-transfer-encoding):|=\?.+\?="
)
_PATCH = re.compile(rb"From [0-9a-f]{40}")
_GUESSED = (
    "[Sayso's note, not part of the file: its encoding was guessed to be {}, "
    "so some letters may be wrong.]\n"
)
_NOTE = re.compile(re.escape(_GUESSED[:-1]).replace(r"\{\}", r"[\w-]+") + r"(?:\r?\n)?")


def decoded(data: bytes, charset: str | None = None) -> str:
    """How every file and page becomes text. A long one takes a while: call it in a thread."""
    return decoded_with_encoding(data, charset)[0]


def decoded_with_encoding(data: bytes, charset: str | None = None) -> tuple[str, str]:
    """The text, and Python's name for its encoding. `charset` is one that the sender stated."""
    import chardet

    if charset:
        with contextlib.suppress(LookupError, ValueError):  # Senders misstate it.
            stated = encoding_named(charset)
            return data.decode(stated).removeprefix("\ufeff"), codecs.lookup(stated).name
    found = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data) + 1,
        compat_names=False,
    )["encoding"]
    text = data.decode(encoding := codecs.lookup(found or "utf-8").name, "replace")
    # ASCII is called UTF-8, so that any character can be added to the file.
    return text, "utf-8" if text.isascii() and len(text) == len(data) else encoding


def encoding_named(label: str) -> str:
    """The encoding that browsers use for a charset label: Windows-1252 for `iso-8859-1`, say."""
    import webencodings

    web = webencodings.lookup(label)
    # Python's meaning is kept where a browser would refuse the text or ignore its byte order, and
    # for ASCII, which senders also state for UTF-8.
    if not web or web.name in ("replacement", "utf-16le") or "ascii" in label.lower():
        return label
    return str(web.codec_info.name)


def plain_text(data: bytes, charset: str | None = None) -> str:
    """A text file for a model, after a note if its encoding was guessed. Raises `Unreadable`."""
    kind = _binary_kind(data)
    text, encoding = ("", "") if kind else decoded_with_encoding(data, charset)
    if kind or "\0" in text:
        raise Unreadable(
            Text(
                "It is not text or a document that Sayso reads, but {kind}.",
                kind=kind or "binary data",
            )
        )
    stated = charset and _names(charset, encoding)
    note = "" if stated or encoding.startswith("utf") else _GUESSED.format(encoding)
    return note + text.replace("\r\n", "\n")


def _names(charset: str, encoding: str) -> bool:
    try:
        return codecs.lookup(encoding_named(charset)).name == encoding
    except (LookupError, ValueError):
        return False


def without_note(text: str) -> str:
    """Text from `plain_text`, or a model's copy of it, without the note about its encoding."""
    return text[note.end() :] if (note := _NOTE.match(text)) else text


async def text_of(
    data: bytes, name: str, media_type: str | None = None, charset: str | None = None
) -> str:
    """Raises `Unreadable`. The bytes decide the format; the labels only tell HTML from text."""
    if is_document(data):
        return (await child_process.run("documents.parsers:document", data)).decode()
    text = await asyncio.to_thread(plain_text, data, charset)
    if is_html(data, name, media_type):
        return (
            await child_process.run("documents.parsers:html", text.encode(errors="replace"))
        ).decode()
    return text


async def fitted(kept: Path) -> Path:
    """A kept picture's copy that every provider accepts, made once. Raises `Unreadable`."""
    if not (copy := kept.with_suffix(".fit")).exists():
        data = await child_process.run(
            "documents.pictures:fitted", await asyncio.to_thread(kept.read_bytes)
        )
        (draft := kept.with_name(new_id())).touch(mode=0o600)
        await asyncio.to_thread(draft.write_bytes, data)
        draft.replace(copy)
    return copy


def picture_note(kind: str) -> str:
    """What a model has to be told about a picture of this media type, after a sentence."""
    return " If it has several pages, only the first is shown." if kind == "image/tiff" else ""


def kind_of(data: bytes, name: str) -> str:
    """The media type, by the bytes. The name only says what kind of text a text is."""
    if is_mail(data):
        return "message/rfc822"
    if b"\0" in data or is_document(data):
        return _binary_kind(data) or "application/octet-stream"
    named = mimetypes.guess_type(name)[0] or ""
    return named if named.startswith("text/") or named == "application/json" else "text/plain"


def is_document(data: bytes) -> bool:
    """Whether the file needs a parser, and so cannot be edited as text."""
    return data[:64].lstrip().startswith(_CONTAINERS) or is_pdf(data) or is_mail(data)


def is_pdf(data: bytes) -> bool:
    """Some programs write a few bytes before a PDF's header."""
    start = data[:64].lstrip()
    late = b"%PDF-" in data[:1024] and b"\0" in data and not start.startswith(_CONTAINERS)
    return late or start.startswith(b"%PDF-")


def is_mail(data: bytes) -> bool:
    """Whether a mail program wrote it. A draft with only From, To and Subject is ordinary text."""
    headers = found[1] if (found := _MAIL_HEADERS.match(data, 0, 2**17)) else b""
    if data.startswith(b"From ") and (_PATCH.match(data) or b"\nFrom " in data):
        return False  # A patch from Git, or a mailbox of many messages.
    return bool(
        re.search(rb"(?m)^(?:From|Subject|FROM|SUBJECT):", headers) and _MAIL_SIGNS.search(headers)
    )


def _binary_kind(data: bytes) -> str | None:
    """Text may begin as a format does: `BMW` as a bitmap, say."""
    import filetype  # type: ignore[import-untyped]

    if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis"):
        return "image/heic"  # filetype knows only the first of these brands.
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
