"""Word, Excel and PowerPoint files as lines of text, in reading order."""

import datetime
from collections.abc import Iterable, Iterator
from typing import IO, Any


def document(file: IO[bytes]) -> Iterator[str]:
    import docx

    word = docx.Document(file)
    margins = (part for s in word.sections for part in (s.header, s.footer))
    yield from dict.fromkeys(text for part in margins for p in part.paragraphs if (text := p.text))
    yield from _blocks(word.element.body)
    yield from (f"[Comment by {comment.author}] {comment.text}" for comment in word.comments)


def _blocks(parent: Any) -> Iterator[str]:
    """By the XML, since python-docx passes over tracked insertions and content controls."""
    for element in parent:
        if element.tag.endswith("}p"):
            runs = element.xpath(
                ".//w:r[not(ancestor::w:moveFrom or ancestor::*[local-name()='Fallback'])]"
            )
            if text := "".join(run.text for run in runs).strip():
                yield text
        elif element.tag.endswith("}tr"):
            cells = (cell for cell in element if cell.tag.endswith(("}tc", "}sdt")))
            yield _row(" ".join(_blocks(cell)) for cell in cells)
        else:
            yield from _blocks(element)


def workbook(file: IO[bytes]) -> Iterator[str]:
    import openpyxl

    values, formulas = (
        openpyxl.load_workbook(file, read_only=True, data_only=only).worksheets
        for only in (True, False)
    )
    for sheet, source in zip(values, formulas, strict=True):
        yield f"\n[Sheet: {sheet.title}]"
        for one in (sheet, source):
            one.reset_dimensions()  # Many programs misstate them.
        # A formula has no stored value until a spreadsheet program has saved the file.
        for row, written in zip(sheet.values, source.values, strict=True):
            cells = (w if v is None else v for v, w in zip(row, written, strict=True))
            if line := _row(map(_cell, cells)):
                yield line


def _cell(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value)


def slides(file: IO[bytes]) -> Iterator[str]:
    import pptx

    for number, slide in enumerate(pptx.Presentation(file).slides, 1):
        yield f"\n[Slide {number}]"
        yield from _shapes(slide.shapes)
        notes = slide.has_notes_slide and slide.notes_slide.notes_text_frame
        if notes and notes.text:
            yield f"[Notes] {notes.text}"


def _shapes(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        yield from _shapes(getattr(shape, "shapes", ()))  # A group.
        if shape.has_text_frame and shape.text_frame.text:
            yield shape.text_frame.text.replace("\v", "\n")
        if getattr(shape, "has_table", False):
            yield from (_row(cell.text for cell in row.cells) for row in shape.table.rows)


def _row(cells: Iterable[str]) -> str:
    return " | ".join(" ".join(cell.split()) for cell in cells).rstrip(" |")
