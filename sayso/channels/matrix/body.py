"""Reads the content of a Matrix message: its text, its file, its relations and its mentions."""

import html
import re
from urllib.parse import unquote

from sayso.channels import files, quotes
from sayso.runtime.core.values import Json

MEDIA = ("m.file", "m.image", "m.audio", "m.video")
POLLS = ("m.poll.start", "org.matrix.msc3381.poll.start")
KINDS = ("m.room.message", "m.sticker", *POLLS)  # The types of event that people write.
_REPLY_FALLBACK = re.compile(r"\A> (?:\* )?<@[^\n]*\n(?:>[^\n]*\n)*\n")
_HTML_FALLBACK = re.compile(r"\A<mx-reply>.*</mx-reply>", re.DOTALL)
_PILL = re.compile(r"""<a href=["']https://matrix\.to/#/((?:@|%40)[^"'?<]+)[^<>]*>([^<]*)</a>""")


def relation(event: Json) -> Json:
    found = event.get("content", {}).get("m.relates_to")
    return found if isinstance(found, dict) else {}


def related(event: Json, kind: str) -> str | None:
    """Return the id of the event that this one edits, reacts to, or has as its thread's root."""
    found = relation(event)
    target = found.get("event_id")
    return target if found.get("rel_type") == kind and isinstance(target, str) else None


def replied_to(event: Json) -> str | None:
    found = relation(event)
    # In a thread, every message names the one before it, for clients that show no threads.
    if found.get("is_falling_back") or not isinstance(reply := found.get("m.in_reply_to"), dict):
        return None
    return str(reply["event_id"]) if reply.get("event_id") else None


def with_edit(event: Json, edit: Json | None) -> Json:
    """Return a message as an edit leaves it. Only its own sender's edit counts."""
    if not edit or edit["sender"] != event["sender"] or not event["content"]:
        return event
    # Clients show no edit of another edit, or of an event of another type.
    if related(event, "m.replace") or edit.get("type") != event.get("type"):
        return event
    new = edit["content"].get("m.new_content")
    if related(edit, "m.replace") != event["event_id"] or not isinstance(new, dict):
        return event
    return event | {"content": new | {"m.relates_to": relation(event)}}


def read(event: Json) -> tuple[str, tuple[Json, ...]]:
    """Return a message's text and its attachments."""
    content = event["content"]
    text, kind = str(content.get("body", "")), content.get("msgtype")
    if replied_to(event):  # Older clients begin a reply with a copy of what it answers.
        text = _REPLY_FALLBACK.sub("", text)
    if event["type"] in POLLS:
        fallback = content.get("org.matrix.msc1767.text") or text
        return quotes.describe_content("Poll", " / ".join(str(fallback).splitlines())), ()
    if event["type"] == "m.sticker":
        return quotes.describe_content("Sticker", text), ()
    if kind == "m.location":
        return quotes.describe_content("Location", text, content.get("geo_uri")), ()
    if kind not in MEDIA:
        return text, ()
    name, info = str(content.get("filename") or text or "file"), content.get("info") or {}
    encrypted, size = content.get("file"), info.get("size")
    file = files.attachment(
        name,
        str((encrypted or content)["url"]),
        size if isinstance(size, int) else None,
        str(info.get("mimetype") or ""),
        voice="org.matrix.msc3245.voice" in content,
    )
    if encrypted:
        file["cipher"] = [encrypted["key"]["k"], encrypted["hashes"]["sha256"], encrypted["iv"]]
    return "" if text == name else text, (file,)


def pills(content: Json) -> dict[str, str]:
    """Return the text that stands in the plain body for each user whom the message links to."""
    formatted = _HTML_FALLBACK.sub("", str(content.get("formatted_body", "")))
    return {unquote(user): html.unescape(label) for user, label in _PILL.findall(formatted)}


def mentioned(content: Json) -> list[str]:
    mentions = content.get("m.mentions")
    users = mentions.get("user_ids") if isinstance(mentions, dict) else None
    return [user for user in users if isinstance(user, str)] if isinstance(users, list) else []
