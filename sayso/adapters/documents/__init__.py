"""Extracts text from documents and converts pictures for models. Parsers run in a child process."""

import asyncio
import codecs
import contextlib
import mimetypes
import re
from pathlib import Path, PurePath

from sayso.adapters import child_process
from sayso.adapters.child_process import MissingParser, Unreadable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import new_id

__all__ = [
    "PARSERS",
    "MissingParser",
    "Unreadable",
    "decode",
    "decode_with_encoding",
    "encoding_named",
    "fit_picture",
    "is_document",
    "is_html",
    "is_mail",
    "is_pdf",
    "media_type_of",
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


def decode(data: bytes, charset: str | None = None) -> str:
    """Decode a file or a page, detecting its encoding. For long input, call this in a thread."""
    return decode_with_encoding(data, charset)[0]


def decode_with_encoding(data: bytes, charset: str | None = None) -> tuple[str, str]:
    """Return the text and Python's name for its encoding. `charset` is the sender's claim."""
    import chardet

    if charset:
        with contextlib.suppress(LookupError, ValueError):  # Senders often state a wrong charset.
            stated = encoding_named(charset)
            return data.decode(stated).removeprefix("\ufeff"), codecs.lookup(stated).name
    found = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data) + 1,
        compat_names=False,
    )["encoding"]
    text = data.decode(encoding := codecs.lookup(found or "utf-8").name, "replace")
    # Report ASCII as UTF-8, so that any character can be added to the file.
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
    """Decode a text file for a model, with a note on a guessed encoding. Raises `Unreadable`."""
    kind = _binary_kind(data)
    text, encoding = ("", "") if kind else decode_with_encoding(data, charset)
    if kind or "\0" in text:
        raise Unreadable(
            Text(
                "It is not text or a document that Sayso reads, but {kind}.",
                kind=kind or "binary data",
            )
        )
    stated = charset and _is_same_encoding(charset, encoding)
    note = "" if stated or encoding.startswith("utf") else _GUESSED.format(encoding)
    return note + text.replace("\r\n", "\n")


def _is_same_encoding(charset: str, encoding: str) -> bool:
    try:
        return codecs.lookup(encoding_named(charset)).name == encoding
    except (LookupError, ValueError):
        return False


def without_note(text: str) -> str:
    """Remove the note about a guessed encoding that `plain_text` puts at the start of a text."""
    return text[note.end() :] if (note := _NOTE.match(text)) else text


async def text_of(
    data: bytes, name: str, media_type: str | None = None, charset: str | None = None
) -> str:
    """Extract a file's text. Raises `Unreadable`.

    The content decides the format. The name and the media type only distinguish HTML from text.
    """
    if is_document(data):
        return (await child_process.run("documents.parsers:document", data)).decode()
    text = await asyncio.to_thread(plain_text, data, charset)
    if is_html(data, name, media_type):
        return (
            await child_process.run("documents.parsers:html", text.encode(errors="replace"))
        ).decode()
    return text


async def fit_picture(original: Path) -> Path:
    """Return a copy of a stored picture that every provider accepts. Raises `Unreadable`.

    The copy is made once, and is kept beside the original.
    """
    if not (copy := original.with_suffix(".fit")).exists():
        data = await child_process.run(
            "documents.pictures:convert", await asyncio.to_thread(original.read_bytes)
        )
        (draft := original.with_name(new_id())).touch(mode=0o600)
        await asyncio.to_thread(draft.write_bytes, data)
        draft.replace(copy)
    return copy


def picture_note(kind: str) -> str:
    """Return a sentence for the model about a picture of this media type, if one is needed."""
    return " If it has several pages, only the first is shown." if kind == "image/tiff" else ""


def media_type_of(data: bytes, name: str) -> str:
    """Detect a file's media type from its content. The name only distinguishes kinds of text."""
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
    """Whether the file is a PDF. Some programs write a few bytes before the header."""
    start = data[:64].lstrip()
    late = b"%PDF-" in data[:1024] and b"\0" in data and not start.startswith(_CONTAINERS)
    return late or start.startswith(b"%PDF-")


def is_mail(data: bytes) -> bool:
    """Whether a mail program wrote the file. A draft with only From, To and Subject is text."""
    headers = found[1] if (found := _MAIL_HEADERS.match(data, 0, 2**17)) else b""
    if data.startswith(b"From ") and (_PATCH.match(data) or b"\nFrom " in data):
        return False  # A patch from Git, or a mailbox of many messages.
    return bool(
        re.search(rb"(?m)^(?:From|Subject|FROM|SUBJECT):", headers) and _MAIL_SIGNS.search(headers)
    )


def _binary_kind(data: bytes) -> str | None:
    """Detect a binary format. Text is excluded, since `BMW`, say, starts as a bitmap does."""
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
