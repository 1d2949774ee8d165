"""Build the fields of a Slack message from a rendered part and its buttons."""

import html
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from sayso.channels.markup import Part
from sayso.channels.markup.layout import button_rows
from sayso.runtime.core.values import Button, Json

TEXT_BYTES = 4000  # Slack refuses a longer edit, and splits a longer post.
EMOJI_BYTES = 60  # An upper bound. Slack stores an emoji by its name, and counts the name.
SECTION_CHARACTERS = 3000
NOTIFICATION_CHARACTERS = 300
BUTTON_ROWS = 5
# To preview a link, Slack fetches it, and a model may have put private text in its address.
NO_PREVIEWS = {"unfurl_links": False, "unfurl_media": False}
ADDRESS = re.compile(r"\w+://\S+")


def escape(text: str) -> str:
    """Escape text for Slack. This also disables `<!channel>` and every other mention."""
    return html.escape(text, quote=False)


def has_links(part: Part) -> bool:
    return bool(ADDRESS.search(part.plain)) or _strip_links(part.rich) != part.rich


def content(part: Part, buttons: Sequence[Button], *, links: bool = True) -> Json:
    """The message's fields. Without `links`, URLs become plain text that Slack does not link."""
    text = escape(part.plain)
    summary = part.plain if links else ADDRESS.sub("…", part.plain)
    blocks: list[Json] = []  # Always sent, because an edit would otherwise keep the old blocks.
    if part.rich is not None:
        blocks += part.rich if links else _strip_links(part.rich)
    elif buttons or not _fits(text) or summary != part.plain:
        blocks += _sections(part.plain)
    for row in button_rows(buttons, BUTTON_ROWS):
        blocks.append({"type": "actions", "elements": [_button(button) for button in row]})
    if blocks:
        text = escape(summary[:NOTIFICATION_CHARACTERS])
        if not _fits(text):
            text = escape(summary[: TEXT_BYTES // EMOJI_BYTES])
    return {"text": text, "blocks": blocks, "mrkdwn": False, "parse": "none"}


def _strip_links(node: Any) -> Any:
    if isinstance(node, list):
        return [_strip_links(child) for child in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "link":
        label, url = node["text"], node["url"]
        style = {"style": node["style"]} if "style" in node else {}
        return {"type": "text", "text": url if label == url else f"{label} ({url})", **style}
    return node | {"elements": _strip_links(node["elements"])} if "elements" in node else node


def _fits(text: str) -> bool:
    emoji = sum(unicodedata.category(character) in ("So", "Cn") for character in text)
    return len(text.encode()) + emoji * EMOJI_BYTES <= TEXT_BYTES


def _sections(text: str) -> list[Json]:
    pieces = [""]
    # Escape each separately, so that no split falls inside an escape.
    for character in map(escape, text):
        if len(pieces[-1]) + len(character) > SECTION_CHARACTERS:
            pieces.append("")
        pieces[-1] += character
    return [{"type": "section", "text": _plain(piece)} for piece in pieces]


def _plain(text: str) -> Json:
    return {"type": "plain_text", "text": text, "emoji": False}


def _button(button: Button) -> Json:
    style = {} if button.style == "plain" else {"style": button.style}
    return {
        "type": "button",
        "text": _plain(button.label),
        "action_id": button.data,
        "value": button.data,
        **style,
    }
