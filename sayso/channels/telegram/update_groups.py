"""Albums, long texts and forwards arrive as several updates, and nothing marks the last.

Their pieces are left unacknowledged until no more come, so Telegram keeps them through a crash.
Meanwhile each poll repeats them, along with later updates that have been passed on already.
"""

import time
from dataclasses import dataclass

from sayso.channels.inbound.multipart import COMMENT_SECONDS
from sayso.runtime.core.values import Json

QUIET_SECONDS = 1.0
FORWARD_SECONDS = 0.5  # Shorter, since the run of its comment may have begun.
CUT_CHARACTERS = 4000  # An app cuts a text just short of 4096, and sends the rest at once.
CUT_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Gathered:
    ready: list[list[Json]]  # The updates to pass on. Each inner list was sent as one thing.
    offset: int | None  # Acknowledges all before the first that is held back.
    holding: bool


class Gatherer:
    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}
        self._passed: set[int] = set()

    def take(self, updates: list[Json]) -> Gathered:
        now, ids = time.monotonic(), [update["update_id"] for update in updates]
        self._seen_at = {number: self._seen_at.get(number, now) for number in ids}
        self._passed.intersection_update(ids)
        ready: list[list[Json]] = []
        held: dict[int, int] = {}  # By chat, so that nothing overtakes it there.
        for whole in _wholes([u for u in updates if u["update_id"] not in self._passed]):
            message = _message(whole[-1])
            chat = (message or _message(whole[-1], "edited_message")).get("chat", {}).get("id")
            if chat in held or now - self._seen_at[whole[-1]["update_id"]] < _patience(message):
                held.setdefault(chat, whole[0]["update_id"])
            else:
                ready.append(whole)
                self._passed.update(update["update_id"] for update in whole)
        # An offset is not kept past an empty poll: ids start again at random after a quiet week.
        offset = next(iter(held.values()), ids[-1] + 1 if ids else None)
        return Gathered(ready, offset, bool(held))


def _patience(message: Json) -> float:
    """How long to wait for a piece that may follow this one."""
    if "media_group_id" in message or _is_cut(message):
        return QUIET_SECONDS
    return FORWARD_SECONDS if _is_forward(message) else 0


def _wholes(updates: list[Json]) -> list[list[Json]]:
    wholes: list[list[Json]] = []
    latest: dict[tuple[object, ...], list[Json]] = {}
    for update in updates:
        if not (message := _message(update)):
            wholes.append([update])
            continue
        source = _source(message)
        if source in latest and _continues([u["message"] for u in latest[source]], message):
            latest[source].append(update)
        else:
            latest[source] = [update]
            wholes.append(latest[source])
    return wholes


def _message(update: Json, kind: str = "message") -> Json:
    """Empty if it has another shape than we expect. The update is then passed on by itself."""
    try:
        message: Json = update[kind]
        hash(_source(message))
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
    if _is_forward(earlier):  # Forwards have one comment, and a reply is about something else.
        is_comment = all(map(_is_forward, pieces)) and "reply_to_message" not in message
        return apart <= COMMENT_SECONDS and is_comment
    return _is_cut(earlier) and apart <= CUT_SECONDS


def _is_forward(message: Json) -> bool:
    return "forward_origin" in message


def _may_be_command(message: Json) -> bool:
    return not _is_forward(message) and message.get("text", "").startswith(("/", "!"))


def _is_cut(message: Json) -> bool:
    return len(message.get("text", "")) >= CUT_CHARACTERS
