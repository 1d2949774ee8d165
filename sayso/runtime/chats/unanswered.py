"""The latest chat messages that the bot did not answer, and why. Admins read this list.

Each channel has a fixed number of rows, which are overwritten in turn. Ordinary talk in groups has
rows of its own, so that a busy chat does not push out the rarer reasons.
"""

from collections.abc import Iterable

from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Silence, Unanswered
from sayso.runtime.core.values import DEFAULT_TENANT, Address, Person
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork

ROWS = 500  # For each channel's ordinary talk, and as many for its other reasons together.


def explain(reason: Silence) -> Text:
    return {
        "not_addressed": Text("It did not mention the bot, and was not in the bot's own thread."),
        "mentions_only": Text("The chat is set to mentions only, and it did not mention the bot."),
        "for_others": Text("It was addressed to someone else."),
        "thanks": Text("It only said thanks."),
        "no_access": Text("Its sender has no access."),
    }[reason]


class Log:
    """Writes one channel's rows. Only the node that holds the channel does so."""

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._last = {"talk": -1, "other": -1}  # The number of the latest row of each kind.

    def load(self, tx: Tx) -> list[Unanswered]:
        """Continue after the latest stored rows, and return all of the channel's rows."""
        rows = tx.unanswered.find(channel=self._channel, order="created_at")
        for row in rows:
            _, kind, number = row.key.split("/")
            self._last[kind] = int(number)
        return rows

    def add(
        self,
        work: UnitOfWork,
        place: Address,
        message_id: str,
        *,
        user: str,
        sent_at: float,
        reason: Silence,
    ) -> None:
        kind = "talk" if reason == "not_addressed" else "other"
        number = self._last[kind] = (self._last[kind] + 1) % ROWS
        row = Unanswered(
            key=f"{self._channel}/{kind}/{number}",
            tenant=DEFAULT_TENANT,
            channel=self._channel,
            chat=place.chat,
            thread=place.thread,
            message_id=message_id,
            person_id=f"{self._channel}:{user}",
            reason=reason,
            sent_at=sent_at,
            created_at=work.now,
        )
        work.tx.unanswered.put(row)


def latest(
    tx: Tx, by: Person, limit: int, chat: str | None = None, person: str | None = None
) -> list[Unanswered]:
    """List the messages, newest first. `chat` is `CHANNEL:CHAT_ID`, or a channel's name alone."""
    if by.role != "admin":
        raise Forbidden("Only an admin can see why a message was not answered.")
    channel, _, chat_id = (chat or "").partition(":")
    where = {"channel": channel, "chat": chat_id, "person_id": person}
    given = {field: value for field, value in where.items() if value}
    rows = tx.unanswered.find(tenant=by.tenant, order="-sent_at", limit=None, **given)
    return _without_redeliveries(rows)[:limit]


def _without_redeliveries(rows: Iterable[Unanswered]) -> list[Unanswered]:
    return list({(row.channel, row.chat, row.message_id): row for row in rows}.values())
