"""Excel workbooks, read a batch of rows at a time.

anydoc applies the number formats, but it needs some 3 KB of memory for each cell, so it is given
one batch at a time as a workbook of its own. It would also drop hidden cells, comments, links and
formulas that have no stored value.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lxml import etree

from sayso.adapters.documents.markdown import MarkdownWriter, table_lines
from sayso.adapters.documents.notation import comment, format_script, formula_link, strike_through
from sayso.adapters.documents.package import (
    Element,
    Package,
    make_element,
    parse_xml,
    relationship_id,
    zip_parts,
)
from sayso.adapters.documents.symbols import in_unicode, is_symbolic

BATCH_CELLS = 20_000
_BLANK = "\ue000"  # Put in a batch's first cell, since anydoc crops empty rows and columns.
_RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_ESCAPE = re.compile(r"_x(00[0-7][0-9A-F])_")  # How Excel writes a control character.
_MARGIN_CODE = re.compile(r'&(?:"[^"]*"|K[0-9A-F+-]{6}|\d+|[A-Z])')

Position = tuple[int, int]  # A row and a column, counted from 1.


def read(package: Package, main: str) -> Iterator[str]:
    book, parts = _Book(package, main), package.relationships(main)
    for entry in book.root.iterfind("{*}sheets/{*}sheet"):
        hidden = ", hidden" if entry.get("state", "visible") != "visible" else ""
        yield f"\n[Sheet: {entry.get('name')}{hidden}]"
        if (name := parts.get(relationship_id(entry), ("", ""))[1]) in package.names:
            yield from _Sheet(book, name).lines()


class _Font(NamedTuple):
    """The properties of a font that change what a text means."""

    symbols: str = ""
    position: str = ""
    strike: bool = False

    @classmethod
    def of(cls, properties: Element | None) -> "_Font":
        children = () if properties is None else properties.iterchildren("*")
        values = {child.tag.rpartition("}")[2]: child.get("val", "true") for child in children}
        name = values.get("name") or values.get("rFont", "")
        return cls(
            name if is_symbolic(name) else "",
            values.get("vertAlign", "").replace("baseline", ""),
            values.get("strike") in ("1", "true"),
        )

    def apply(self, text: str) -> str:
        text = in_unicode(text, self.symbols)
        text = format_script(text, up=self.position == "superscript") if self.position else text
        return strike_through(text) if self.strike and "~~" not in text else text


class _Book:
    def __init__(self, package: Package, main: str) -> None:
        self.package, self.root = package, package.read(main)
        self.styles = b"".join(map(package.archive.read, package.related(main, "styles")[:1]))
        styles = parse_xml(self.styles or b"<styleSheet/>")
        fonts = {str(n): _Font.of(f) for n, f in enumerate(styles.iterfind("{*}fonts/{*}font"))}
        self.fonts = {
            str(number): font
            for number, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
            if any(font := fonts.get(style.get("fontId"), _Font()))
        }
        self.strings = [
            _string(item)
            for name in package.related(main, "sharedStrings")
            for item in _stream(package, name, "si")
        ]

    def format_rows(self, rows: list[Element]) -> list[list[str]]:
        """The cells of these rows as a spreadsheet program shows them."""
        book, sheet = (
            make_element(self.root, "workbook/sheets/sheet"),
            make_element(self.root, "worksheet/sheetData"),
        )
        book[0][0].attrib.update(
            {"name": "1", "sheetId": "1", f"{{{_RELATIONSHIPS}}}id": "worksheet"}
        )
        # This element says in which year dates start.
        for properties in self.root.iterfind("{*}workbookPr"):
            book.insert(0, book.makeelement(properties.tag, properties.attrib))
        sheet[0].extend(rows)
        parts = {
            "_rels/.rels": _relationships_xml(officeDocument="xl/workbook.xml"),
            "xl/_rels/workbook.xml.rels": _relationships_xml(
                worksheet="sheet.xml", styles="styles.xml"
            ),
            "xl/workbook.xml": etree.tostring(book),
            "xl/sheet.xml": etree.tostring(sheet),
            "xl/styles.xml": self.styles or b"<styleSheet/>",
        }
        writer = MarkdownWriter(zip_parts(parts), "xlsx")
        return [row for b in writer.document.blocks if b.table for row in writer.cells(b.table)]


class _Sheet:
    def __init__(self, book: _Book, name: str) -> None:
        self._book, self._name = book, name
        # Merged ranges and links follow the rows in the file, but are needed before them.
        xml = book.package.archive.read(name)
        start, end = re.search(rb"<(\w+:)?sheetData\b", xml), xml.rfind(b"sheetData>")
        rowless = start and end > start.end()
        self._rest = parse_xml(xml[: start.start()] + xml[end + 10 :] if start and rowless else xml)
        self._merged: dict[int, list[tuple[int, Position]]] = defaultdict(list)
        for merged in self._rest.iter("{*}mergeCell"):
            first, _, last = merged.get("ref", "").partition(":")
            row, column = _parse_reference(first)
            self._merged[row].append((column, _parse_reference(last or first)))
        self._covering: list[tuple[int, Position, str]] = []
        self._remarks: dict[int, dict[int, str]] = defaultdict(lambda: defaultdict(str))
        self._fonts: dict[int, dict[int, _Font]] = defaultdict(dict)
        for (row, column), remark in self._links_and_comments():
            self._remarks[row][column] += remark

    def lines(self) -> Iterator[str]:
        for margin in self._rest.iterfind("{*}headerFooter/*"):
            text = " ".join(_MARGIN_CODE.sub(" ", margin.text or "").replace("&&", "&").split())
            if text not in ("", "Page"):
                yield f"[{'Header' if margin.tag.endswith('Header') else 'Footer'}: {text}]"
        for first, hidden, rows in self._batches():
            for number, cells in enumerate(self._book.format_rows(rows), first):
                cells[0] = cells[0].replace(_BLANK, "")
                for line in table_lines([self._complete_row(number, cells)]):
                    yield f"{line} [hidden row]" if number in hidden else line
        for number, remarks in self._remarks.items():
            yield from (f"[Row {number}]{remark}" for remark in remarks.values())
        package = self._book.package
        for drawing in package.related(self._name, "drawing"):
            yield from (_chart(package.read(name)) for name in package.related(drawing, "chart"))
            yield from ["[Picture left out]"] * len(package.related(drawing, "image"))
            for box in package.read(drawing).iter("{*}txBody"):
                if text := _drawn_text(box):
                    yield f"[Text box: {text}]"

    def _batches(self) -> Iterator[tuple[int, set[int], list[Element]]]:
        """The number of a batch's first row, the numbers of its hidden rows, and its rows."""
        batch: list[Element] = []
        first = number = width = 0
        hidden: set[int] = set()
        for row in _stream(self._book.package, self._name, "row"):
            number = int(row.get("r") or number + 1)
            if not (last_column := self._prepare(row, number)):
                continue
            if batch and (number - first) * max(width, last_column) > BATCH_CELLS:
                yield first, hidden, batch
                batch, hidden, width = [], set(), 0
            if not batch:
                first = number
                _anchor(row, number)
            if row.attrib.pop("hidden", "") in ("1", "true"):
                hidden.add(number)
            row.set("r", str(number))
            batch.append(row)
            width = max(width, last_column)
        if batch:
            yield first, hidden, batch

    def _prepare(self, row: Element, number: int) -> int:
        """Put each cell's text into the cell itself. Returns the last column that holds a value."""
        last = None
        for position, cell in enumerate(row, 1):
            held = {child.tag.rpartition("}")[2]: child for child in cell}
            value = held["v"].text if "v" in held else None
            if value and cell.get("t") == "s":
                cell.set("t", "str")
                held["v"].text = self._book.strings[int(value)]
            elif "is" in held:
                _fill(cell, _string(held["is"]))
            elif not value and "f" in held and cell.get("t") != "str":
                # A formula has no stored value until a spreadsheet program has saved the file.
                _fill(cell, f"={held['f'].text or '(a copy of an earlier formula)'}")
            elif not value:
                continue
            font = self._book.fonts.get(cell.get("s"))
            address = formula_link(held["f"].text or "") if value and "f" in held else ""
            if font or address:
                column = _parse_reference(cell.get("r", ""))[1] or position
                if font:
                    self._fonts[number][column] = font
                if address and address != f" ({value})":
                    self._remarks[number][column] += address
            last = cell
        return 0 if last is None else _parse_reference(last.get("r", ""))[1] or len(row)

    def _complete_row(self, number: int, cells: list[str]) -> list[str]:
        """A row with its merged cells repeated, and its links and comments added."""
        for column, font in self._fonts.pop(number, {}).items():
            cells[column - 1 : column] = map(font.apply, cells[column - 1 : column])
        for column, last in self._merged.pop(number, ()):
            self._covering.append((column, last, "".join(cells[column - 1 : column])))
        self._covering = [merged for merged in self._covering if merged[1][0] >= number]
        for column, (_, end), text in self._covering:
            end = min(end, len(cells))
            cells[column - 1 : end] = [text] * (end - column + 1)
        for column, remark in self._remarks.pop(number, {}).items():
            cells += [""] * (column - len(cells))
            cells[column - 1] += remark
        return cells

    def _links_and_comments(self) -> Iterator[tuple[Position, str]]:
        package = self._book.package
        targets = package.relationships(self._name)
        for anchor in self._rest.iter("{*}hyperlink"):
            if target := targets.get(relationship_id(anchor)):
                yield _parse_reference(anchor.get("ref", "")), f" ({target[1]})"
        for part in map(package.read, package.related(self._name, "comments")):
            authors = {str(n): author.text for n, author in enumerate(part.iter("{*}author"))}
            for entry in part.iter("{*}comment"):
                text = "".join(map(_string, entry.iterfind("{*}text")))
                yield (
                    _parse_reference(entry.get("ref", "")),
                    comment(authors.get(entry.get("authorId")), text),
                )


def _stream(package: Package, name: str, tag: str) -> Iterator[Element]:
    """The elements of a large part, each detached so that the whole is never in memory."""
    with package.archive.open(name) as file:
        options = {"resolve_entities": False, "remove_comments": True}
        previous = None
        for _, element in etree.iterparse(file, tag=f"{{*}}{tag}", **options):
            if previous is not None:  # The parser is not done with the latest element.
                previous.getparent().remove(previous)
                yield previous
            previous = element
        if previous is not None:
            yield previous


def _string(item: Element) -> str:
    text = ""
    for child in item:
        if child.tag.endswith("}t"):
            text += child.text or ""
        elif child.tag.endswith("}r"):
            text += _Font.of(child.find("{*}rPr")).apply(child.findtext("{*}t", ""))
    return _ESCAPE.sub(lambda found: chr(code) if (code := int(found[1], 16)) > 31 else " ", text)


def _fill(cell: Element, text: str) -> None:
    cell.set("t", "str")
    cell[:] = [make_element(cell, "v", text)]


def _anchor(row: Element, number: int) -> None:
    if _parse_reference(row[0].get("r", "A1"))[1] > 1:
        row.insert(0, make_element(row, "c"))
        row[0].set("r", f"A{number}")
    if not row[0].findtext("{*}v", "").strip():
        _fill(row[0], _BLANK)


def _parse_reference(reference: str) -> Position:
    if not (found := re.match(r"\$?([A-Z]{1,3})\$?(\d+)", reference)):
        return 0, 0
    return int(found[2]), sum((ord(c) - 64) * 26**n for n, c in enumerate(reversed(found[1])))


def _drawn_text(element: Element) -> str:
    lines = ("".join(t.text or "" for t in p.iter("{*}t")) for p in element.iter("{*}p"))
    return " ".join(filter(None, lines))


def _chart(chart: Element) -> str:
    ranges = ", ".join(dict.fromkeys(formula.text or "" for formula in chart.iter("{*}f")))
    return f"[Chart of {ranges}: {_drawn_text(chart) or 'no title'}]"


def _relationships_xml(**targets: str) -> bytes:
    entries = "".join(
        f'<Relationship Id="{kind}" Type="{_RELATIONSHIPS}/{kind}" Target="{target}"/>'
        for kind, target in targets.items()
    )
    namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{entries}</Relationships>'.encode()
