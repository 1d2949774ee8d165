"""Rewrites CSS that carries meaning (symbol fonts, superscripts, strike-through) as plain text."""

import re
from collections.abc import Iterator
from functools import partial

from sayso.adapters.documents.notation import format_script, strike_through
from sayso.adapters.documents.package import Element, attribute, rewrite_text
from sayso.adapters.documents.symbols import in_unicode, is_symbolic

_SHIFTING_CLASS = re.compile(r"\.([\w-]+)\s*\{[^}]*vertical-align:\s*(super|sub)")
_LINE_THROUGH = re.compile(r"text-decoration(?:-line)?\s*:[^;]*line-through", re.IGNORECASE)
_FONT = re.compile(r"font-family\s*:([^;]*)", re.IGNORECASE)
_SIMPLE_SELECTOR = re.compile(r"([\w-]*)((?:[.#][\w-]+)*)")
_BLOCKS = [f"{{*}}{name}" for name in "p div li td th h1 h2 h3 h4 h5 h6".split()]


def apply(root: Element, styles: str) -> None:
    _convert_symbol_fonts(root)
    _mark_scripts(root, styles)
    _mark_struck_text(root, styles)


def _convert_symbol_fonts(root: Element) -> None:
    fonts = {}
    for element in root.xpath(".//*[@face or contains(@style, 'font-family')]"):
        named = _FONT.search(element.get("style", ""))
        fonts[element] = named[1] if named else element.get("face", "")
    for element in (element for element, font in fonts.items() if is_symbolic(font)):
        for inner in element.iter("*"):
            if next(e for e in (inner, *inner.iterancestors()) if e in fonts) is element:
                rewrite_text(inner, partial(in_unicode, font=fonts[element]))


def _mark_scripts(root: Element, styles: str) -> None:
    """Rewrite superscripts and subscripts, the innermost first."""
    classes = dict(_SHIFTING_CLASS.findall(styles))
    for reference in root.iter("{*}a"):
        if attribute(reference, "type") == "noteref" and (reference.text or "").isdigit():
            reference.text = format_script(reference.text, up=True)
    for element in reversed(list(root.iter("{*}sup", "{*}sub", "{*}span"))):
        position = element.tag.rpartition("}")[2]
        if position == "span":
            named = (classes.get(name, "") for name in element.get("class", "").split())
            inline = re.findall(r"vertical-align:\s*(super|sub)", element.get("style", ""))
            position = "".join([*inline, *named])
        if not position or (text := "".join(element.itertext()).strip()).startswith("["):
            continue  # A reference such as [1] is clear without a mark.
        shift = partial(format_script, up=position.startswith("sup"))
        if len(element) and (whole := shift(text)).endswith(")"):
            enclose(element, whole[:2], ")")
        elif shift(text) != text:
            for inner in element.iter("*"):
                rewrite_text(inner, shift)


def _mark_struck_text(root: Element, styles: str) -> None:
    found = {e for e in root.xpath(".//*[@style]") if _LINE_THROUGH.search(e.get("style"))}
    for path in _striking_paths(styles):
        found.update(root.xpath(path))
    for element in found:
        if any(outer in found for outer in element.iterancestors()):
            continue
        if len(element) and next(element.iterdescendants(*_BLOCKS), None) is None:
            enclose(element, "~~", "~~")
        else:
            for inner in element.iter("*"):
                rewrite_text(inner, strike_through)


def _striking_paths(styles: str) -> Iterator[str]:
    """Yield an XPath for each simple CSS selector whose rule strikes text through."""
    # Tailwind's and Bootstrap's classes.
    selectors = [".line-through", ".text-decoration-line-through"]
    for rule in re.sub(r"(?s)/\*.*?(?:\*/|$)", "", styles).split("}"):
        head, _, declarations = rule.rpartition("{")
        if _LINE_THROUGH.search(declarations):
            selectors += head.rpartition("{")[2].split(",")
    for selector in selectors:
        path, axis = ".", "/descendant-or-self::*"
        for step in selector.replace(">", " > ").split():
            if step == ">":
                axis = "/*"
                continue
            if not (simple := _SIMPLE_SELECTOR.fullmatch(step)):
                break
            path += axis + (f"[local-name()='{simple[1].lower()}']" if simple[1] else "")
            for sign, name in re.findall(r"([.#])([\w-]+)", simple[2]):
                key = "@class" if sign == "." else "@id"
                path += f"[{key}][contains(concat(' ', normalize-space({key}), ' '), ' {name} ')]"
            axis = "/descendant::*"
        else:
            if path != ".":
                yield path


def enclose(element: Element, before: str, after: str) -> None:
    element.text = before + (element.text or "")
    if len(element):
        element[-1].tail = (element[-1].tail or "") + after
    else:
        element.text += after
