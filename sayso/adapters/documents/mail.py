"""E-mail, as EML and as Outlook's MSG, with the text of the attached files."""

import email
import email.policy
from collections.abc import Callable, Iterator
from email.message import MIMEPart

from sayso.adapters.child import Unreadable
from sayso.adapters.documents import plain_text

# Gives the text of an attached file from its bytes, name, media type and charset.
Read = Callable[[bytes, str, str, str | None], str]

_HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")


def eml(data: bytes, read: Read) -> Iterator[str]:
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    return _message(email.message_from_bytes(data, policy=email.policy.default), read)


def _message(message: MIMEPart, read: Read) -> Iterator[str]:
    yield from (f"{name}: {value}" for name in _HEADERS for value in message.get_all(name, ()))
    yield from _part(message, read)


def _part(part: MIMEPart, read: Read) -> Iterator[str]:
    kind, inner = part.get_content_type(), part.get_payload()
    if isinstance(inner, list):
        parts = [one for one in inner if isinstance(one, MIMEPart)]
        if kind == "multipart/alternative":
            # The plain version often lacks the tables and links, or only says to view the other.
            rich = [
                one for one in parts if one.is_multipart() or one.get_content_subtype() == "html"
            ]
            invitations = [one for one in parts if one.get_content_subtype() == "calendar"]
            parts = (rich[-1:] or parts[:1]) + invitations
        for one in parts:
            if kind == "message/rfc822":
                yield "\n[Attached message]"
            yield from (_message if kind.startswith("message/") else _part)(one, read)
    elif isinstance(data := part.get_payload(decode=True), bytes):
        name = part.get_filename() or ("" if kind.startswith("text/") else kind)
        yield _content(read, data, name, kind, part.get_content_charset())


def msg(data: bytes, read: Read) -> Iterator[str]:
    from oxmsg.message import Message

    message = Message.load(data)
    recipients = (f"{one.name} <{one.email_address}>".strip() for one in message.recipients)
    values = (message.sender, ", ".join(recipients), message.sent_date, message.subject)
    for name, value in zip(("From", "Recipients", "Date", "Subject"), values, strict=True):
        if value:
            yield f"{name}: {email.policy.default.header_fetch_parse('Subject', str(value))}"
    if page := message.html_body:
        yield _content(read, page.encode(), "", "text/html", "utf-8")
    elif message.body is None:
        yield "\n[The body is left out: it is empty, or stored only in Outlook's compressed RTF.]"
    else:
        yield "\n" + plain_text(message.body.rstrip("\0").encode(), "utf-8")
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
