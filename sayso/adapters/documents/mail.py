"""E-mail, as EML and as Outlook's MSG, with the text of the attached files."""

import email
import email.policy
import re
from collections.abc import Callable, Iterable, Iterator
from email.message import MIMEPart
from typing import Any

from sayso.adapters.child_process import Unreadable
from sayso.adapters.documents import encoding_named

# Gives the text of an attached file from its bytes, name, media type and charset.
Read = Callable[[bytes, str, str, str | None], str]

_HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
_CHARSET_LABEL = re.compile(r"(?<==\?)[\w-]+(?=[?*])|(?<=\*=)[\w-]+(?=')")
_NOTE = re.compile(r"\[[^][]*\]")


class _Policy(email.policy.EmailPolicy):
    def header_fetch_parse(self, name: str, value: str) -> Any:
        """Interpret the charset labels in a header as browsers do, and as those of a body are."""
        return super().header_fetch_parse(
            name, _CHARSET_LABEL.sub(lambda m: encoding_named(m[0]), value)
        )


_POLICY: Any = _Policy()  # The stubs tie a policy to one class of message.


def eml(data: bytes, read: Read) -> Iterator[str]:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    return _message(email.message_from_bytes(data, policy=_POLICY), read)


def _message(message: MIMEPart, read: Read) -> Iterator[str]:
    yield from (f"{name}: {value}" for name in _HEADERS for value in message.get_all(name, ()))
    yield from _part(message, read)


def _part(part: MIMEPart, read: Read) -> Iterator[str]:
    kind, inner = part.get_content_type(), part.get_payload()
    if isinstance(inner, list):
        parts = [item for item in inner if isinstance(item, MIMEPart)]
        if kind == "multipart/alternative":
            # The plain version often lacks the tables and links, or only says to view the HTML.
            rich = [
                item
                for item in parts
                if item.is_multipart() or item.get_content_subtype() == "html"
            ]
            invitations = [item for item in parts if item.get_content_subtype() == "calendar"]
            plain = [item for item in parts if item not in rich + invitations]
            versions = (list(_part(item, read)) for item in [*reversed(rich), *plain])
            yield from _first_with_text(versions)
            parts = invitations
        for item in parts:
            if kind == "message/rfc822":
                yield "\n[Attached message]"
            yield from (_message if kind.startswith("message/") else _part)(item, read)
    elif isinstance(data := part.get_payload(decode=True), bytes):
        name = part.get_filename() or ("" if kind.startswith("text/") else kind)
        yield _content(read, data, name, kind, part.get_content_charset())


def _first_with_text(versions: Iterable[list[str]]) -> list[str]:
    """The first version of a body that has text, and the notes on what earlier ones left out."""
    notes: list[str] = []
    for version in versions:
        if _NOTE.sub("", "".join(version)).strip():
            return version + [note for note in notes if not note.startswith("\n[Body left out")]
        notes += version
    return notes


def msg(data: bytes, read: Read) -> Iterator[str]:
    from oxmsg.message import Message

    message = Message.load(data)
    recipients = (f"{item.name} <{item.email_address}>".strip() for item in message.recipients)
    values = (message.sender, ", ".join(recipients), message.sent_date, message.subject)
    for name, value in zip(("From", "Recipients", "Date", "Subject"), values, strict=True):
        if value:
            yield f"{name}: {_POLICY.header_fetch_parse('Subject', str(value))}"
    bodies = {"text/html": message.html_body, "text/plain": message.body}
    yield from _first_with_text(
        [_content(read, body.rstrip("\0").encode(), "", kind, "utf-8")]
        for kind, body in bodies.items()
        if body
    ) or ["\n[The body is left out: it is empty, or stored only in Outlook's compressed RTF.]"]
    for file in message.attachments:
        name = file.file_name or "an Outlook item"
        if file.attached_by_value and file.file_bytes:
            yield _content(read, file.file_bytes, name, "", None)
        else:
            yield f"\n[Attached file left out: {name}. Save it from Outlook to have it read.]"


def _content(read: Read, data: bytes, name: str, media_type: str, charset: str | None) -> str:
    try:
        text = read(data, name, media_type, charset).strip()
    except Unreadable as error:
        return f"\n[{f'Attached file left out: {name}' if name else 'Body left out'}. {error}]"
    return f"\n[Attached file: {name}]\n{text}" if name else f"\n{text}"
