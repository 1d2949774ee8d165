"""PDF files. pdf-inspector finds the text and its positions, and PDFium draws scanned pages."""

import base64
import ctypes
import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pdf_inspector
import pypdfium2
from pdf_inspector import TextItem
from pypdfium2 import raw

from sayso.adapters.child import Unreadable
from sayso.adapters.documents import layout
from sayso.adapters.documents.notation import ENCRYPTED, SCAN, comment

BATCH_PAGES = 250
SCAN_CHARACTERS = 200  # A scan may carry this much real text, such as a stamp or a page number.
LONGEST_SIDE = 1568


def read(data: bytes) -> Iterator[str]:
    document = _opened(data)
    for start in range(1, len(document) + 1, BATCH_PAGES):
        numbers = list(range(start, min(start + BATCH_PAGES, len(document) + 1)))
        items = defaultdict(list)
        for item in _items(data, numbers):
            items[item.page].append(item)
        for number in numbers:
            yield _page(page := document[number - 1], number, items[number]) + "\n"
            page.close()
    for index in range(document.count_attachments()):
        yield f"[Attached file left out: {document.get_attachment(index).get_name()}]"
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        yield "[The fields of this XFA form are left out. A copy printed to PDF has them.]"


def pictures(data: bytes, *numbers: str) -> bytes:
    """These pages as JPEG pictures, each a line of base64."""
    document, drawn = _opened(data), []
    document.init_forms()
    for number in numbers:
        page = document[int(number) - 1]
        image = page.render(scale=(LONGEST_SIDE - 1) / max(page.get_size())).to_pil()
        image.convert("RGB").save(out := io.BytesIO(), "JPEG", quality=85)
        drawn.append(base64.b64encode(out.getvalue()))
    return b"\n".join(drawn)


def _opened(data: bytes) -> Any:
    try:
        return pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable(ENCRYPTED) from None
        raise Unreadable("It is a PDF, but damaged or incomplete.") from None


def _items(data: bytes, numbers: list[int]) -> list[TextItem]:
    try:
        return pdf_inspector.extract_text_with_positions_bytes(data, numbers)
    except ValueError:  # PDFium repairs more files, and its text is used instead.
        return []


def _page(page: Any, number: int, items: list[TextItem]) -> str:
    words = [item for item in items if item.item_type == "text" and item.text.strip()]
    text, plain = layout.text(words), page.get_textpage().get_text_range().strip()
    if _letters(text) < 0.9 * _letters(plain):  # Text without its layout is better than none.
        text = plain.replace("\r\n", "\n")
    images = [item.width * item.height for item in items if item.item_type == "image"]
    covered = sum(images) > 0.3 * page.get_width() * page.get_height()
    garbled = text.count("\ufffd") > 0.1 * len(text)
    drawn = raw.FPDFPage_CountObjects(page) > len(words)
    remarks = [*_links_and_fields(items, words), *_comments(page)]
    if (
        garbled
        or (covered and _letters(text) < SCAN_CHARACTERS)
        or (drawn and not text and (images or _has_ink(page)))
    ):
        lines = [SCAN.format(number), "" if garbled else text]
    elif text or remarks:
        lines = [f"[Page {number}]", text, *["[Picture left out]"] * bool(images and not covered)]
        lines += ["[The page's picture is left out. Its text may come from OCR.]"] * covered
    else:
        lines = [f"[Page {number} has no text]"]
    return "\n".join(filter(None, lines + remarks))


def _letters(text: str) -> int:
    return len("".join(text.split())) - text.count("\ufffd")


def _has_ink(page: Any) -> bool:
    return any(part.type != raw.FPDF_PAGEOBJ_TEXT for part in page.get_objects())


def _links_and_fields(items: list[TextItem], words: list[TextItem]) -> Iterator[str]:
    for item in items:
        if item.item_type == "form_field":
            yield f"[Form field] {item.text}"
        elif item.item_type.startswith("link"):
            label = " ".join(
                word.text.strip()
                for word in words
                if item.y - 2 <= word.y <= item.y + item.height
                and word.x + 1 < item.x + item.width
                and item.x + 1 < word.x + word.width
            )
            if item.text not in label:
                yield f"[Link] [{label}]({item.text})"


def _comments(page: Any) -> Iterator[str]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        others = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_WIDGET)
        if raw.FPDFAnnot_GetSubtype(annotation) not in others and (
            text := _entry(annotation, b"Contents")
        ):
            yield comment(_entry(annotation, b"T"), text).strip()
        raw.FPDFPage_CloseAnnot(annotation)


def _entry(annotation: Any, key: bytes) -> str:
    size = raw.FPDFAnnot_GetStringValue(annotation, key, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    raw.FPDFAnnot_GetStringValue(annotation, key, buffer, size)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")
