"""All that a Slack message shows: its sender's words and files, and what others wrote.

The words are in Slack's own markup, with mentions as ids. The reader then makes them readable.
"""

import re
from datetime import UTC, datetime
from typing import Any

from sayso.channels import quotes
from sayso.channels.port import Quote
from sayso.channels.quotes import lines, linked, tagged
from sayso.channels.slack.blocks import escape
from sayso.channels.slack.files import attachments
from sayso.runtime.core.values import Json

RUNNING_TEXT = ("rich_text_section", "rich_text_quote", "rich_text_preformatted")
# The fields that hold words, in the order in which they are shown. Slack adds kinds of block
# often, so any block is searched for these, and for further blocks under any other name.
WORDS = (
    *("pretext", "service_name", "provider_name", "author_name", "title", "rich_text_title"),
    *("subtitle", "label", "name", "text", "description", "body", "fields", "details", "output"),
    *("status", "caption", "subtext", "footer"),
)
UNSEEN = ("confirm", "files", "style", "column_settings", "metadata", "icon", "slack_icon", "call")
FIELD = {"title", "value", "short"}  # All that an attachment's field has.
CHOSEN = ("initial_", "selected_options")  # How the names of a control's current values begin.
PASTED = {"id", "fallback", "blocks", "color"}  # All that the attachment of a pasted table has.
MENTIONS = {
    "user": "<@{user_id}>",
    "channel": "<#{channel_id}>",
    "usergroup": "<!subteam^{usergroup_id}>",
    "broadcast": "<!{range}>",
    "emoji": ":{name}:",
}
PERMALINK = re.compile(r"<https?://[^/<>|]+/archives/\w+/p\d{16}")


def read(message: Json) -> tuple[str, tuple[Json, ...], tuple[Quote, ...]]:
    """The sender's own words and files, and everything else that the message shows."""
    text, blocks = message.get("text") or "", message.get("blocks") or []
    shared = []
    if message.get("bot_id"):  # With blocks, its `text` is only the notification's summary.
        text = _shown(blocks) or text
    else:  # What a person types is `text`, and `rich_text` again. Tables are left out of `text`.
        text = text or _shown([one for one in blocks if one["type"] == "rich_text"])
        text = lines(text, _shown([one for one in blocks if one["type"] == "table"]))
        if rest := _shown([one for one in blocks if one["type"] not in ("rich_text", "table")]):
            shared.append(Quote(message["ts"], "Shown in the message", rest))
    for one in message.get("attachments") or ():
        if one.keys() <= PASTED and {block["type"] for block in one.get("blocks", ())} == {"table"}:
            text = lines(text, _shown(one["blocks"]))
        elif (quote := _attached(message["ts"], one)).text or quote.files:
            shared.append(quote)
    return text, attachments(message), tuple(shared)


def forwards(message: Json) -> bool:
    return any(one.get("is_share") for one in message.get("attachments") or ())


def awaits_preview(message: Json) -> bool:
    """Whether it links to another message, whose preview Slack has yet to add."""
    return not message.get("attachments") and bool(PERMALINK.search(message.get("text") or ""))


def _attached(ts: str, attachment: Json) -> Quote:
    """A shared or linked message, a page's preview, or a bot's card."""
    author, fields = attachment.get("author_name"), dict(attachment)
    if attachment.get("is_share") or attachment.get("is_msg_unfurl"):
        linked_from = f"Linked message from {author or 'someone'}"
        source = quotes.forwarded_from(author) if attachment.get("is_share") else linked_from
        fields.pop("author_name", None)
    elif attachment.keys() & {"from_url", "original_url", "app_unfurl_url"}:
        source = quotes.PREVIEW
    else:
        source = "Attachment"
    inner = [_shown(one.get("message")) for one in fields.pop("message_blocks", None) or ()]
    if said := lines(*inner):  # `text` repeats a person's blocks, and sums up a bot's.
        summary = fields.get("text") or ""
        fields["text"] = said if summary in said else lines(summary, said)
    text = _shown(fields) or attachment.get("fallback") or ""
    return Quote(ts, source, text, attachments(attachment))


def _shown(node: Any) -> str:
    if isinstance(node, list):
        return lines(*map(_shown, node))
    if not isinstance(node, dict):
        return ""
    match node.get("type"):
        case "plain_text" | "raw_text" | "raw_number" | "markdown":
            text = str(node.get("text", node.get("value", "")))
            return text.replace("<", "&lt;").replace(">", "&gt;")
        case kind if kind in RUNNING_TEXT:
            text = "".join(map(_run, node["elements"]))
            return quotes.block_quote(text, "&gt; ") if kind == "rich_text_quote" else text
        case "rich_text_list":
            indent, ordered = "    " * node.get("indent", 0), node.get("style") == "ordered"
            items = enumerate(map(_shown, node["elements"]), node.get("offset", 0) + 1)
            return lines(*(f"{indent}{f'{n}.' if ordered else '•'} {text}" for n, text in items))
        case "table" | "data_table":
            rows = (" | ".join(" ".join(_shown(c).split("\n")) for c in r) for r in node["rows"])
            return lines(_field(node, "caption"), *rows)
        case "button" | "workflow_button":
            return tagged("Button", linked(_field(node, "text"), node.get("url")))
        case "image":
            label = _field(node, "title"), node.get("alt_text")
            return tagged("Image", *label, node.get("image_url"))
    if node.get("value") is not None:  # An attachment's field, or a point of a chart.
        if name := _field(node, "title") or _field(node, "label"):
            return f"{name}: {node['value']}"
        if node.keys() <= FIELD:  # Elsewhere, a value without a name is an id that nobody sees.
            return str(node["value"])
    found = [_field(node, key) for key in WORDS]
    for key, value in node.items():
        if key.startswith(CHOSEN):
            chosen = _chosen(key, value)
            found.append(chosen and tagged("Selected", chosen))
        elif key not in WORDS + UNSEEN:
            found.append(_shown(value))
    if image := node.get("image_url"):
        found.append(tagged("Image", image))
    return lines(*found, node.get("url") or node.get("video_url"))


def _chosen(key: str, value: Any) -> str:
    """What a checkbox, a menu, a picker or a text field is set to."""
    if isinstance(value, list):
        return ", ".join(_chosen(key, one) for one in value)
    if isinstance(value, dict):
        return _field(value, "text") or _shown(value)
    if not value:
        return ""
    if key == "initial_date_time":
        return f"{datetime.fromtimestamp(int(value), UTC):%Y-%m-%d %H:%M} UTC"
    if key.startswith(("initial_user", "initial_channel", "initial_conversation")):
        return f"<@{value}>" if value.startswith(("U", "W")) else f"<#{value}>"
    return escape(str(value))


def _field(node: Json, key: str) -> str:
    value = node.get(key)
    text = value if isinstance(value, str) else _shown(value)
    stem = key.removesuffix("_name")
    url = node.get(f"{stem}_link") or node.get(f"{stem}_url")
    return linked(text, url) if text else ""


def _run(run: Json) -> str:
    """One piece of a line of rich text."""
    if "elements" in run:
        return _shown(run)
    if form := MENTIONS.get(run.get("type", "")):
        return form.format_map(run)
    label = run.get("text") or run.get("fallback") or run.get("label") or run.get("value")
    text = escape(linked(label, run.get("url")))
    return f"~{text}~" if run.get("style", {}).get("strike") else text
