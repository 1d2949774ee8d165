"""Chooses the parser for a document. This runs in the child, and imports only what it needs."""

import contextlib
import io
import time
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial

from sayso.adapters import documents
from sayso.adapters.child_process import PARSING, MissingParser, Unreadable
from sayso.adapters.documents.notation import ENCRYPTED, TOO_LONG
from sayso.runtime.core import diagnostics
from sayso.runtime.core.i18n import Text

MAX_CHARACTERS = 10_000_000
MAX_DEPTH = 3  # Of messages attached to messages.
_NAMES = {
    "doc": "a Word file",
    "docx": "a Word file",
    "ppt": "a PowerPoint file",
    "pptx": "a PowerPoint file",
    "xlsx": "an Excel file",
    "epub": "an EPUB book",
    "odt": "an OpenDocument file",
    "ods": "an OpenDocument file",
    "odp": "an OpenDocument file",
    "rtf": "an RTF file",
}
# The content that is lost in the binary formats, which cannot be edited first as XML can.
_LEFT_OUT = {
    "doc": "headers, footers, comments, text boxes, charts and choices in forms",
    "ppt": "comments, charts, link addresses and table layout",
    "xlsx": "hidden sheets, rows and columns, comments, charts and link addresses",
}
_OTHER_PACKAGES = {
    "Index/": "an Apple Pages, Numbers or Keynote file",
    "visio/": "a Visio drawing",
    "FixedDoc": "an XPS document",
    "content.xml": "an OpenDocument drawing, formula or database",
}


def document(data: bytes, depth: int = 0) -> str:
    if documents.is_mail(data):
        from sayso.adapters.documents import mail

        return _join_within_limits(mail.eml(data, partial(_read_attachment, depth + 1)))
    _require_parsers()
    if documents.is_pdf(data):
        from sayso.adapters.documents import pdf

        with _explain_errors("a PDF"):
            return _join_within_limits(pdf.read(data))
    import anydoc

    kind = anydoc.format_from_bytes(data := data.lstrip())
    if data.startswith(b"PK"):
        with _explain_errors(_NAMES.get(kind or "", "a ZIP archive or an Office file")):
            return _join_within_limits(_read_package(data, kind))
    with _explain_errors(_NAMES.get(kind or "", "an Office file")):
        return _join_within_limits(_read_single_file(data, kind, depth))


def html(data: bytes) -> str:
    _require_parsers()
    from sayso.adapters.documents.html import page

    source = documents.without_note(whole := data.decode())
    with _explain_errors("a web page"):
        if not (text := page(source)):
            raise Unreadable("It is a page without text. It may need JavaScript to show any.")
    return _join_within_limits([whole.removesuffix(source) + text])


def _require_parsers() -> None:
    if extra := diagnostics.missing_extra("documents", *documents.PARSERS):
        raise MissingParser(f"It needs {extra}")


@contextlib.contextmanager
def _explain_errors(what: str) -> Iterator[None]:
    """Turn a parser's error into `Unreadable`, naming the format. The file need not be damaged."""
    try:
        yield
    except (Unreadable, MemoryError):
        raise
    except zipfile.BadZipFile:
        raise Unreadable(Text("It is {what}, but damaged or incomplete.", what=what)) from None
    except Exception as error:
        import anydoc

        if isinstance(error, anydoc.EncryptedError):
            raise Unreadable(ENCRYPTED) from None
        if isinstance(error, anydoc.ResourceLimitError):
            raise Unreadable(
                Text("It is {what} that is too large or complex to read.", what=what)
            ) from None
        cause = str(error) if isinstance(error, anydoc.ConvertError) else type(error).__name__
        raise Unreadable(
            Text(
                "It is {what} that the parser could not read ({cause}).",
                what=what,
                cause=cause[:200],
            )
        ) from None


def _read_package(data: bytes, kind: str | None) -> Iterable[str]:
    from sayso.adapters.documents import html, office, opendocument, workbook
    from sayso.adapters.documents.package import Package

    package = Package(data)
    main = next(iter(package.related("", "officeDocument")), "")
    match kind:
        case "docx":
            return [office.word(package, main or "word/document.xml")]
        case "pptx":
            return [office.slides(package, main or "ppt/presentation.xml")]
        case "xlsx" if main.endswith(".bin"):
            return _read_binary(data, kind)
        case "xlsx":
            return workbook.read(package, main or "xl/workbook.xml")
        case "odt" | "ods" | "odp":
            return [opendocument.read(package, kind)]
        case "epub":
            return [html.book(package)]
    if "encrypted-package" in package.names:
        raise Unreadable(ENCRYPTED)
    for start, what in _OTHER_PACKAGES.items():
        if any(name.startswith(start) for name in package.names):
            raise Unreadable(
                Text("It is {what}, which Sayso does not read. Export it as PDF.", what=what)
            )
    raise Unreadable("It is a ZIP archive, not a document. Unpack it first.")


def _read_single_file(data: bytes, kind: str | None, depth: int) -> Iterable[str]:
    import olefile

    from sayso.adapters.documents import mail, rtf

    if kind == "rtf":
        return [rtf.read(data)]
    streams = {path[0] for path in olefile.OleFileIO(io.BytesIO(data)).listdir()}
    if "EncryptedPackage" in streams:
        raise Unreadable(ENCRYPTED)
    if "__properties_version1.0" in streams:
        return mail.msg(data, partial(_read_attachment, depth + 1))
    if kind in _LEFT_OUT:
        return _read_binary(data, kind)
    raise Unreadable(
        "It is a Microsoft compound file that Sayso does not read, such as a Visio or Publisher "
        "file. Export it as PDF."
    )


def _read_binary(data: bytes, kind: str) -> Iterator[str]:
    import anydoc

    from sayso.adapters.documents.markdown import MarkdownWriter

    yield (
        f"[In this binary Office format, any {_LEFT_OUT[kind]} are left out, and superscripts "
        f"look like ordinary text. A copy saved as .{kind[:3]}x has them.]\n"
    )
    yield MarkdownWriter(data, anydoc.format_from_extension(kind) or "doc").text()


def _read_attachment(
    depth: int, data: bytes, name: str, media_type: str, charset: str | None
) -> str:
    if depth > MAX_DEPTH:
        raise Unreadable("It is nested too deeply.")
    if documents.is_document(data):
        return document(data, depth)
    text = documents.plain_text(data, charset)
    return html(text.encode()) if documents.is_html(data, name, media_type) else text


def _join_within_limits(pieces: Iterable[str]) -> str:
    """Join pieces of text. A very long or slow document is truncated rather than refused."""
    deadline, kept, length = time.monotonic() + PARSING.seconds / 2, [], 0
    for piece in pieces:
        kept.append(piece[: MAX_CHARACTERS - length])
        if (length := length + len(piece) + 1) > MAX_CHARACTERS or time.monotonic() > deadline:
            kept.append(TOO_LONG)
            break
    return "\n".join(kept).strip()
