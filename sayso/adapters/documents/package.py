"""An editable ZIP archive of XML parts, as Office, OpenDocument and EPUB files are."""

import io
import posixpath
import zipfile
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from lxml import etree

from sayso.adapters.child_process import Unreadable
from sayso.adapters.documents.notation import ENCRYPTED
from sayso.runtime.core.i18n import Text

MAX_UNPACKED_BYTES = 200 * 2**20
MAX_ELEMENTS = 600_000  # The limit for one body of text. More would exceed the memory limit.

Element = Any  # lxml has no type annotations.


class Package:
    def __init__(self, data: bytes) -> None:
        self.archive = zipfile.ZipFile(io.BytesIO(data))
        members = self.archive.infolist()
        # The declared sizes can be trusted, because `zipfile` reads no more than they say.
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            limit = MAX_UNPACKED_BYTES // 2**20
            raise Unreadable(Text("It is too large: it unpacks to over {limit} MB.", limit=limit))
        if any(member.flag_bits & 1 for member in members):
            raise Unreadable(ENCRYPTED)
        self.names = dict.fromkeys(self.archive.namelist())
        self._amended: dict[str, Element] = {}

    def read(self, name: str) -> Element:
        return parse_xml(self.archive.read(name))

    def amend(self, name: str) -> Element:
        """Return a part's XML for editing. `to_bytes` includes the changes."""
        if name not in self._amended:
            self._amended[name] = self.read(name)
        return self._amended[name]

    def relationships(self, name: str) -> dict[str, tuple[str, str]]:
        """An Office part's relationships by id: the type, and a part's name or an address."""
        folder, file = posixpath.split(name)
        if (listing := posixpath.join(folder, "_rels", f"{file}.rels")) not in self.names:
            return {}
        found = {}
        for entry in self.read(listing).iter("{*}Relationship"):
            target = entry.get("Target", "")
            if entry.get("TargetMode") != "External":
                target = posixpath.normpath(posixpath.join(folder, target)).lstrip("/")
                target = target if target in self.names else unquote(target)
            found[entry.get("Id")] = entry.get("Type", "").rpartition("/")[2], target
        return found

    def related(self, name: str, *kinds: str) -> list[str]:
        """The parts that the part `name` refers to. The name of the package itself is empty."""
        targets = self.relationships(name).values()
        return [target for kind, target in targets if kind in kinds and target in self.names]

    def to_bytes(self) -> bytes:
        """Return the edited package. Its XML trees are released, to leave the memory to anydoc."""
        parts = {name: etree.tostring(self._amended.pop(name)) for name in list(self._amended)}
        return zip_parts({name: parts.get(name) or self.archive.read(name) for name in self.names})


def parse_xml(xml: bytes) -> Element:
    parser = etree.XMLParser(resolve_entities=False, no_network=True, recover=True, huge_tree=True)
    return etree.fromstring(xml, parser)


def zip_parts(parts: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return out.getvalue()


def shorten(body: Element | None) -> bool:
    """Remove the elements beyond `MAX_ELEMENTS`, and return whether there were any."""
    if body is None or body.xpath("count(descendant::*)") <= MAX_ELEMENTS:
        return False
    last = body.xpath(f"descendant::*[{MAX_ELEMENTS}]")[0]
    for element in (last, *last.iterancestors()):
        while (following := element.getnext()) is not None:
            following.clear()
            element.getparent().remove(following)
    return True


def attribute(element: Element | None, name: str) -> str:
    """An attribute in any namespace, since Strict and Transitional OOXML use different ones."""
    pairs = () if element is None else element.items()
    return next((value for key, value in pairs if key.rpartition("}")[2] == name), "")


def relationship_id(element: Element) -> str:
    return next((value for key, value in element.items() if key.endswith("}id")), "")


def make_element(beside: Element, path: str, text: str | None = None) -> Element:
    """Create nested elements such as `p/r/t` in the namespace of `beside`, with text innermost."""
    namespace = etree.QName(beside).namespace
    first, *others = (etree.QName(namespace, name) for name in path.split("/"))
    outer = inner = beside.makeelement(first)
    for name in others:
        inner = etree.SubElement(inner, name)
    inner.text = text
    if text:
        inner.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    return outer


def rewrite_text(element: Element, rewrite: Callable[[str], str]) -> None:
    """Rewrite the text that is directly inside an element of mixed content."""
    element.text = element.text and rewrite(element.text)
    for child in element:
        child.tail = child.tail and rewrite(child.tail)


def replace_with_text(element: Element, text: str) -> None:
    """Replace an element of mixed content with text."""
    parent, before, text = element.getparent(), element.getprevious(), text + (element.tail or "")
    if before is None:
        parent.text = (parent.text or "") + text
    else:
        before.tail = (before.tail or "") + text
    parent.remove(element)
