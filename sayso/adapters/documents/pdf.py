"""Reads PDF files with PDFium, and renders their scanned pages."""

import base64
import ctypes
import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2
from pypdfium2 import raw

from sayso.adapters.child_process import Unreadable
from sayso.adapters.documents import layout
from sayso.adapters.documents.notation import ENCRYPTED, SCAN, comment
from sayso.adapters.documents.phrases import Box, Characters

SCAN_CHARACTERS = 200  # A scan may carry this much real text, such as a stamp or a page number.
LONGEST_SIDE = 1568
DRAWING = "[A drawing or chart is left out. Only its labels are given.]"
MIN_DRAWING_POINTS = 40  # A smaller shape is taken for an icon.
MAX_SEGMENTS = 300


def read(data: bytes) -> Iterator[str]:
    document = _open(data)
    for number, page in enumerate(document, 1):
        yield _page(page, number) + "\n"
        page.close()
    for index in range(document.count_attachments()):
        yield f"[Attached file left out: {document.get_attachment(index).get_name()}]"
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        yield "[The fields of this XFA form are left out. A copy printed to PDF has them.]"


def pictures(data: bytes, *numbers: str) -> bytes:
    """Render the given pages as JPEG pictures, each as one line of base64."""
    document, drawn = _open(data), []
    for number in numbers:
        page = document[int(number) - 1]
        image = page.render(scale=(LONGEST_SIDE - 1) / max(page.get_size())).to_pil()
        image.convert("RGB").save(out := io.BytesIO(), "JPEG", quality=85)
        drawn.append(base64.b64encode(out.getvalue()))
    return b"\n".join(drawn)


def _open(data: bytes) -> Any:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable(ENCRYPTED) from None
        raise Unreadable("It is a PDF, but damaged or incomplete.") from None
    document.init_forms()
    return document


def _page(page: Any, number: int) -> str:
    characters = Characters(text_page := page.get_textpage())
    parts = [part for part in page.get_objects() if part.type != raw.FPDF_PAGEOBJ_TEXT]
    paths = [part for part in parts if part.type == raw.FPDF_PAGEOBJ_PATH]
    shapes = [characters.upright(Box(*path.get_bounds())) for path in paths]
    text = "" if characters.garbled else layout.text(characters.phrases(), shapes)
    images = [part.get_bounds() for part in parts if part.type == raw.FPDF_PAGEOBJ_IMAGE]
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in images)
    covered = area > 0.3 * page.get_width() * page.get_height()
    drawn = parts and not text  # Letters may also be drawn as outlines.
    remarks = list(dict.fromkeys(filter(None, _annotations(page, text_page))))
    if characters.garbled or drawn or (covered and len("".join(text.split())) < SCAN_CHARACTERS):
        lines = [SCAN.format(number), text]
    elif covered:
        lines = [f"[Page {number}]", text, "[Picture left out. The text may come from OCR of it.]"]
    elif text or remarks:
        lines = [f"[Page {number}]", text]
        if images:
            lines.append("[Picture left out]")
        if _has_drawing(paths, shapes):
            lines.append(DRAWING)
    else:
        lines = [f"[Page {number} has no text]"]
    return "\n".join(filter(None, lines + remarks))


def _annotations(page: Any, text_page: Any) -> Iterator[str]:
    """The page's form fields, links and comments."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_WIDGET:
            yield _field(page.pdf.formenv, annotation)
        elif kind == raw.FPDF_ANNOT_LINK:
            yield _link(page.pdf, text_page, annotation)
        elif kind != raw.FPDF_ANNOT_POPUP and (
            text := _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        ):
            yield comment(_string(raw.FPDFAnnot_GetStringValue, annotation, b"T"), text).strip()
        raw.FPDFPage_CloseAnnot(annotation)


def _link(document: Any, text_page: Any, annotation: Any) -> str:
    action = raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(annotation))
    if not action or (size := raw.FPDFAction_GetURIPath(document, action, None, 0)) < 2:
        return ""
    raw.FPDFAction_GetURIPath(document, action, path := ctypes.create_string_buffer(size), size)
    raw.FPDFAnnot_GetRect(annotation, box := raw.FS_RECTF())
    label = " ".join(text_page.get_text_bounded(box.left, box.bottom, box.right, box.top).split())
    address = path.value.decode(errors="replace")
    return "" if address in label else f"[Link] [{label}]({address})"


def _field(form: Any, widget: Any) -> str:
    if form is None:  # The widgets belong to no form, as happens when pages are copied.
        name, value = (_string(raw.FPDFAnnot_GetStringValue, widget, key) for key in (b"T", b"V"))
    else:
        name = _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
        if label := _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget):
            name = name if label == name else f"{name} ({label})"
        chosen = (
            _string(raw.FPDFAnnot_GetOptionLabel, form, widget, option)
            for option in range(raw.FPDFAnnot_GetOptionCount(form, widget))
            if raw.FPDFAnnot_IsOptionSelected(form, widget, option)
        )
        value = ", ".join(chosen) or _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    return f"[Form field] {name}: {' '.join(value.splitlines())}" if value else ""


def _string(function: Callable[..., int], *arguments: Any) -> str:
    """Call a PDFium function that first gives the size of a string, then fills a buffer with it."""
    size = function(*arguments, None, 0)
    function(*arguments, buffer := (ctypes.c_ushort * (size // 2))(), size)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")


def _has_drawing(paths: list[Any], boxes: list[Box]) -> bool:
    """Whether the paths are a chart or diagram, not just ruling. `boxes` are their bounds."""
    return _has_bars(boxes) or any(
        min(box.right - box.left, box.top - box.bottom) > MIN_DRAWING_POINTS and _is_slanted(path)
        for path, box in zip(paths, boxes, strict=True)
    )


def _has_bars(boxes: list[Box]) -> bool:
    """Whether boxes of one thickness stand on one axis and have at least three lengths."""
    lengths = defaultdict(set)
    for box in boxes:
        width, height = round(box.right - box.left), round(box.top - box.bottom)
        if min(width, height) > 3:
            lengths["upright", round(box.bottom), width].add(height)
            lengths["level", round(box.left), height].add(width)
    return any(len(found) >= 3 for found in lengths.values())


def _is_slanted(path: Any) -> bool:
    """Whether the path runs diagonally for longer than the rounded corners of a box do."""
    x, y, slant = ctypes.c_float(), ctypes.c_float(), 0.0
    xs: list[float] = []
    ys: list[float] = []
    for index in range(min(raw.FPDFPath_CountSegments(path), MAX_SEGMENTS)):
        raw.FPDFPathSegment_GetPoint(segment := raw.FPDFPath_GetPathSegment(path, index), x, y)
        if xs and raw.FPDFPathSegment_GetType(segment) != raw.FPDF_SEGMENT_MOVETO:
            slant += min(abs(x.value - xs[-1]), abs(y.value - ys[-1]))
        xs.append(x.value)
        ys.append(y.value)
    return bool(xs) and slant > 0.4 * min(max(xs) - min(xs), max(ys) - min(ys))
