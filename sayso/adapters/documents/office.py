"""Word, PowerPoint and RTF files. What anydoc would drop is first rewritten as ordinary text."""

import copy
import re
from collections.abc import Iterator

from lxml import etree

from sayso.adapters.documents.markdown import Writer, link
from sayso.adapters.documents.notation import TOO_LONG, comment, shifted
from sayso.adapters.documents.package import (
    Element,
    Package,
    attribute,
    made,
    relationship_id,
    shorten,
)

NOTES = "[Notes]"

_SYMBOLS = {
    "Symbol": dict(zip("abgdelmnpqrstwDSW£³±´°®¹»-", "αβγδελμνπθρστωΔΣΩ≤≥±×°→≠≈−", strict=True)),
    "Wingdings": dict(zip("o¨ûüýþà", "☐☐✗✓☒☑→", strict=True)),
    "Wingdings 2": dict(zip("£OPRST", "☐✗✓☑☒☒", strict=True)),
}

_RTF_GROUP = re.compile(rb"\{(?:\\\*)?\\(header|footer|annotation)[lrf]?(?![a-z]) ?")
_RTF_SHIFT = re.compile(
    rb"(\\(super|sub)(?![a-z])(?:\s*\\(?!chftn|nosupersub|u-?\d)[a-z]+-?\d*)*+ ?[\r\n]*)"
    rb"((?:[^\\{};]|\\'[0-9a-f]{2})+)(?=[\\{}])"
)


def word(package: Package, main: str) -> str:
    cut = shorten(package.amend(main).find("{*}body"))
    styles = {
        attribute(style, "styleId"): position
        for name in package.related(main, "styles")
        for style in package.read(name).iter("{*}style")
        if (position := attribute(style.find("{*}rPr/{*}vertAlign"), "val"))
    }
    comments = {
        attribute(entry, "id"): comment(attribute(entry, "author"), _text(entry))
        for name in package.related(main, "comments")
        for entry in package.read(name).iter("{*}comment")
    }
    for name in (main, *package.related(main, "footnotes", "endnotes")):
        _amend_runs(package.amend(name), styles, comments)
    margins = []
    for kind in ("header", "footer"):
        for name in package.related(main, kind):
            _amend_runs(part := package.read(name), styles, comments)
            links = package.relationships(name)
            for anchor in part.iter("{*}hyperlink"):
                if target := links.get(relationship_id(anchor)):
                    anchor[:] = [made(anchor, "r/t", link(_text(anchor), target[1]))]
            if text := _text(part):
                margins.append(f"[{kind.title()}: {text}]")
    body = Writer(package.saved(), "docx").text()
    return "\n\n".join([*dict.fromkeys(margins), body, *[TOO_LONG] * cut])


def _amend_runs(part: Element, styles: dict[str, str], comments: dict[str, str]) -> None:
    for properties in {mark.getparent() for mark in part.iter("{*}vertAlign", "{*}rStyle")}:
        style = attribute(properties.find("{*}rStyle"), "val")
        position = attribute(properties.find("{*}vertAlign"), "val") or styles.get(style)
        if position in ("superscript", "subscript"):
            for text in properties.getparent().iterfind("{*}t"):
                text.text = shifted(text.text or "", up=position == "superscript")
    for mark in list(part.iter("{*}commentReference")):
        mark.addnext(made(mark, "t", comments.get(attribute(mark, "id"))))
    for mark in list(part.iter("{*}noBreakHyphen", "{*}sym")):
        mark.getparent().replace(mark, made(mark, "t", _character(mark)))
    for field in list(part.iter("{*}ffData")):
        if (value := _field_value(field)) and (run := field.getparent().getparent()) is not None:
            run.addprevious(made(run, "r/t", value))


def _character(mark: Element) -> str:
    """A non-breaking hyphen, or a character from a font that has an encoding of its own."""
    if not mark.tag.endswith("}sym"):
        return "-"
    code, font = int(attribute(mark, "char") or "0", 16), attribute(mark, "font")
    if code > 0xFF and code >> 8 != 0xF0:
        return chr(code)
    return _SYMBOLS.get(font, {}).get(chr(code & 0xFF), "[Symbol left out]")


def _field_value(field: Element) -> str:
    """The state of a legacy check box or drop-down list, which is stored in no run."""
    if (box := field.find("{*}checkBox")) is not None:
        state = next((s for n in ("checked", "default") for s in box.iterfind(f"{{*}}{n}")), None)
        return "☐" if state is None or attribute(state, "val") in ("0", "false", "off") else "☒"
    entries = field.findall("{*}ddList/{*}listEntry")
    chosen = int(attribute(field.find("{*}ddList/{*}result"), "val") or 0)
    return attribute(entries[chosen], "val") if chosen < len(entries) else ""


def _text(element: Element) -> str:
    """The text of a small part, on one line."""
    element = copy.deepcopy(element)
    etree.strip_elements(element, "{*}Fallback")
    pieces = (
        (inner.text or "") if inner.tag.endswith("}t") else " "
        for inner in element.iter("{*}t", "{*}p", "{*}tab", "{*}br")
    )
    return " ".join("".join(pieces).split())


def slides(package: Package, main: str) -> str:
    authors = {
        author.get("id"): author.get("name")
        for name in package.related(main, "commentAuthors", "authors")
        for author in package.read(name)
    }
    parts = package.relationships(main)
    for number, entry in enumerate(package.read(main).iterfind("{*}sldIdLst/{*}sldId"), 1):
        slide = package.amend(name := parts[relationship_id(entry)][1])
        for part in (slide, *map(package.amend, package.related(name, "notesSlide"))):
            for properties in part.iterfind(".//{*}rPr[@baseline]"):
                if shift := float(properties.get("baseline").rstrip("%")):
                    for text in properties.getparent().iterfind("{*}t"):
                        text.text = shifted(text.text or "", up=shift > 0)
        shapes = slide.find("{*}cSld/{*}spTree")
        hidden = ", hidden" * (slide.get("show") in ("0", "false"))
        shapes.insert(0, _text_box(shapes, f"[Slide {number}{hidden}]"))
        shapes.extend(_text_box(shapes, text) for text in _slide_comments(package, name, authors))
        if package.related(name, "notesSlide"):
            shapes.append(_text_box(shapes, NOTES))
    return with_notes_named(Writer(package.saved(), "pptx").text())


def with_notes_named(text: str) -> str:
    """anydoc quotes the speaker's notes after a slide. Keep their label only if there are any."""
    return re.sub(rf"\n\n{re.escape(NOTES)}(?!\n\n> )", "", text)


def _slide_comments(package: Package, slide: str, authors: dict[str, str]) -> Iterator[str]:
    for name in package.related(slide, "comments"):
        for entry in package.read(name).iter("{*}cm", "{*}reply"):
            body = entry.find("{*}txBody")
            text = entry.findtext("{*}text", "") if body is None else _text(body)
            yield comment(authors.get(entry.get("authorId")), text)


def _text_box(shapes: Element, text: str) -> Element:
    drawing = etree.QName(shapes).namespace.replace("presentationml", "drawingml")
    box = made(shapes, "sp/txBody")
    box[0].append(made(shapes.makeelement(etree.QName(drawing, "p")), "p/r/t", text))
    return box


def rich_text(data: bytes) -> str:
    def shift(found: re.Match[bytes]) -> bytes:
        text = shifted(found[3].decode("latin-1"), up=found[2] == b"super")
        escaped = (c if ord(c) < 256 else f"{{\\uc0\\u{ord(c)} }}" for c in text)
        return found[1] + "".join(escaped).encode("latin-1")

    def label(found: re.Match[bytes]) -> bytes:
        return b"{ [%s] " % found[1].replace(b"annotation", b"comment").title()

    return Writer(_RTF_GROUP.sub(label, _RTF_SHIFT.sub(shift, data)), "rtf").text()
