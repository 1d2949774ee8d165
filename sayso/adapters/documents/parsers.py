"""Text from each kind of document. Only the child imports this, and only the parser it needs."""

import io
import time
import zipfile
from collections.abc import Iterable, Iterator

from sayso.adapters.child import PARSING, Absent, Unreadable
from sayso.adapters.documents import office
from sayso.runtime import extras

MAX_UNPACKED_BYTES = 200 * 2**20
MAX_CHARACTERS = 10_000_000
ENCRYPTED = "It is encrypted. Send a copy without the password."
_OFFICE = {"word/": office.document, "xl/": office.workbook, "ppt/": office.slides}


def document(data: bytes) -> str:
    if data.startswith(b"PK\x03\x04"):
        return _joined(_archive(data))
    if b"%PDF-" in data[:1024]:
        return _joined(_pdf(data))
    # Office's container until 2007 is still used for files with a password.
    if "EncryptedPackage".encode("utf-16-le") in data:
        raise Unreadable(ENCRYPTED)
    raise Unreadable("It is in an old Office format. Save it as .docx, .xlsx, .pptx or PDF.")


def html(data: bytes) -> str:
    _need("trafilatura")
    import trafilatura

    article = trafilatura.extract(
        data, output_format="markdown", include_links=True, favor_recall=True
    )
    if not (text := article or trafilatura.html2txt(data)):
        raise Unreadable("It is a page without text. It may need JavaScript to show any.")
    return text


def _need(*modules: str) -> None:
    if extra := extras.missing("documents", *modules):
        raise Absent(f"It needs {extra}")


def _pdf(data: bytes) -> Iterator[str]:
    _need("pypdf")
    import pypdf

    reader = pypdf.PdfReader(io.BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):  # Many only forbid printing or editing.
        raise Unreadable(ENCRYPTED)
    found = False
    for number, page in enumerate(reader.pages, 1):
        text = page.extract_text().strip()
        found = found or bool(text)
        yield f"[Page {number}]\n{text}\n" if text else f"[Page {number} has no text]\n"
    if not found:
        raise Unreadable("It is a PDF without text, probably a scan. Send its pages as pictures.")
    for name, value in (reader.get_form_text_fields() or {}).items():
        if value:
            yield f"[Form field] {name}: {value}"


def _archive(data: bytes) -> Iterator[str]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
    # The stated sizes can be trusted: `zipfile` gives no byte beyond them.
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise Unreadable(f"It is too large: it unpacks to over {MAX_UNPACKED_BYTES // 2**20} MB.")
    if any(member.flag_bits & 1 for member in members):
        raise Unreadable(ENCRYPTED)
    for folder, parser in _OFFICE.items():
        if any(member.filename.startswith(folder) for member in members):
            _need("docx", "openpyxl", "pptx")
            return parser(io.BytesIO(data))
    if any(member.filename == "content.xml" for member in members):
        raise Unreadable("It is an OpenDocument file. Save it as .docx, .xlsx, .pptx or PDF.")
    raise Unreadable("It is a ZIP archive, not a document. Unpack it first.")


def _joined(pieces: Iterable[str]) -> str:
    """The start of a very long document is worth more than a refusal."""
    deadline, kept, length = time.monotonic() + PARSING.seconds / 2, [], 0
    for piece in pieces:
        kept.append(piece[: MAX_CHARACTERS - length])
        if (length := length + len(piece) + 1) > MAX_CHARACTERS or time.monotonic() > deadline:
            kept.append("[The document goes on. It is too long to be read beyond this point.]")
            break
    return "\n".join(kept).strip()
