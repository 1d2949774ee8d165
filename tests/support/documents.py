"""Small real files of each kind, made by the libraries that write them."""

import datetime
import io
import zipfile
from collections.abc import Callable
from typing import Any


def _saved(save: Callable[[io.BytesIO], Any]) -> bytes:
    save(out := io.BytesIO())
    return out.getvalue()


def pdf(
    *pages: str | list, password: str | None = None, annotations: tuple = (), drawing: str = ""
) -> bytes:
    """A page is one line of text, or a list of `(x, y, font size, text)`.

    `drawing` holds PDF operators that are run on each page.
    """
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def table(**entries: Any) -> DictionaryObject:
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    font = table(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    writer = PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        page[NameObject("/Resources")] = table(Font=table(F1=font))
        placed = [(50, 700, 12, text)] if isinstance(text, str) else text
        shown = (f"BT /F1 {size} Tf {x} {y} Td ({words}) Tj ET" for x, y, size, words in placed)
        content.set_data("\n".join([drawing, *shown]).encode())
        page.replace_contents(content)
    for annotation in annotations:
        writer.add_annotation(0, annotation)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    return _saved(writer.write)


def docx() -> bytes:
    from docx import Document
    from docx.oxml import OxmlElement

    word = Document()
    word.add_heading("Lease")
    for cell, text in zip(word.add_table(1, 2).rows[0].cells, ("Rent", "900 €"), strict=True):
        cell.text = text
    paragraph = word.add_paragraph("Notice is ")
    paragraph._p.append(tracked := OxmlElement("w:ins"))
    tracked.append(paragraph.add_run("three months")._r)
    return _saved(word.save)


def xlsx() -> bytes:
    from openpyxl import Workbook

    book = Workbook()
    book.active.title = "Costs"
    for row in (["Day", None, "Sum"], [], [datetime.date(2027, 3, 1), 0.1 + 0.2, "=B3*2"]):
        book.active.append(row)
    book.create_sheet("Empty")
    return _saved(book.save)


def pptx() -> bytes:
    from pptx import Presentation

    deck = Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Roadmap"
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Ship in May"
    slide.notes_slide.notes_text_frame.text = "Speak slowly"
    return _saved(deck.save)


def zipped(parts: dict[str, str]) -> bytes:
    with zipfile.ZipFile(out := io.BytesIO(), "w") as z:
        for name, content in parts.items():
            z.writestr(name, content)
    return out.getvalue()


def scan(pages: int = 1) -> bytes:
    """A PDF of pictures. Page `n` is filled with the grey `20 * n`."""
    from PIL import Image

    first, *others = (Image.new("L", (300, 400), 20 * n) for n in range(1, pages + 1))
    return _saved(lambda out: first.save(out, "PDF", save_all=True, append_images=others))


def archive(name: str, megabytes: int = 0) -> bytes:
    out = io.BytesIO()
    with (
        zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as z,
        z.open(name, "w") as member,
    ):
        for _ in range(megabytes):
            member.write(bytes(2**20))
    return out.getvalue()


def picture(kind: str = "PNG", size: tuple[int, int] = (40, 30), turned: bool = False) -> bytes:
    from PIL import Image

    exif = Image.Exif()
    if turned:
        exif[0x0112] = 6
    return _saved(lambda out: Image.new("RGB", size, "red").save(out, kind, exif=exif))
