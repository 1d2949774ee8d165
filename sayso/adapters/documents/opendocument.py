"""OpenDocument files. What anydoc would drop is first rewritten as ordinary text."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import Literal

from lxml import etree

from sayso.adapters.child_process import Unreadable
from sayso.adapters.documents.markdown import MarkdownWriter, table_lines
from sayso.adapters.documents.notation import (
    ENCRYPTED,
    TOO_LONG,
    comment,
    format_script,
    formula_link,
    strike_through,
)
from sayso.adapters.documents.office import NOTES, drop_empty_notes_labels
from sayso.adapters.documents.package import (
    Element,
    Package,
    attribute,
    make_element,
    replace_with_text,
    rewrite_text,
    shorten,
)
from sayso.adapters.documents.symbols import in_unicode, is_symbolic

_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"


def read(package: Package, kind: Literal["odt", "ods", "odp"]) -> str:
    manifest = "META-INF/manifest.xml"
    if manifest in package.names and b"encryption-data" in package.archive.read(manifest):
        raise Unreadable(ENCRYPTED)
    content = package.amend("content.xml")
    cut = shorten(content.find("{*}body"))
    styles = package.read("styles.xml") if "styles.xml" in package.names else content
    _amend_symbols(content, styles)
    _mark_scripts(content, styles)
    for ruby in list(content.iter("{*}ruby")):
        base, reading = ("".join(part.itertext()) for part in (ruby[0], ruby[-1]))
        replace_with_text(ruby, f"{base}({reading})")
    if kind == "ods":
        _amend_cells(content, styles)
    for note in list(content.iter("{*}annotation")):
        text = comment(note.findtext("{*}creator"), _text(note))
        if note.getparent().tag.endswith(("}table-cell", "}page")):
            _append(note.getparent(), text)
            text = ""
        replace_with_text(note, text)
    for number, page in enumerate(content.iterfind("{*}body/*/{*}page"), 1):
        page.insert(0, _title(page, f"[Slide {number}]"))
        _append(page, NOTES)
    for placeholder in content.findall(".//{*}notes//{*}page-number"):
        replace_with_text(placeholder, "")
    margins = [
        f"[{name.title()}: {text}]"
        for name in (("header", "footer") if kind == "odt" else ())
        for part in styles.iter(*(f"{{*}}{name}{side}" for side in ("", "-left", "-first")))
        if (text := _text(part))
    ]
    extras = [*_charts(package, content), *_form_fields(content), *([TOO_LONG] if cut else [])]
    body = drop_empty_notes_labels(MarkdownWriter(package.to_bytes(), kind).text())
    body = re.sub(r"(?m)^#+ (?=\[Slide \d+\]$)", "", body)
    return "\n\n".join([*dict.fromkeys(margins), body, *extras])


def _amend_symbols(content: Element, styles: Element) -> None:
    families: dict[str, str] = {}
    fonts: dict[str, str] = {}
    for part in (styles, content):
        for face in part.iter("{*}font-face"):
            families[attribute(face, "name")] = attribute(face, "font-family")
        for style in part.iter("{*}style"):
            properties = style.find("{*}text-properties")
            fonts[attribute(style, "name")] = (
                families.get(attribute(properties, "font-name"))
                or attribute(properties, "font-family")
                or fonts.get(attribute(style, "parent-style-name"), "")
            )
    if not any(map(is_symbolic, fonts.values())):
        return
    for element in content.iter("{*}p", "{*}h", "{*}span", "{*}a"):
        nested = (element, *element.iterancestors())
        named = (fonts.get(attribute(outer, "style-name")) for outer in nested)
        rewrite_text(element, partial(in_unicode, font=next(filter(None, named), "")))


def _mark_scripts(content: Element, styles: Element) -> None:
    positions = {
        attribute(properties.getparent(), "name"): position.split()[0]
        for part in (styles, content)
        for properties in part.iter("{*}text-properties")
        if (position := attribute(properties, "text-position").strip())
    }
    for span in content.iter("{*}span") if positions else ():
        position = positions.get(attribute(span, "style-name"), "0%")
        if position not in ("0%", "0") and span.text:
            span.text = format_script(span.text, up=not position.startswith(("sub", "-")))


def _amend_cells(content: Element, styles: Element) -> None:
    striking = {
        attribute(properties.getparent(), "name")
        for part in (styles, content)
        for properties in part.iter("{*}text-properties")
        if attribute(properties, "text-line-through-style") not in ("", "none")
    }
    for cell in content.iter("{*}table-cell"):
        if striking and attribute(cell, "style-name") in striking:
            for paragraph in cell.iterfind("{*}p"):
                rewrite_text(paragraph, strike_through)
        if address := formula_link(attribute(cell, "formula").partition("=")[2]):
            _append(cell, address)


def _text(element: Element) -> str:
    for space in element.iter("{*}s", "{*}tab", "{*}line-break"):
        space.text = " "
    return " ".join(" ".join("".join(p.itertext()) for p in element.iter("{*}p", "{*}h")).split())


def _paragraph(text: str) -> Element:
    (paragraph := etree.Element(f"{_TEXT}p")).text = text
    return paragraph


def _frame(page: Element, text: str) -> Element:
    (frame := make_element(page, "frame/text-box"))[0].append(_paragraph(text))
    return frame


def _title(page: Element, text: str) -> Element:
    """anydoc moves titles to the start of a slide, so only a title can precede them."""
    frame = _frame(page, text)
    frame.set("{urn:oasis:names:tc:opendocument:xmlns:presentation:1.0}class", "title")
    return frame


def _append(parent: Element, text: str) -> None:
    parent.append(_frame(parent, text) if parent.tag.endswith("}page") else _paragraph(text))


def _charts(package: Package, content: Element) -> Iterator[str]:
    for embedded in content.iter("{*}object"):
        name = posixpath.normpath(f"{attribute(embedded, 'href')}/content.xml")
        if name not in package.names:
            continue
        if (chart := package.read(name).find("{*}body/{*}chart")) is not None:
            titles = ", ".join(map(_text, chart.iter("{*}title")))
            rows = ([_text(cell) for cell in row] for row in chart.iter("{*}table-row"))
            yield "\n".join([f"[Chart: {titles}]" if titles else "[Chart]", *table_lines(rows)])


def _form_fields(content: Element) -> Iterator[str]:
    for field in content.iterfind(".//{*}forms/{*}form/*"):
        value = attribute(field, "current-value") or attribute(field, "current-selected")
        if field.tag.endswith("}checkbox"):
            value = attribute(field, "current-state") or "unchecked"
        chosen = (o for o in field.iter("{*}option") if attribute(o, "current-selected") == "true")
        if value := value or ", ".join(attribute(option, "label") for option in chosen):
            yield f"[Form field] {attribute(field, 'label') or attribute(field, 'name')}: {value}"
