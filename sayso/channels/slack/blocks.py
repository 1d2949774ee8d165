"""A part and its buttons, as the fields of a Slack message."""

import html
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from sayso.channels.markup import Part
from sayso.channels.markup.buttons import rows
from sayso.runtime.core.values import Button, Json

TEXT_BYTES = 4000  # Beyond this an edit is refused, and a post is cut in two.
EMOJI_BYTES = 60  # At most. Slack stores one by its name, and counts that.
SECTION_CHARACTERS = 3000
NOTIFICATION_CHARACTERS = 300
BUTTON_ROWS = 5
# To preview a link, Slack fetches it, and a model may have put private text in its address.
NO_PREVIEWS = {"unfurl_links": False, "unfurl_media": False}
ADDRESS = re.compile(r"\w+://\S+")


def escape(text: str) -> str:
    """This also disarms `<!channel>` and every other mention."""
    return html.escape(text, quote=False)


def has_links(part: Part) -> bool:
    return bool(ADDRESS.search(part.plain)) or _unlinked(part.rich) != part.rich


def content(part: Part, buttons: Sequence[Button], *, links: bool = True) -> Json:
    """Without `links`, each address is plain text inside a block, where Slack does not link it."""
    text = escape(part.plain)
    summary = part.plain if links else ADDRESS.sub("…", part.plain)
    blocks: list[Json] = []  # Always named, since an edit would otherwise keep the old ones.
    if part.rich is not None:
        blocks += part.rich if links else _unlinked(part.rich)
    elif buttons or not _fits(text) or summary != part.plain:
        blocks += _sections(part.plain)
    for row in rows(buttons, BUTTON_ROWS):
        blocks.append({"type": "actions", "elements": [_button(button) for button in row]})
    if blocks:
        text = escape(summary[:NOTIFICATION_CHARACTERS])
        if not _fits(text):
            text = escape(summary[: TEXT_BYTES // EMOJI_BYTES])
    return {"text": text, "blocks": blocks, "mrkdwn": False, "parse": "none"}


def _unlinked(node: Any) -> Any:
    if isinstance(node, list):
        return [_unlinked(child) for child in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "link":
        label, url = node["text"], node["url"]
        style = {"style": node["style"]} if "style" in node else {}
        return {"type": "text", "text": url if label == url else f"{label} ({url})", **style}
    return node | {"elements": _unlinked(node["elements"])} if "elements" in node else node


def _fits(text: str) -> bool:
    emoji = sum(unicodedata.category(character) in ("So", "Cn") for character in text)
    return len(text.encode()) + emoji * EMOJI_BYTES <= TEXT_BYTES


def _sections(text: str) -> list[Json]:
    pieces = [""]
    for character in map(escape, text):  # One by one, so that no cut falls inside an escape.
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
