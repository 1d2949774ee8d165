"""Web pages and EPUB books. anydoc reads HTML only in a book, so a page is wrapped as one."""

import re

from lxml import etree, html

from sayso.adapters.documents import css
from sayso.adapters.documents.markdown import MarkdownWriter, picture
from sayso.adapters.documents.notation import TOO_LONG
from sayso.adapters.documents.package import Element, Package, replace_with_text, shorten, zip_parts

_BOOK = {
    "mimetype": b"application/epub+zip",
    "META-INF/container.xml": b'<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
    b'<rootfiles><rootfile full-path="book.opf"/></rootfiles></container>',
    "book.opf": b'<package xmlns="http://www.idpf.org/2007/opf"><manifest>'
    b'<item id="page" href="page.xhtml" media-type="application/xhtml+xml"/></manifest>'
    b'<spine><itemref idref="page"/></spine></package>',
}
_UNSEEN = ("script", "style", "template", "head", "annotation", "datalist")
_BOXES = "div address article aside center dd details dl dt fieldset figcaption figure footer"
_BOXES += " form header legend main nav section summary"
_BLOCKS = "p div table ul ol pre blockquote h1 h2 h3 h4 h5 h6 hr"
_STRUCTURE = {*_BLOCKS.split(), *"html body li tr td th thead tbody tfoot caption".split()}
_MAX_DEPTH = 100  # anydoc refuses deep nesting, which unclosed tags soon cause.
_KEPT_ATTRIBUTES = ("colspan", "rowspan", "start", "type", "value", "reversed", "display")
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#(?:[0-8]|1[124-9]|2\\d|3[01]);")


def page(source: str) -> str:
    """Return all of a page's text apart from its menus, with the main content first."""
    parser = html.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True
    )
    if (root := etree.fromstring(_NOT_IN_XML.sub(" ", source).encode() or b" ", parser)) is None:
        return ""
    title = " ".join(root.findtext("head/title", "").split())
    _amend(root, "".join(style.text or "" for style in root.iter("style")))
    etree.strip_elements(root, *_UNSEEN, with_tail=False)
    if (body := root.find("body")) is None:
        return ""
    body.extend(list(body.itersiblings()))
    cut = shorten(body)
    menus = _arrange(body)
    for element in list(
        body.iter("a", "img", "input", "select", "iframe", "table", "button", "textarea")
    ):
        _simplify(element)
    for element in body.xpath(f".//*[count(ancestor::*) > {_MAX_DEPTH}]"):
        element.tag, element.tail = "deep", f" {element.tail or ''}"
    etree.strip_tags(body, "deep")
    _separate(body)
    for element in root.iter("*"):
        kept = {name: element.get(name) for name in _KEPT_ATTRIBUTES if name in element.attrib}
        element.attrib.clear()
        element.attrib.update(kept)
        if not (element.tag.isascii() and element.tag.isalnum()):
            element.tag = "span"
    root.set("xmlns", "http://www.w3.org/1999/xhtml")
    if not (
        text := MarkdownWriter(
            zip_parts(_BOOK | {"page.xhtml": etree.tostring(root)}), "epub"
        ).text()
    ):
        return ""
    parts = [text]
    if cut:
        parts.append(TOO_LONG)
    if menus:
        parts.append("[The page's menus are left out.]")
    return "\n\n".join(parts if title in text[:1000] else [f"[Title: {title}]", *parts])


def book(package: Package) -> str:
    sheets = (package.archive.read(name) for name in package.names if name.endswith(".css"))
    styles = b"".join(sheets).decode(errors="replace")
    for name in package.names:
        if name.endswith((".xhtml", ".html", ".htm")) and package.archive.read(name).strip():
            _amend(chapter := package.amend(name), styles)
            _separate(chapter)
    return MarkdownWriter(package.to_bytes(), "epub").text()


def _separate(root: Element) -> None:
    """Turn boxes into paragraphs, since anydoc would run the text of adjacent boxes together."""
    boxes, blocks = ([f"{{*}}{name}" for name in names.split()] for names in (_BOXES, _BLOCKS))
    for box in reversed(list(root.iter(*boxes))):
        namespace, brace, _ = box.tag.rpartition("}")
        holds_blocks = next(box.iterdescendants(*blocks), None) is not None
        box.tag = namespace + brace + ("div" if holds_blocks else "p")
    for block in root.iter(*blocks):  # A link or a custom element may wrap a whole card.
        for outer in block.iterancestors():
            namespace, brace, name = outer.tag.rpartition("}")
            if name in _STRUCTURE:
                break
            outer.tag = namespace + brace + "div"


def _amend(root: Element, styles: str) -> None:
    """Rewrite as text the content that anydoc would drop from both pages and books."""
    css.apply(root, styles)
    for drawing in root.xpath(".//*[local-name()='svg'][not(ancestor::*[local-name()='svg'])]"):
        _describe_drawing(drawing)
    for element in list(root.iter("{*}video", "{*}audio", "{*}object", "{*}embed", "{*}rt")):
        namespace, brace, name = element.tag.rpartition("}")
        if name != "rt":
            address = "".join(element.xpath("(@src | @data | */@src)[1]"))[:200]
            label = name.title() if name in ("video", "audio") else "Embedded file"
            source = f": {address}" if address else ""
            css.enclose(element, f" [{label} left out{source}] ", " ")
            element.tag = namespace + brace + "span"
        elif element.getparent().find("{*}rp") is None:
            css.enclose(element, "(", ")")


def _describe_drawing(drawing: Element) -> None:
    """Replace an SVG drawing with a note that lists its labels. An icon is just removed."""
    labels = (" ".join(" ".join(text.itertext()).split()) for text in drawing.iter("{*}text"))
    title = drawing.get("aria-label") or drawing.findtext("{*}title")
    described = "; ".join(filter(None, (title, *labels)))
    is_picture = drawing.get("role") == "img" or drawing.find(".//{*}image") is not None
    shown = (described or is_picture) and drawing.get("aria-hidden") != "true"
    replace_with_text(drawing, f" {picture(described)} " if shown else "")


def _arrange(body: Element) -> bool:
    """Move the main content to the start and remove the menus. Returns whether there were any."""
    main = body.xpath(".//main | .//*[@role='main']") or body.xpath(".//article")
    if main and all(main[0] in other.iterancestors() for other in main[1:]):
        main[0].addnext(rest := body.makeelement("span"))
        rest.text, main[0].tail = main[0].tail, None
        body.insert(0, main[0])
        body.text, main[0].tail = None, body.text
    menus = body.xpath("(.//nav | .//*[@role='navigation'])[not(.//h1 or .//table)]")
    if sum(len(menu.text_content()) for menu in menus) > 0.9 * len(body.text_content()):
        return False  # The page is itself a table of contents.
    for menu in menus:
        menu.drop_tree()
    return bool(menus)


def _simplify(element: Element) -> None:
    """Rewrite as text an element that anydoc would drop, or would treat as a file of the book."""
    match element.tag:
        case "a":
            address = element.get("href", "#").strip()
            text = element.text_content().strip()
            if text and text != address and not address.startswith(("#", "javascript:", "data:")):
                element.text = "[" + (element.text or "").lstrip()
                etree.SubElement(element, "span").text = f"]({address})"
        case "img" if element.get("alt") != "" and element.get("width") not in ("0", "1"):
            element.text = picture(element.get("alt"))
        case "input" if element.get("type") in ("checkbox", "radio"):
            element.text = "☒ " if "checked" in element.attrib else "☐ "
        case "input" if element.get("type") not in ("hidden", "password"):
            element.text = f" {element.get('value', '')} "
        case "select":
            options = element.xpath(".//option[@selected]") or element.xpath(".//option")[:1]
            element[:], element.text = [], f" {', '.join(o.text_content() for o in options)} "
        case "button" | "textarea":
            element.tail = f" {element.tail or ''}"
        case "iframe":
            element[:], element.text = [], f"[Frame left out: {element.get('src', '')[:200]}]"
        case "table":
            rows = element.xpath("tr | */tr")
            cells = [cell for row in rows for cell in row.iterchildren("td", "th")]
            holds_page = element.xpath(".//table | .//h1 | .//h2") and not element.xpath(
                "*/th | */tr/th"
            )
            if holds_page or len(cells) == len(rows) or element.get("role") == "presentation":
                for part in (element, *element.iterchildren("*"), *rows, *cells):
                    part.tag = "div"  # The table only lays out the page.
            return
    element.tag = "span"
