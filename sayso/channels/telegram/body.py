"""Extract a Telegram message's text and files, keeping the sender's own apart from the rest."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from sayso.channels import quotes
from sayso.channels.files import attachment
from sayso.channels.markup.layout import utf16_head
from sayso.channels.port import Quote
from sayso.channels.quotes import describe_content, describe_link, lines
from sayso.runtime.core.values import Json

# Each kind of attachment, and its default file name. An animation may also come as a `document`.
ATTACHMENTS = {
    "document": "document",
    "photo": "photo.jpg",
    "animation": "animation.mp4",
    "audio": "audio.mp3",
    "video": "video.mp4",
    "voice": "voice.ogg",
    "voice_note": "voice.ogg",
    "video_note": "video.mp4",
    "sticker": "sticker.webp",
}
_TEXT_FIELDS = ("summary", "text", "expression", "alternative_text")
_QUOTES = ("blockquote", "expandable_blockquote", "pullquote")
_MARKS = {"strikethrough": "~~{}~~", "superscript": "^({})", "subscript": "_({})"}


def read(message: Json) -> tuple[str, tuple[Json, ...], tuple[Quote, ...]]:
    """Return the sender's own text, the sender's files, and quotes of whatever others wrote."""
    text, files, rest = _own_text(message), _files(message), lines(*_supplied_text(message))
    key = str(message.get("message_id", ""))
    if origin := message.get("forward_origin"):
        source = quotes.forwarded_from(author_of(origin))
    elif bot := message.get("via_bot"):
        source = f"Sent through the bot {full_name(bot)}"
    else:
        return text, files, (Quote(key, "Shown in the message", rest),) if rest else ()
    return "", (), (Quote(key, source, lines(text, rest), files),)


def full_name(user: Json) -> str:
    return f"{user.get('first_name', '')} {user.get('last_name', '')}".strip()


def author_of(origin: Json) -> str:
    chat = origin.get("chat") or origin.get("sender_chat") or {}
    name = origin.get("sender_user_name") or full_name(origin.get("sender_user", {}))
    return describe_link(chat.get("title") or name or "someone", origin.get("author_signature"))


def formatted_text(holder: Json, field: str = "text") -> str:
    """A text field with its links, quotes and strikethrough, which Telegram sends as entities."""
    text: str = holder.get(field) or ""
    entities = holder.get(f"{field}_entities") or (field == "text" and holder.get("entities"))
    inserts = []  # Each has a position, a rank among the inserts at that position, and a text.
    for entity in entities or ():
        if (kind := entity["type"]) not in ("text_link", "strikethrough", *_QUOTES):
            continue
        start = len(utf16_head(text, entity["offset"]))
        end = len(utf16_head(text, entity["offset"] + entity["length"]))
        if kind == "text_link":
            inserts.append((end, 1, f" ({entity['url']})"))
        elif kind == "strikethrough":
            inserts += [(start, 4, "~~"), (end, 0, "~~")]
        else:  # A quote is shown on lines of its own, wherever in a line it starts or ends.
            inserts.append((start, 3, "> " if text[start - 1 : start] in "\n" else "\n> "))
            inserts += [(n + 1, 3, "> ") for n in range(start, end - 1) if text[n] == "\n"]
            if end < len(text) and "\n" not in text[end - 1 : end + 1]:
                inserts.append((end, 2, "\n"))
    for position, _, insert in sorted(inserts, reverse=True):
        text = text[:position] + insert + text[position:]
    return text


def _own_text(message: Json) -> str:
    found = [
        formatted_text(message),
        formatted_text(message, "caption"),
        _flatten(message.get("rich_message")),
    ]
    found.append(message.get("sticker", {}).get("emoji"))
    if where := message.get("location") or message.get("venue", {}).get("location"):
        kind = "Live location" if where.get("live_period") else "Location"
        found.append(describe_content(kind, str(where["latitude"]), str(where["longitude"])))
    if contact := message.get("contact"):
        found.append(describe_content("Contact", f"{full_name(contact)} {contact['phone_number']}"))
    if dice := message.get("dice"):
        found.append(describe_content("Dice", dice["emoji"], str(dice["value"])))
    if poll := message.get("poll"):
        answers = (
            (formatted_text(option), option.get("voter_count")) for option in poll["options"]
        )
        found.append(quotes.poll(formatted_text(poll, "question"), answers))
        found += [formatted_text(poll, "description"), formatted_text(poll, "explanation")]
        right = poll.get("correct_option_ids") or [poll.get("correct_option_id")]
        found += [
            describe_content("Correct", poll["options"][n]["text"]) for n in right if n is not None
        ]
    if checklist := message.get("checklist"):
        found.append(describe_content("Checklist", formatted_text(checklist, "title")))
        for task in checklist["tasks"]:
            done = task.get("completion_date") or task.get("completed_by_user")
            found.append(_checkbox(done) + formatted_text(task))
    return lines(*found, *map(_own_text, _poll_media(message)))


def _supplied_text(message: Json) -> Iterator[str]:
    """Text that a directory, a bot or a file's creator supplied, even in a person's own message."""
    if venue := message.get("venue"):
        yield describe_content("Venue", venue["title"], venue["address"])
    if card := message.get("contact", {}).get("vcard"):
        yield card
    if (audio := message.get("audio", {})).keys() & {"performer", "title"}:
        yield describe_content("Audio", audio.get("performer"), audio.get("title"))
    if game := message.get("game"):
        yield lines(
            describe_content("Game", game["title"], game["description"]), formatted_text(game)
        )
    if bill := message.get("invoice"):
        price = f"{bill['total_amount']} in the smallest unit of {bill['currency']}"
        yield describe_content("Invoice", bill["title"], bill["description"], price)
    if story := message.get("story"):
        owner = story["chat"].get("title") or full_name(story["chat"])
        yield describe_content("Story, which bots cannot see", owner)
    if paid := message.get("paid_media"):
        yield describe_content("Paid media", f"{paid['star_count']} stars")
    if draw := message.get("giveaway") or message.get("giveaway_winners"):
        day = datetime.fromtimestamp(draw["winners_selection_date"], UTC).date()
        stars = draw.get("prize_star_count")
        months = draw.get("premium_subscription_month_count")
        prizes = [stars and f"{stars} stars", months and f"{months} months of Premium"]
        prizes += [draw.get("prize_description"), f"{draw['winner_count']} winners on {day}"]
        yield describe_content("Giveaway", *prizes, *map(full_name, draw.get("winners", ())))
    # A bot gets a link preview's URL but not its text. The message need not contain that URL.
    preview = message.get("link_preview_options") or message.get("link") or {}
    url = None if preview.get("is_disabled") else preview.get("url")
    if url and url not in _own_text(message):
        yield describe_content(quotes.PREVIEW, url)
    for row in message.get("reply_markup", {}).get("inline_keyboard", ()):
        yield " ".join(map(_button, row))
    for media in _poll_media(message):
        yield from _supplied_text(media)


def _poll_media(message: Json) -> list[Json]:
    poll = message.get("poll", {})
    return [holder["media"] for holder in (poll, *poll.get("options", ())) if "media" in holder]


def _button(button: Json) -> str:
    url = button.get("url") or (button.get("web_app") or button.get("login_url") or {}).get("url")
    copied = button.get("copy_text", {}).get("text")
    return describe_content("Button", describe_link(_flatten(button["text"]), url or copied))


def _checkbox(checked: object) -> str:
    return "[x] " if checked else "[ ] "


def _files(holder: Json) -> tuple[Json, ...]:
    kind = next((kind for kind in ATTACHMENTS if holder.get(kind)), None)
    if kind is None:
        inner = [holder[key] for key in ("rich_message", "live_photo", "game") if key in holder]
        inner += [*_children(holder), *_poll_media(holder)]
        inner += holder.get("paid_media", {}).get("paid_media", ())
        return tuple(file for child in inner for file in _files(child))
    file = holder[kind]
    if kind == "photo":  # It comes in several sizes.
        file = max(file, key=lambda size: size["width"]) | {"mime_type": "image/jpeg"}
    # Use the still image, which a model can see.
    elif file.get("is_animated") or file.get("is_video"):
        file = file.get("thumbnail", file)
    name, voice = file.get("file_name") or ATTACHMENTS[kind], kind in ("voice", "video_note")
    size, media_type = file.get("file_size"), file.get("mime_type")
    return (attachment(name, file["file_id"], size, media_type, voice=voice),)


def _children(node: Json) -> list[Json]:
    return node.get("blocks") or node.get("items") or []


def _flatten(node: Any) -> str:
    """Flatten a rich message's block or rich text (a string, a styled node or a list) to text."""
    if isinstance(node, list):
        return "".join(map(_flatten, node))
    if not isinstance(node, dict):
        return node or ""
    found = [_flatten(node.get(key)) for key in _TEXT_FIELDS]
    found += _rows(node.get("cells", []))
    found += map(_button, [node["button"]] if "button" in node else node.get("buttons", ()))
    found += [_own_text({"location": node.get("location")})]
    found += map(_flatten, [*_children(node), node.get("caption"), node.get("credit")])
    text = _MARKS.get(node.get("type", ""), "{}").format(lines(*found))
    text = describe_link(
        text, node.get("url") or node.get("email_address") or node.get("phone_number")
    )
    if node.get("type") in _QUOTES:
        text = quotes.block_quote(text)
    if node.get("has_checkbox"):
        text = _checkbox(node.get("is_checked")) + text
    return f"{node['label']} {text}" if "label" in node else text


def _rows(cells: list[list[Json]]) -> list[str]:
    """A table's rows as text. A merged cell is repeated, so that the columns stay aligned."""
    grid: list[dict[int, str]] = [{} for _ in cells]
    for number, row in enumerate(cells):
        column = 0
        for cell in row:
            while column in grid[number]:
                column += 1
            columns = range(column, column + min(cell.get("colspan", 1), 100))
            for covered in grid[number : number + cell.get("rowspan", 1)]:
                covered.update(dict.fromkeys(columns, _flatten(cell)))
    return [" | ".join(row[column] for column in sorted(row)) for row in grid]
