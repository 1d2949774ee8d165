"""Group Telegram's updates, and pass them to the receiver.

An album, a long text or a batch of forwards arrives as several updates, and nothing marks the last.
When polling, those updates stay unacknowledged until no more come, so that Telegram keeps them
through a crash. Meanwhile each poll repeats them, along with later updates that were already passed
on.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from sayso.channels.inbound import multipart
from sayso.channels.inbound.multipart import COMMENT_SECONDS
from sayso.channels.port import Click, Receiver
from sayso.channels.telegram.body import full_name
from sayso.channels.telegram.parser import MessageParser
from sayso.runtime.core.values import Json

KINDS = ["message", "edited_message", "callback_query"]  # Telegram does not tell bots of deletions.
ClickHandler = Callable[[str, Click], Awaitable[None]]  # Takes the callback query's id.
QUIET_SECONDS = 1.0
FORWARD_SECONDS = 0.5  # Shorter, because the run for the forward's comment may have begun.
SPLIT_CHARACTERS = 4000  # Telegram's apps split a text just short of 4096 characters.
SPLIT_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Grouped:
    ready: list[list[Json]]  # The groups to pass on. The sender meant each as one message.
    offset: int | None  # Acknowledges every update before the first that is held back.
    holding: bool  # Whether any update is held back.


class UpdateGrouper:
    """Groups the updates of successive polls, and holds back a group that may be incomplete."""

    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}
        self._passed: set[int] = set()

    def take(self, updates: list[Json]) -> Grouped:
        now, ids = time.monotonic(), [update["update_id"] for update in updates]
        self._seen_at = {number: self._seen_at.get(number, now) for number in ids}
        self._passed.intersection_update(ids)
        ready: list[list[Json]] = []
        # The first held update of each chat. Later ones must not overtake it.
        held: dict[int, int] = {}
        for group in _group([u for u in updates if u["update_id"] not in self._passed]):
            message = _message(group[-1])
            chat = (message or _message(group[-1], "edited_message")).get("chat", {}).get("id")
            if chat in held or now - self._seen_at[group[-1]["update_id"]] < _wait_seconds(message):
                held.setdefault(chat, group[0]["update_id"])
            else:
                ready.append(group)
                self._passed.update(update["update_id"] for update in group)
        # Do not keep an offset after an empty poll: ids restart at random after a quiet week.
        offset = next(iter(held.values()), ids[-1] + 1 if ids else None)
        return Grouped(ready, offset, bool(held))


def _wait_seconds(message: Json) -> float:
    """How long to wait for another update that may belong with this message."""
    if "media_group_id" in message or _is_split(message):
        return QUIET_SECONDS
    return FORWARD_SECONDS if _is_forward(message) else 0


def _group(updates: list[Json]) -> list[list[Json]]:
    groups: list[list[Json]] = []
    latest: dict[tuple[object, ...], list[Json]] = {}
    for update in updates:
        if not (message := _message(update)):
            groups.append([update])
            continue
        source = _source(message)
        if source in latest and _continues([u["message"] for u in latest[source]], message):
            latest[source].append(update)
        else:
            latest[source] = [update]
            groups.append(latest[source])
    return groups


def _message(update: Json, kind: str = "message") -> Json:
    """The update's message, or {} if it has an unexpected shape. It is then not grouped."""
    try:
        message: Json = update[kind]
        hash(_source(message))  # Raises if a field is missing, or cannot serve as a key.
        fits = isinstance(message["date"], int) and isinstance(message.get("text", ""), str)
    except (LookupError, TypeError, AttributeError):
        return {}
    return message if fits else {}


def _source(message: Json) -> tuple[object, ...]:
    topic = message.get("is_topic_message") and message["message_thread_id"]
    return message["chat"]["id"], topic, message["from"]["id"], _own_album(message)


def _own_album(message: Json) -> object:
    return None if _is_forward(message) else message.get("media_group_id")


def _continues(pieces: list[Json], message: Json) -> bool:
    earlier, album = pieces[-1], message.get("media_group_id")
    if album and album == earlier.get("media_group_id"):
        return True
    apart = message["date"] - earlier["date"]
    if _is_forward(message):
        return apart <= COMMENT_SECONDS and not _may_be_command(earlier)
    if "text" not in message or _may_be_command(message):
        return False
    if _is_forward(earlier):  # Forwards have at most one comment, and a reply is not a comment.
        is_comment = all(map(_is_forward, pieces)) and "reply_to_message" not in message
        return apart <= COMMENT_SECONDS and is_comment
    return _is_split(earlier) and apart <= SPLIT_SECONDS


def _is_forward(message: Json) -> bool:
    return "forward_origin" in message


def _may_be_command(message: Json) -> bool:
    return not _is_forward(message) and message.get("text", "").startswith(("/", "!"))


def _is_split(message: Json) -> bool:
    return len(message.get("text", "")) >= SPLIT_CHARACTERS


async def pass_on(
    group: list[Json],
    parser: MessageParser,
    receiver: Receiver,
    on_click: ClickHandler,
    *,
    before: float,
) -> None:
    """Pass one group of updates to the receiver. Messages sent `before` that time are backlog.

    Only the receiver's errors are raised. An update that cannot be parsed is dead-lettered, because
    Telegram would otherwise send it again for ever.
    """
    try:
        call = _translate(group, parser, receiver, on_click, before)
    except Exception as error:
        call = partial(receiver.unreadable, error)
    if call:
        await call()


def _translate(
    group: list[Json],
    parser: MessageParser,
    receiver: Receiver,
    on_click: ClickHandler,
    before: float,
) -> Callable[[], Awaitable[None]] | None:
    if query := group[0].get("callback_query"):
        user = query["from"]
        click = Click(str(user["id"]), full_name(user), str(query.get("data", "")))
        return partial(on_click, query["id"], click)
    if edited := group[0].get("edited_message"):
        if "location" in edited:  # A live location is edited every few seconds.
            return None
        edited = {"edit_date": edited["date"]} | edited
        incoming = parser.read(edited, backlog=False)
        return partial(receiver.message, incoming) if incoming else None
    messages = [update.get("message", {}) for update in group]
    # Telegram announces a migration in both chats, but we may receive only one of the notices.
    if new := messages[0].get("migrate_to_chat_id"):
        return partial(receiver.moved, str(messages[0]["chat"]["id"]), str(new))
    if old := messages[0].get("migrate_from_chat_id"):
        return partial(receiver.moved, str(old), str(messages[0]["chat"]["id"]))
    read = (parser.read(message, backlog=message.get("date", 0) < before) for message in messages)
    parsed = [incoming for incoming in read if incoming]
    return partial(receiver.message, multipart.join(parsed)) if parsed else None
