"""Text and pictures from real files, through the real child process."""

import asyncio
import io
import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image

from sayso.adapters import child_process
from sayso.adapters.documents import (
    PARSERS,
    Unreadable,
    fit_picture,
    media_type_of,
    text_of,
    without_note,
)
from tests.support import documents

PAGE = b"<html><script>track()</script><body><p>The ferry leaves at nine.</p></body></html>"
SHEETS = "[Sheet: Costs]\n| Day |  | Sum |\n| 2027-03-01 | 0.3 | =B3*2 |\n\n[Sheet: Empty]"
OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600)
LETTER = "Sehr geehrte Frau Müller,\r\ndie Größe der Küche beträgt zwölf Quadratmeter.\r\n"


async def test_each_kind_is_read_by_its_bytes_in_reading_order():
    expected = {
        documents.pdf("One", ""): "[Page 1]\nOne\n\n[Page 2 has no text]",
        documents.pdf("Open", password=""): "[Page 1]\nOpen",
        documents.docx(): "# Lease\n\n| Rent | 900 € |\n\nNotice is three months",
        documents.xlsx(): SHEETS,
        documents.pptx(): "[Slide 1]\n\n## Roadmap\n\nShip in May\n\n[Notes]\n\n> Speak slowly",
        PAGE: "The ferry leaves at nine.",
        b"": "",
        "5 €".encode(): "5 €",
        "<html><meta charset=koi8-r><p>Приливы</p></html>".encode("koi8-r"): "Приливы",
    }
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        expected[LETTER.encode(encoding)] = LETTER.replace("\r", "")
    texts = await asyncio.gather(*(text_of(data, "file.txt") for data in expected))
    assert list(map(without_note, texts)) == list(expected.values())
    assert await text_of("да".encode("koi8-r"), "a", "application/json", "koi8-r") == "да"
    assert await text_of(PAGE, "page.html", "text/plain") == PAGE.decode()


async def test_what_cannot_be_read_is_named():
    causes = {
        documents.pdf("Pay", password="secret"): "encrypted",
        documents.pdf("Cut")[:200]: "damaged",
        OLE: "an Office file that the parser could not read",
        documents.docx()[:900]: "damaged or incomplete",
        documents.zipped({"Index/Document.iwa": ""}): "Apple Pages",
        documents.zipped({"encrypted-package": ""}): "encrypted",
        documents.archive("word/document.xml", megabytes=201): "unpacks to over 200 MB",
        documents.archive("notes.txt"): "ZIP archive",
        documents.picture(): "image/png",
        bytes(range(256)): "binary data",
    }
    reading = (text_of(data, "file") for data in causes)
    errors = await asyncio.gather(*reading, return_exceptions=True)
    for error, cause in zip(errors, causes.values(), strict=True):
        assert isinstance(error, Unreadable) and cause in str(error), (cause, error)


async def test_a_parser_is_stopped_at_its_limits_of_time_and_memory():
    huge = documents.picture("BMP", (1, 1))
    huge = huge[:18] + (9000).to_bytes(4, "little") * 2 + huge[26:]  # Its stated width and height.
    for bounds, why in (
        (child_process.Bounds(seconds=0.001), "seconds"),
        (child_process.Bounds(megabytes=200), "memory"),
    ):
        with pytest.raises(Unreadable, match=why):
            await child_process.run("documents.pictures:convert", huge, bounds=bounds)


async def test_pictures_come_out_upright_small_and_as_png_or_jpeg(tmp_path):
    async def fit(name, data):
        (tmp_path / name).write_bytes(data)
        return (await fit_picture(tmp_path / name)).read_bytes()

    assert await fit("a", documents.picture()) == documents.picture()
    assert media_type_of(await fit("b", documents.picture("WEBP")), "b.webp") == "image/png"
    photo = Image.open(io.BytesIO(await fit("c", documents.picture("JPEG", (3136, 1000), True))))
    assert (photo.format, photo.size) == ("JPEG", (500, 1568))
    with pytest.raises(Unreadable, match="truncated"):
        await fit("d", documents.picture(size=(900, 900))[:300])
    assert media_type_of(b"BMW,2027", "cars.csv") == "text/csv"  # A bitmap starts with "BM" too.


async def test_a_heic_photo_is_converted_and_an_unknown_kind_is_not_called_damaged(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), "red")).save(photo := tmp_path / "a")
    assert media_type_of(photo.read_bytes(), "a") == "image/heic"
    shown = Image.open(await fit_picture(photo))
    assert (shown.format, shown.size) == ("JPEG", (64, 48)) and shown.getpixel((9, 9))[0] > 240
    (icon := tmp_path / "b").write_bytes(documents.picture("ICO"))
    with pytest.raises(Unreadable, match=r"cannot open \(image/x-icon\)"):
        await fit_picture(icon)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("nome;cidade\nJoão;São Paulo\n", "cp1252"),
        ("Artikel;Preis\nKäse;5 €\n", "cp1252"),
        ("部门,人数\n销售部,12\n", "gbk"),
        ("имя,город\nИван,Москва\n", "cp1251"),
        ("imię,miasto\nŁukasz,Łódź\n", "cp1250"),
    ],
)
async def test_a_short_legacy_file_is_decoded_and_the_guess_is_noted(text, encoding):
    note, _, read = (await text_of(text.encode(encoding), "a.csv")).partition("\n")
    assert read == text and "guessed" in note
    assert await text_of(text.encode(encoding), "a.csv", "text/csv", encoding) == text


async def test_utf_8_is_recognised_after_a_long_ascii_start():
    text = "a,b\n" * 100_000 + "é"
    assert await text_of(text.encode(), "a.csv") == text


def test_the_gateway_imports_no_parser():
    script = (
        "import asyncio, sys; from sayso.adapters.documents import text_of;"
        "print(asyncio.run(text_of(sys.stdin.buffer.read(), 'a.pdf')), *sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", script], input=documents.pdf("Hello"))
    assert b"Hello" in words.split()
    assert not {b"PIL", b"chardet", *map(str.encode, PARSERS)} & set(words.split())
