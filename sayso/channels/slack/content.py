"""A part and its buttons, as the fields of a Slack message."""

import html
import unicodedata
from collections.abc import Sequence

from sayso.channels.markup import Part
from sayso.channels.markup.buttons import rows
from sayso.runtime.values import Button, Json

TEXT_BYTES = 4000  # Beyond this an edit is refused, and a post is cut in two.
EMOJI_BYTES = 60  # At most. Slack stores one by its name, and counts that.
SECTION_CHARACTERS = 3000
NOTIFICATION_CHARACTERS = 300
BUTTON_ROWS = 5


def escape(text: str) -> str:
    """This also disarms `<!channel>` and every other mention."""
    return html.escape(text, quote=False)


def content(part: Part, buttons: Sequence[Button]) -> Json:
    text = escape(part.plain)
    blocks: list[Json] = []  # Always named, since an edit would otherwise keep the old ones.
    if part.rich is not None:
        blocks += part.rich
    elif buttons or not _fits(text):
        blocks += _sections(part.plain)
    for row in rows(buttons, BUTTON_ROWS):
        blocks.append({"type": "actions", "elements": [_button(button) for button in row]})
    if blocks:
        text = escape(part.plain[:NOTIFICATION_CHARACTERS])
        if not _fits(text):
            text = escape(part.plain[: TEXT_BYTES // EMOJI_BYTES])
    return {"text": text, "blocks": blocks, "mrkdwn": False, "parse": "none"}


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
