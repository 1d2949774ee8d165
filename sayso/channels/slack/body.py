"""Extract the text and files of a Slack message, keeping the sender's own apart from the rest.

The text is still in Slack's markup, with mentions as ids. `parser.py` makes it readable.
"""

import re
from datetime import UTC, datetime
from typing import Any

from sayso.channels import quotes
from sayso.channels.port import Quote
from sayso.channels.quotes import describe_content, describe_link, lines
from sayso.channels.slack.blocks import escape
from sayso.channels.slack.files import attachments
from sayso.runtime.core.values import Json

INLINE_CONTAINERS = ("rich_text_section", "rich_text_quote", "rich_text_preformatted")
# The fields that hold text, in display order. Slack often adds kinds of block, so every block is
# searched for these fields, and for nested blocks under any other name.
TEXT_FIELDS = (
    *("pretext", "service_name", "provider_name", "author_name", "title", "rich_text_title"),
    *("subtitle", "label", "name", "text", "description", "body", "fields", "details", "output"),
    *("status", "caption", "subtext", "footer"),
)
HIDDEN_FIELDS = (
    "confirm",
    "files",
    "style",
    "column_settings",
    "metadata",
    "icon",
    "slack_icon",
    "call",
)
FIELD = {"title", "value", "short"}  # The keys of an attachment's field.
CHOSEN = ("initial_", "selected_options")  # The prefixes of keys that hold a control's value.
PASTED = {"id", "fallback", "blocks", "color"}  # The keys of a pasted table's attachment.
MENTIONS = {
    "user": "<@{user_id}>",
    "channel": "<#{channel_id}>",
    "usergroup": "<!subteam^{usergroup_id}>",
    "broadcast": "<!{range}>",
    "emoji": ":{name}:",
}
PERMALINK = re.compile(r"<https?://[^/<>|]+/archives/\w+/p\d{16}")


def read(message: Json) -> tuple[str, tuple[Json, ...], tuple[Quote, ...]]:
    """Return the sender's own text, the sender's files, and quotes of whatever others wrote."""
    text, blocks = message.get("text") or "", message.get("blocks") or []
    shared = []
    if message.get("bot_id"):  # With blocks, its `text` is only the notification's summary.
        text = _visible_text(blocks) or text
    else:  # A person's text is in both `text` and `rich_text`, but `text` omits tables.
        text = text or _visible_text([block for block in blocks if block["type"] == "rich_text"])
        text = lines(text, _visible_text([block for block in blocks if block["type"] == "table"]))
        if rest := _visible_text(
            [block for block in blocks if block["type"] not in ("rich_text", "table")]
        ):
            shared.append(Quote(message["ts"], "Shown in the message", rest))
    for extra in message.get("attachments") or ():
        if _is_pasted_table(extra):
            text = lines(text, _visible_text(extra["blocks"]))
        elif (quote := _quote_attachment(message["ts"], extra)).text or quote.files:
            shared.append(quote)
    return text, attachments(message), tuple(shared)


def _is_pasted_table(attachment: Json) -> bool:
    if not attachment.keys() <= PASTED:
        return False
    return {block["type"] for block in attachment.get("blocks", ())} == {"table"}


def forwards(message: Json) -> bool:
    return any(extra.get("is_share") for extra in message.get("attachments") or ())


def awaits_preview(message: Json) -> bool:
    """Whether it links to another message, whose preview Slack has yet to add."""
    return not message.get("attachments") and bool(PERMALINK.search(message.get("text") or ""))


def _quote_attachment(ts: str, attachment: Json) -> Quote:
    """Quote an attachment: a shared or linked message, a link preview, or a bot's card."""
    author, fields = attachment.get("author_name"), dict(attachment)
    if attachment.get("is_share") or attachment.get("is_msg_unfurl"):
        linked_from = f"Linked message from {author or 'someone'}"
        source = quotes.forwarded_from(author) if attachment.get("is_share") else linked_from
        fields.pop("author_name", None)
    elif attachment.keys() & {"from_url", "original_url", "app_unfurl_url"}:
        source = quotes.PREVIEW
    else:
        source = "Attachment"
    inner = [
        _visible_text(entry.get("message")) for entry in fields.pop("message_blocks", None) or ()
    ]
    if inner_text := lines(*inner):  # `text` repeats a person's blocks, and sums up a bot's.
        summary = fields.get("text") or ""
        fields["text"] = inner_text if summary in inner_text else lines(summary, inner_text)
    text = _visible_text(fields) or attachment.get("fallback") or ""
    return Quote(ts, source, text, attachments(attachment))


def _visible_text(node: Any) -> str:
    if isinstance(node, list):
        return lines(*map(_visible_text, node))
    if not isinstance(node, dict):
        return ""
    match node.get("type"):
        case "plain_text" | "raw_text" | "raw_number" | "markdown":
            text = str(node.get("text", node.get("value", "")))
            return text.replace("<", "&lt;").replace(">", "&gt;")
        case kind if kind in INLINE_CONTAINERS:
            text = "".join(map(_inline_text, node["elements"]))
            return quotes.block_quote(text, "&gt; ") if kind == "rich_text_quote" else text
        case "rich_text_list":
            indent, ordered = "    " * node.get("indent", 0), node.get("style") == "ordered"
            items = enumerate(map(_visible_text, node["elements"]), node.get("offset", 0) + 1)
            return lines(*(f"{indent}{f'{n}.' if ordered else '•'} {text}" for n, text in items))
        case "table" | "data_table":
            rows = (
                " | ".join(" ".join(_visible_text(c).split("\n")) for c in r) for r in node["rows"]
            )
            return lines(_field(node, "caption"), *rows)
        case "button" | "workflow_button":
            return describe_content("Button", describe_link(_field(node, "text"), node.get("url")))
        case "image":
            label = _field(node, "title"), node.get("alt_text")
            return describe_content("Image", *label, node.get("image_url"))
    if node.get("value") is not None:  # An attachment's field, or a point of a chart.
        if name := _field(node, "title") or _field(node, "label"):
            return f"{name}: {node['value']}"
        if node.keys() <= FIELD:  # Elsewhere, a value without a name is an id that nobody sees.
            return str(node["value"])
    found = [_field(node, key) for key in TEXT_FIELDS]
    for key, value in node.items():
        if key.startswith(CHOSEN):
            chosen = _selected_value(key, value)
            found.append(chosen and describe_content("Selected", chosen))
        elif key not in TEXT_FIELDS + HIDDEN_FIELDS:
            found.append(_visible_text(value))
    if image := node.get("image_url"):
        found.append(describe_content("Image", image))
    return lines(*found, node.get("url") or node.get("video_url"))


def _selected_value(key: str, value: Any) -> str:
    """The current value of a checkbox, a menu, a picker or a text field."""
    if isinstance(value, list):
        return ", ".join(_selected_value(key, item) for item in value)
    if isinstance(value, dict):
        return _field(value, "text") or _visible_text(value)
    if not value:
        return ""
    if key == "initial_date_time":
        return f"{datetime.fromtimestamp(int(value), UTC):%Y-%m-%d %H:%M} UTC"
    if key.startswith(("initial_user", "initial_channel", "initial_conversation")):
        return f"<@{value}>" if value.startswith(("U", "W")) else f"<#{value}>"
    return escape(str(value))


def _field(node: Json, key: str) -> str:
    value = node.get(key)
    text = value if isinstance(value, str) else _visible_text(value)
    stem = key.removesuffix("_name")
    url = node.get(f"{stem}_link") or node.get(f"{stem}_url")
    return describe_link(text, url) if text else ""


def _inline_text(run: Json) -> str:
    """The text of one inline element of rich text."""
    if "elements" in run:
        return _visible_text(run)
    if form := MENTIONS.get(run.get("type", "")):
        return form.format_map(run)
    label = run.get("text") or run.get("fallback") or run.get("label") or run.get("value")
    text = escape(describe_link(label, run.get("url")))
    return f"~{text}~" if run.get("style", {}).get("strike") else text
