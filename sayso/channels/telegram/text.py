"""A message's words. A link's address stands apart from them, and a rich message has no `text`."""

from collections.abc import Iterator
from typing import Any

from sayso.channels.markup.measure import utf16_head
from sayso.runtime.values import Json

_WORDS = ("summary", "text", "expression", "alternative_text")


def text_of(message: Json) -> str:
    if "rich_message" in message:
        return _flat(message["rich_message"])
    emoji = message.get("sticker", {}).get("emoji")
    text: str = message.get("text") or message.get("caption") or emoji or _shared(message)
    entities = message.get("entities") or message.get("caption_entities") or ()
    links = [(e["offset"] + e["length"], e["url"]) for e in entities if e["type"] == "text_link"]
    for end, url in sorted(links, reverse=True):
        place = len(utf16_head(text, end))
        text = f"{text[:place]} ({url}){text[place:]}"
    return text


def _shared(message: Json) -> str:
    """A place, a contact or a poll, in words for the model."""
    if where := message.get("location"):  # A venue has one too.
        venue = message.get("venue", {})
        named = [venue[key] for key in ("title", "address") if key in venue]
        return f"[Location: {', '.join([*named, str(where['latitude']), str(where['longitude'])])}]"
    if contact := message.get("contact"):
        keys = ("first_name", "last_name", "phone_number")
        return f"[Contact: {' '.join(contact[key] for key in keys if key in contact)}]"
    if poll := message.get("poll"):
        return f"[Poll: {poll['question']} {' / '.join(one['text'] for one in poll['options'])}]"
    return ""


def blocks_of(node: Json) -> Iterator[Json]:
    """Those of a rich message, however deep."""
    for block in _children(node):
        yield block
        yield from blocks_of(block)


def _children(node: Json) -> list[Json]:
    return node.get("blocks") or node.get("items") or []


def _flat(node: Any) -> str:
    """A block, or rich text: a string, a styled piece, or a list of those."""
    if isinstance(node, list):
        return "".join(map(_flat, node))
    if not isinstance(node, dict):
        return node or ""
    lines = [_flat(node.get(key)) for key in _WORDS]
    lines += [" | ".join(map(_flat, row)) for row in node.get("cells", ())]
    lines += map(_flat, [*_children(node), node.get("caption"), node.get("credit")])
    text = "\n".join(filter(None, lines))
    if node.get("url", text) != text:
        return f"{text} ({node['url']})"
    return f"{node['label']} {text}" if "label" in node else text
