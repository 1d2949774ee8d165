"""What a message refers to: what it shares or replies to, its thread, and overheard talk."""

import asyncio
import logging
from collections.abc import Sequence

from sayso.channels.files import second_hand
from sayso.channels.inbound.catchup import posted_in
from sayso.channels.port import Channel, ChannelError, Incoming, Quote
from sayso.channels.quotes import whole
from sayso.runtime import clock
from sayso.runtime.engine import Engine
from sayso.runtime.history.projection import clip
from sayso.runtime.history.retention import OVERHEARD_SECONDS
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.records import Overheard
from sayso.runtime.runs.accept import receipt_key
from sayso.runtime.values import DEFAULT_TENANT, Json, well_formed
from sayso.runtime.work import Work

log = logging.getLogger(__name__)

THREAD_MESSAGES, THREAD_SECONDS = 20, 2  # Slack wants its acknowledgement within three.
OVERHEARD_CHARACTERS = 500
# The messages that a turn is about share the first room, and the rest of its thread the second.
MEANT_CHARACTERS, CONTEXT_CHARACTERS = 60_000, 40_000
LEAST_CHARACTERS = 2000  # For each message, however many there are.


def is_new(tx: Tx, incoming: Incoming) -> bool:
    """Whether we have never had a turn where it was said."""
    return not tx.sessions.count(conversation=incoming.address.key)


class Quoting:
    def __init__(self, engine: Engine, channel: Channel, overhear: int) -> None:
        """`overhear` is how many messages that were not meant for us each chat or thread keeps."""
        self._overhear = overhear
        self._secrets, self._channel = engine.deps.secrets, channel

    def of(self, tx: Tx, incoming: Incoming, thread: list[Quote]) -> tuple[str, tuple[Json, ...]]:
        """The quotation that goes with a message, and the quoted files that it may be about."""
        quotes = [*thread] if thread and is_new(tx, incoming) else []
        meant = quotes[:1] + quotes[-1:]  # The root, and what was said just before.
        if reply := incoming.reply_to:
            meant.append(reply)
            if all(quote.id != reply.id for quote in quotes):
                quotes.append(reply)
        if self._overhear and not incoming.address.private:
            quoted = {quote.id for quote in quotes}
            heard = self._heard(incoming, tx)
            quotes = [quote for quote in heard if quote.id not in quoted] + quotes
        quotes += incoming.shared
        meant += incoming.shared
        said = []
        for quote in quotes:
            near = any(quote.id == one.id for one in meant)
            room = MEANT_CHARACTERS // len(meant) if near else CONTEXT_CHARACTERS // len(quotes)
            words = self._words(quote.text, quote.files, max(room, LEAST_CHARACTERS))
            said.append((quote.author, words))
        text = "\n".join(f"{author}: {words}" for author, words in said if words)
        quoted_files = (file for quote in meant for file in quote.files)
        files = {file["ref"]: second_hand(file) | {"quoted": True} for file in quoted_files}
        return well_formed(text), tuple(files.values())

    def keep(self, work: Work, incoming: Incoming) -> None:
        """Store a message that was not meant for us, in place of the oldest."""
        rows, key = work.tx.overheard, receipt_key(incoming.address, incoming.id)
        if not self._overhear:
            return
        said = whole(incoming.id, incoming.name, incoming.text, incoming.files, incoming.shared)
        text = self._words(said.text, said.files, OVERHEARD_CHARACTERS)
        if incoming.edited_at is not None and rows.update({"key": key}, text=text):
            return
        if rows.count(key=key) or work.tx.inbox.count(key=key):  # It was deleted, or handled.
            return
        place = posted_in(incoming).key
        for old in rows.find(place=place, order="-created_at")[self._overhear - 1 :]:
            rows.delete(key=old.key)
        heard = Overheard(
            key=key,
            tenant=DEFAULT_TENANT,
            place=place,
            person_id=f"{self._channel.name}:{incoming.user}",
            author=well_formed(incoming.name),
            text=text,
            created_at=work.now,
        )
        rows.add(heard)

    def _heard(self, incoming: Incoming, tx: Tx) -> list[Quote]:
        """What was said there since the conversation's last turn, which quoted the rest."""
        since = clock.now() - OVERHEARD_SECONDS
        talk = {"tenant": DEFAULT_TENANT, "conversation": incoming.address.key}
        for session in tx.sessions.find(order="-created_at", limit=1, **talk):
            for run in tx.runs.find(session_id=session.id, order="-created_at", limit=1):
                since = max(since, run.created_at)
        where = {"place": posted_in(incoming).key, "created_at": Above(since)}
        rows = tx.overheard.find(order="-created_at", limit=self._overhear, **where)
        return [Quote(row.key.rpartition("/")[2], row.author, row.text) for row in reversed(rows)]

    async def thread(self, incoming: Incoming) -> list[Quote]:
        try:
            async with asyncio.timeout(THREAD_SECONDS):
                return await self._channel.thread(incoming, THREAD_MESSAGES)
        except (ChannelError, TimeoutError) as error:
            log.warning("The thread %s could not be read: %r", incoming.address.key, error)
            return [Quote("", "Note", "The earlier messages here could not be read; say so.")]

    def _words(self, text: str, files: Sequence[Json], limit: int) -> str:
        names = "".join(f" [attached: {file['name']}]" for file in files)
        return clip(self._secrets.mask(f"{text}{names}".strip()), limit)
