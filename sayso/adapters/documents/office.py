"""Word and PowerPoint files. What anydoc would drop is first rewritten as ordinary text."""

import copy
import re
from collections.abc import Iterator

from lxml import etree

from sayso.adapters.documents.markdown import MarkdownWriter, link
from sayso.adapters.documents.notation import TOO_LONG, comment, format_script
from sayso.adapters.documents.package import (
    Element,
    Package,
    attribute,
    make_element,
    relationship_id,
    shorten,
)
from sayso.adapters.documents.symbols import LEFT_OUT, in_unicode, is_symbolic

NOTES = "[Notes]"


def word(package: Package, main: str) -> str:
    cut = shorten(package.amend(main).find("{*}body"))
    styles = {
        attribute(style, "styleId"): style
        for name in package.related(main, "styles")
        for style in package.read(name).iter("{*}style")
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
                    anchor[:] = [make_element(anchor, "r/t", link(_text(anchor), target[1]))]
            if text := _text(part):
                margins.append(f"[{kind.title()}: {text}]")
    body = MarkdownWriter(package.to_bytes(), "docx").text()
    return "\n\n".join([*dict.fromkeys(margins), body, *([TOO_LONG] if cut else [])])


def _amend_runs(part: Element, styles: dict[str, Element], comments: dict[str, str]) -> None:
    _amend_symbols(part, styles)
    for properties in {mark.getparent() for mark in part.iter("{*}vertAlign", "{*}rStyle")}:
        style = styles.get(attribute(properties.find("{*}rStyle"), "val"))
        position = _property(properties.getparent(), styles, "vertAlign", "val")
        position = position or _property(style, styles, "vertAlign", "val")
        if position in ("superscript", "subscript"):
            for text in properties.getparent().iterfind("{*}t"):
                text.text = format_script(text.text or "", up=position == "superscript")
    for mark in list(part.iter("{*}commentReference")):
        mark.addnext(make_element(mark, "t", comments.get(attribute(mark, "id"))))
    for ruby in list(part.iter("{*}ruby")):
        base, reading = ("".join(map(_text, ruby.iterfind(n))) for n in ("{*}rubyBase", "{*}rt"))
        ruby.getparent().replace(ruby, make_element(ruby, "t", f"{base}({reading})"))
    for field in list(part.iter("{*}ffData")):
        if (value := _field_value(field)) and (run := field.getparent().getparent()) is not None:
            run.addprevious(make_element(run, "r/t", value))


def _property(owner: Element | None, styles: dict[str, Element], name: str, key: str) -> str:
    """A text property of a run or a style. A style inherits from the one that it is based on."""
    for _ in range(len(styles) + 1):  # Styles may be based on each other in a circle.
        if owner is None:
            break
        if value := attribute(owner.find(f"{{*}}rPr/{{*}}{name}"), key):
            return value
        owner = styles.get(attribute(owner.find("{*}basedOn"), "val"))
    return ""


def _amend_symbols(part: Element, styles: dict[str, Element]) -> None:
    fonts = {name: _property(style, styles, "rFonts", "ascii") for name, style in styles.items()}
    styled = any(map(is_symbolic, fonts.values()))
    direct = (mark for mark in part.iter("{*}rFonts") if is_symbolic(attribute(mark, "ascii")))
    for run in part.iter("{*}r") if styled else (mark.getparent().getparent() for mark in direct):
        paragraph = next(run.iterancestors("{*}p"), run)
        named = (run.find("{*}rPr/{*}rStyle"), paragraph.find("{*}pPr/{*}pStyle"))
        inherited = (fonts.get(attribute(style, "val"), "") for style in named)
        font = attribute(run.find("{*}rPr/{*}rFonts"), "ascii") or next(filter(None, inherited), "")
        for text in run.iterfind("{*}t") if is_symbolic(font) else ():
            text.text = in_unicode(text.text or "", font)
    for mark in list(part.iter("{*}noBreakHyphen", "{*}sym")):
        mark.getparent().replace(mark, make_element(mark, "t", _character(mark)))


def _character(mark: Element) -> str:
    """A non-breaking hyphen, or a character from a font that has an encoding of its own."""
    if not mark.tag.endswith("}sym"):
        return "-"
    code, font = int(attribute(mark, "char") or "0", 16), attribute(mark, "font")
    if code > 0xFF and code >> 8 != 0xF0:
        return chr(code)
    return in_unicode(chr(code), font) if is_symbolic(font) else LEFT_OUT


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
            _amend_slide_symbols(part)
            for properties in part.iterfind(".//{*}rPr[@baseline]"):
                if shift := float(properties.get("baseline").rstrip("%")):
                    for text in properties.getparent().iterfind("{*}t"):
                        text.text = format_script(text.text or "", up=shift > 0)
        shapes = slide.find("{*}cSld/{*}spTree")
        hidden = ", hidden" if slide.get("show") in ("0", "false") else ""
        shapes.insert(0, _text_box(shapes, f"[Slide {number}{hidden}]"))
        shapes.extend(_text_box(shapes, text) for text in _slide_comments(package, name, authors))
        if package.related(name, "notesSlide"):
            shapes.append(_text_box(shapes, NOTES))
    return drop_empty_notes_labels(MarkdownWriter(package.to_bytes(), "pptx").text())


def _amend_slide_symbols(part: Element) -> None:
    """A run names one font for its letters, and another for characters of the private use area."""
    for text in part.iterfind(".//{*}r/{*}t"):
        latin, symbol = (
            attribute(text.getparent().find(f"{{*}}rPr/{{*}}{name}"), "typeface")
            for name in ("latin", "sym")
        )
        if is_symbolic(latin) or is_symbolic(symbol):
            shown = (in_unicode(c, (c >= "\uf000" and symbol) or latin) for c in text.text or "")
            text.text = "".join(shown)


def drop_empty_notes_labels(text: str) -> str:
    """Remove each notes label that no speaker's notes follow. anydoc writes notes as quotes."""
    return re.sub(rf"\n\n{re.escape(NOTES)}(?!\n\n> )", "", text)


def _slide_comments(package: Package, slide: str, authors: dict[str, str]) -> Iterator[str]:
    for name in package.related(slide, "comments"):
        for entry in package.read(name).iter("{*}cm", "{*}reply"):
            body = entry.find("{*}txBody")
            text = entry.findtext("{*}text", "") if body is None else _text(body)
            yield comment(authors.get(entry.get("authorId")), text)


def _text_box(shapes: Element, text: str) -> Element:
    drawing = etree.QName(shapes).namespace.replace("presentationml", "drawingml")
    box = make_element(shapes, "sp/txBody")
    box[0].append(make_element(shapes.makeelement(etree.QName(drawing, "p")), "p/r/t", text))
    return box
