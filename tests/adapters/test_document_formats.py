"""What each format's reader keeps. The readers are called directly, without the child process."""

import base64
import datetime
import io
import re
import zipfile
from email.message import EmailMessage

import docx
import msgforge
import openpyxl
import pptx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from openpyxl.styles import Font
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pypdf.annotations import Link, Text
from pypdf.generic import NameObject, RectangleObject

from sayso.adapters.documents import is_document, layout, package, parsers, workbook
from sayso.adapters.documents.phrases import Phrase
from tests.support import documents


def read(file):
    file.save(out := io.BytesIO())
    return parsers.document(out.getvalue())


def test_word_keeps_margins_comments_superscripts_numbers_and_merged_cells():
    word = docx.Document()
    word.sections[0].header.add_table(1, 1, 9999).cell(0, 0).text = "Order 55"
    line = word.add_paragraph("Key a*b_c holds 10")
    line.add_run("-3").font.superscript = True
    word.add_comment(line.add_run(" litres"), "Too few", author="Ann")
    for item in ("First", "Second"):
        word.add_paragraph(item, style="List Number")
    table = word.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(1, 0)).text = "North"
    table.cell(0, 1).text, table.cell(1, 1).text = "4", "5"
    word.add_picture(io.BytesIO(documents.picture()))
    assert read(word).split("\n\n") == [
        "[Header: Order 55]",
        "Key a*b_c holds 10⁻³ litres [Comment by Ann: Too few]",
        "1. First\n2. Second",
        "| North | 4 |\n| North | 5 |",
        "[Picture left out]",
    ]


@pytest.mark.parametrize(
    ("code", "data", "shown"),
    [
        ("FORMCHECKBOX", '<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>', "☒"),
        ("FORMCHECKBOX", '<w:checkBox><w:default w:val="0"/></w:checkBox>', "☐"),
        (
            "FORMDROPDOWN",
            '<w:ddList><w:result w:val="1"/><w:listEntry w:val="Tea"/>'
            '<w:listEntry w:val="Milk"/></w:ddList>',
            "Milk",
        ),
    ],
)
def test_word_keeps_the_choices_in_a_form(code, data, shown):
    word = docx.Document()
    line = word.add_paragraph("Choice: ")
    for run in (
        f'<w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar>',
        f"<w:instrText>{code}</w:instrText>",
        '<w:fldChar w:fldCharType="end"/>',
    ):
        line._p.append(parse_xml(f"<w:r {nsdecls('w')}>{run}</w:r>"))
    assert read(word) == f"Choice: {shown}"


def test_a_long_word_file_says_where_it_was_cut(monkeypatch):
    monkeypatch.setattr(package, "MAX_ELEMENTS", 6)
    word = docx.Document()
    for text in "ABC":
        word.add_paragraph(text)
    assert read(word).startswith("A\n\nB\n\n[The document goes on.")


@pytest.mark.parametrize("batch", [1, 1000])
def test_a_workbook_is_read_as_it_is_shown_in_batches_of_any_size(monkeypatch, batch):
    monkeypatch.setattr(workbook, "BATCH_CELLS", batch)
    book = openpyxl.Workbook(iso_dates=True)
    sheet = book.active
    sheet["B2"], sheet["C2"], sheet["C3"], sheet["C5"] = "North", 501, 0.25, "Line_x000D_end"
    sheet["C2"].number_format, sheet["C3"].number_format = "00000", "0%"
    sheet.merge_cells("B2:B3")
    sheet["C2"].comment, sheet["C3"].hyperlink = Comment("Check", "Ann"), "https://example.org/"
    sheet["A6"] = CellRichText("m", TextBlock(InlineFont(vertAlign="superscript"), "2"))
    sheet["B6"] = datetime.date(2027, 3, 1)
    sheet.row_dimensions[5].hidden = sheet.column_dimensions["C"].hidden = True
    book.create_sheet("Rates").sheet_state = "hidden"
    book["Rates"]["A1"] = 7
    assert read(book).splitlines() == [
        "[Sheet: Sheet]",
        "|  | North | 00501 [Comment by Ann: Check] |",
        "|  | North | 25% (https://example.org/) |",
        "|  |  | Line end | [hidden row]",
        "| m² | 2027-03-01 |",
        "",
        "[Sheet: Rates, hidden]",
        "| 7 |",
    ]


@pytest.mark.parametrize("build", [documents.xlsx, documents.docx, documents.pptx])
def test_strict_ooxml_reads_like_transitional(build):
    def strict(xml):
        for area in ("spreadsheetml", "wordprocessingml", "presentationml", "drawingml"):
            xml = xml.replace(f"{old}/{area}/2006/".encode(), f"{new}/{area}/".encode())
        return xml.replace(
            f"{old}/officeDocument/2006/".encode(), f"{new}/officeDocument/".encode()
        )

    old, new = "schemas.openxmlformats.org", "purl.oclc.org/ooxml"
    with zipfile.ZipFile(io.BytesIO(data := build())) as archive:
        parts = {name: strict(archive.read(name)) for name in archive.namelist()}
    assert parsers.document(documents.zipped(parts)) == parsers.document(data)


def test_slides_are_numbered_and_keep_their_charts():
    deck, data = pptx.Presentation(), CategoryChartData()
    data.categories = ["May"]
    data.add_series("Boats", [31])
    first, second = (deck.slides.add_slide(deck.slide_layouts[6]) for _ in range(2))
    first.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 99, 99, data)
    second.shapes.add_textbox(0, 0, 9, 9).text = "End"
    assert read(deck) == "[Slide 1]\n\n|  | Boats |\n| May | 31 |\n\n[Slide 2]\n\nEnd"


def test_opendocument_keeps_margins_comments_superscripts_and_symbols():
    names = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "text", "style")
    )
    parts = {
        "mimetype": "application/vnd.oasis.opendocument.text",
        "styles.xml": f"<office:document-styles {names}>"
        '<style:style style:name="up"><style:text-properties style:text-position="33% 58%"/>'
        '</style:style><style:font-face style:name="S1" style:font-family="Symbol"/>'
        '<style:style style:name="greek"><style:text-properties style:font-name="S1"/>'
        "</style:style><style:footer><text:p>Draft</text:p></style:footer></office:document-styles>",
        "content.xml": f"<office:document-content {names}><office:body><office:text><text:p>"
        '2<text:span text:style-name="up">n</text:span>'
        "<office:annotation><text:p>Why?</text:p></office:annotation> ways "
        '<text:span text:style-name="greek">m</text:span>g <text:ruby>'
        "<text:ruby-base>山</text:ruby-base><text:ruby-text>やま</text:ruby-text></text:ruby>"
        "</text:p></office:text></office:body></office:document-content>",
    }
    assert (
        parsers.document(documents.zipped(parts))
        == "[Footer: Draft]\n\n2^(n) [Comment: Why?] ways μg 山(やま)"
    )


def test_rtf_keeps_margins_and_superscripts():
    data = (
        rb"{\rtf1\ansi{\header Order 55\par}Gr\'f6\'dfe 10{\super 6} and H\sub 2\nosupersub O\par}"
    )
    assert parsers.document(data) == "[Header] Order 55\n\nGröße 10⁶ and H₂O"
    assert parsers.document(rb"{\rtf1 10{\super\u8211\'966}\par}") == "10^(–6)"


def test_an_epub_keeps_superscripts_and_separate_boxes():
    parts = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfile full-path="a.opf"/></container>',
        "a.opf": '<package><manifest><item id="a" href="a.xhtml"/></manifest>'
        '<spine><itemref idref="a"/></spine></package>',
        "a.css": ".up { vertical-align: super }",
        "a.xhtml": '<html><body><div>10<span class="up">6</span></div>'
        "<div>7&nbsp;m &eacute;</div></body></html>",
    }
    assert parsers.document(documents.zipped(parts)).split() == ["10⁶", "7", "m", "é"]


def test_pdf_values_stay_under_their_headings_with_links_and_comments():
    page = [(50, 700, 12, "Day"), (200, 700, 12, "In"), (350, 700, 12, "Out")]
    page += [(50, 685, 12, "Monday"), (350, 685, 12, "10"), (363.5, 690, 7, "6")]
    notes = (
        Text(rect=(0, 0, 9, 9), text="Too many"),
        Link(rect=(50, 698, 80, 712), url="https://example.org/"),
    )
    _, heading, row, *rest = parsers.document(documents.pdf(page, annotations=notes)).splitlines()
    assert row.split() == ["Monday", "10⁶"] and row.index("10") == heading.index("Out")
    assert rest == ["[Comment: Too many]", "[Link] [Day](https://example.org/)"]


def test_a_pdf_superscript_of_nearly_full_size_is_kept():
    page = [(50, 700, 12, "10"), (63.4, 705, 10, "6"), (69, 700, 12, " or x"), (92.4, 705, 10, "n")]
    assert parsers.document(documents.pdf(page)) == "[Page 1]\n10⁶ or x^(n)"


def test_a_pdf_form_field_keeps_its_accents():
    field = {"/Subtype": NameObject("/Widget"), "/FT": NameObject("/Tx")}
    field |= {"/Rect": RectangleObject((0, 0, 9, 9)), "/T": "City", "/V": "Köln"}
    text = parsers.document(documents.pdf("Form", annotations=(field,)))
    assert text.endswith("[Form field] City: Köln")


def test_word_keeps_symbols_and_non_breaking_hyphens():
    word = docx.Document()
    run = '<w:noBreakHyphen/><w:t>5</w:t><w:sym w:font="Symbol" w:char="F06D"/><w:t>m</w:t>'
    word.add_paragraph()._p.append(parse_xml(f"<w:r {nsdecls('w')}>{run}</w:r>"))
    assert read(word) == "-5μm"


def test_pdf_columns_of_prose_are_read_one_after_the_other():
    lines = [f"and the story goes on in line {n}" for n in range(12)]
    page = [(50 + n // 6 * 250, 700 - n % 6 * 14, 12, line) for n, line in enumerate(lines)]
    assert list(filter(None, parsers.document(documents.pdf(page)).splitlines()))[1:] == lines


def test_a_page_keeps_all_but_its_menus_with_the_main_content_first():
    page = """<body><nav><a href="/">Home</a></nav><aside>Closed on Sundays</aside><main>
        <dl><dt>Area<dd>9 m<sup>2</sup></dl><x-card><div>1</div><div>2</div></x-card>
        <a href="/map?a&b">Map</a><table><tr><td rowspan=2>Bus<td>4<tr><td>5</table></main>"""
    assert parsers.html(page.encode()).split("\n\n") == [
        *("Area", "9 m²", "1", "2", "[Map](/map?a&b)", "| Bus | 4 |\n| Bus | 5 |"),
        *("Closed on Sundays", "[The page's menus are left out.]"),
    ]
    assert parsers.html(b"<div>" * 400 + b"Deep") == "Deep"


def test_mail_is_read_with_its_attachments():
    mail = EmailMessage()
    mail["From"], mail["Subject"] = "Jürgen <j@example.org>", "Größe"
    mail.set_content("View this in a browser.")
    mail.add_alternative("<p>北京见</p>", subtype="html", charset="gb2312", cte="base64")
    mail.add_attachment(documents.pdf("Tides"), "application", "pdf", filename="a.pdf")
    mail.add_attachment(documents.picture(), "image", "png", filename="b.png")
    text = parsers.document(bytes(mail))
    assert text.startswith("From: Jürgen <j@example.org>\nSubject: Größe\n\n北京见\n")
    assert "[Attached file: a.pdf]\n[Page 1]\nTides" in text and "left out: b.png" in text


def test_an_outlook_message_is_read_with_its_attachments(tmp_path):
    (file := tmp_path / "a.pdf").write_bytes(documents.pdf("Tides"))
    mail = msgforge.Message(subject="Größe", text_body="At nine", to=[("a@example.org", "Ann")])
    mail.attach(file)
    mail.save(saved := tmp_path / "a.msg")
    text = parsers.document(saved.read_bytes())
    for part in ("Ann <a@example.org>", "Subject: Größe", "At nine", "a.pdf]\n[Page 1]\nTides"):
        assert part in text


@pytest.mark.parametrize(
    "text",
    [
        "From: me\nTo: you\nSubject: A draft\n\nHello",
        "from: a\nsubject: b\ncontent-type: c\n\nmore: d\n",
        f"From {'a' * 40} Mon Sep 17 2001\nFrom: a@b.c\nMIME-Version: 1.0\n\nA patch",
        "Content-Type: text/plain\n\nHello",
    ],
)
def test_text_that_resembles_mail_stays_text(text):
    assert not is_document(text.encode())


@pytest.mark.parametrize(
    ("cells", "is_table"),
    [
        (["first.person@example.org", "second.person@example.org"], True),
        (["please close the door now", "bitte die Tür jetzt schließen", "100"], True),
        (["北京市海淀区中关村科技发展股份有限公司分公司"] * 2, True),
        (["市的春天来得很早，河边的柳树已经发芽。人们在"] * 2, False),
        (["and so the story goes on and on"] * 3, False),
    ],
)
def test_pdf_rows_are_told_from_columns_of_prose(cells, is_table):
    phrases = [
        Phrase(cell, 250 * column, 250 * column + 200, 700 - 14 * row, 12)
        for row in range(6)
        for column, cell in enumerate(cells)
    ]
    lines = list(filter(None, layout.text(phrases, []).splitlines()))
    assert len(lines) == (6 if is_table else len(phrases))


@pytest.mark.parametrize(("rules", "count"), [(range(710, 620, -14), 6), ((710, 626), 12)])
def test_rules_between_pdf_rows_keep_them_whole(rules, count):
    page = [
        (x, 700 - n * 14, 12, "where is the train station") for n in range(6) for x in (50, 300)
    ]
    drawing = " ".join(f"45 {y} m 550 {y} l S" for y in rules)
    lines = parsers.document(documents.pdf(page, drawing=drawing)).splitlines()
    assert sum("station" in line for line in lines) == count


def test_word_reads_symbol_fonts_and_ruby_as_they_are_shown():
    word = docx.Document()
    word.styles.add_style("Greek", 2).font.name = "Symbol"
    line = word.add_paragraph("5 ")
    line.add_run("m").font.name = "Symbol"
    line.add_run("g ")
    line.add_run("\uf0b3 D", "Greek")
    ruby = (
        "<w:rt><w:r><w:t>やま</w:t></w:r></w:rt><w:rubyBase><w:r><w:t>山</w:t></w:r></w:rubyBase>"
    )
    line._p.append(parse_xml(f"<w:r {nsdecls('w')}><w:ruby>{ruby}</w:ruby></w:r>"))
    assert read(word) == "5 μg ≥ Δ山(やま)"


def test_slides_read_symbol_fonts():
    deck = pptx.Presentation()
    box = deck.slides.add_slide(deck.slide_layouts[6]).shapes.add_textbox(0, 0, 9, 9)
    box.text = "m\uf0b3"
    box.text_frame.paragraphs[0].runs[0].font.name = "Symbol"
    assert read(deck) == "[Slide 1]\n\nμ≥"


def test_rtf_reads_symbol_fonts():
    data = (
        rb"{\rtf1\ansi{\fonttbl{\f0 Arial;}{\f1\fcharset2{\*\panose 05}Symbol;}}"
        rb"5 {\f1 m}g \f1\u-3917\'3f\'b1{\super a}\f0  a"
        rb'{\field{\*\fldinst SYMBOL 87 \\f "Symbol" \\s 12}{\fldrslt\f1\fs24}}\par}'
    )
    assert parsers.document(data) == "5 μg ≥±^(α) aΩ"


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [("iso-8859-1", "cp1252", "5 € “ok”"), ("gb2312", "gbk", "朱镕基"), ("cp850", "cp850", "Köln")],
)
def test_a_charset_label_in_mail_means_what_it_means_in_browsers(label, encoding, text):
    encoded = base64.b64encode(text.encode(encoding)).decode()
    mail = f"Subject: =?{label}?B?{encoded}?=\nContent-Type: text/plain; charset={label}\n\n{text}"
    assert parsers.document(mail.encode(encoding)) == f"Subject: {text}\n\n{text}"


@pytest.mark.parametrize(("page", "note"), [("<p></p>", ""), ("<img src=a>", "[Picture left out]")])
def test_an_html_version_without_text_does_not_hide_the_plain_body(page, note):
    mail = EmailMessage()
    mail["Subject"] = "Code"
    mail.set_content("It is 4711")
    mail.add_alternative(page, subtype="html")
    assert parsers.document(bytes(mail)) == f"Subject: Code\n\nIt is 4711\n\n{note}".strip()


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("10<sup><i>x</i>2</sup> 10<sup><b>-</b>3</sup>", "10^(x2) 10⁻³"),
        ('<span style="text-decoration: line-through">$<b>20</b></span>$15', "~~$20~~$15"),
        (
            "<style>.sale .old, b:hover { text-decoration: line-through }</style>"
            '<p class="sale"><b class="old">20</b>15</p><b class="old">9</b>',
            "~~20~~15\n\n9",
        ),
        ('5 <font face="Symbol">m</font>g <ruby>山<rt>やま</rt></ruby>', "5 μg 山(やま)"),
        ("<svg><text>Sales 42</text></svg><svg><path/></svg>", "[Picture left out: Sales 42]"),
        ('<video><source src="a.mp4"></video>', "[Video left out: a.mp4]"),
    ],
)
def test_a_page_keeps_what_its_styling_and_media_mean(page, shown):
    assert parsers.html(page.encode()) == shown


def test_a_workbook_keeps_struck_cells_symbols_and_the_links_of_formulas():
    book = openpyxl.Workbook()
    book.active.append([20, "m", '=HYPERLINK("https://example.org/","Map")'])
    book.active["A1"].font, book.active["B1"].font = Font(strike=True), Font(name="Symbol")
    book.save(out := io.BytesIO())
    with zipfile.ZipFile(out) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"  # A spreadsheet program stores the formula's value.
    parts[sheet] = re.sub(
        rb"><f>(.*)</f>.*?</c>", rb' t="str"><f>\1</f><v>Map</v></c>', parts[sheet]
    )
    text = parsers.document(documents.zipped(parts))
    assert text.endswith("| ~~20~~ | μ | Map (https://example.org/) |")


@pytest.mark.parametrize(
    ("drawing", "noted"),
    [
        ("50 500 20 40 re f 80 500 20 90 re f 110 500 20 60 re f", True),
        ("50 500 m 100 580 l 150 530 l S", True),
        ("50 500 90 50 re S 140 500 60 50 re S 200 500 70 50 re S 50 400 m 500 400 l S", False),
    ],
)
def test_a_chart_drawn_in_a_pdf_is_noted_but_a_grid_is_not(drawing, noted):
    assert ("chart is left out" in parsers.document(documents.pdf("May", drawing=drawing))) == noted
