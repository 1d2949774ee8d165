"""What a message refers to: what it shares or replies to, its thread, and overheard talk."""

import asyncio
import logging
from collections.abc import Sequence

from sayso.channels import commands
from sayso.channels.files import second_hand
from sayso.channels.inbound.catchup import posted_in
from sayso.channels.port import Channel, ChannelError, Incoming, Quote
from sayso.channels.quotes import whole
from sayso.runtime.admin.retention import OVERHEARD_SECONDS
from sayso.runtime.core import clock
from sayso.runtime.core.records import Overheard, Run
from sayso.runtime.core.values import DEFAULT_TENANT, Json, well_formed
from sayso.runtime.engine import Engine
from sayso.runtime.models.projection import clip
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.runs import retry
from sayso.runtime.runs.submissions import receipt_key
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

THREAD_MESSAGES, THREAD_SECONDS = 20, 2  # Slack wants its acknowledgement within three.
OVERHEARD_CHARACTERS = 500
# The messages that a turn is about share the first room, and the rest of its thread the second.
MEANT_CHARACTERS, CONTEXT_CHARACTERS = 60_000, 40_000
LEAST_CHARACTERS = 2000  # For each message, however many there are.
RECENT_SESSIONS, RECENT_RUNS = 5, 20  # How far back to look for a conversation's last turn.
UNREAD = Quote("", "Note", "The earlier messages here could not be read; say so.")


def is_new(tx: Tx, incoming: Incoming) -> bool:
    """Whether we have never had a turn where it was said."""
    return not tx.sessions.count(conversation=incoming.address.key)


def _news(tx: Tx, incoming: Incoming, thread: list[Quote]) -> list[Quote]:
    """The messages of a thread that its conversation has had neither as a turn nor as a quote."""
    if thread == [UNREAD]:
        return [UNREAD]
    last, ids = _last_turn(tx, incoming), [quote.id for quote in thread]
    if last and last.client_message_id in ids:
        later = thread[ids.index(last.client_message_id) + 1 :]
    else:  # That message was deleted, or is too far back.
        later = [quote for quote in thread if quote.sent_at > (_said_at(last) if last else 0)]

    def is_turn(quote: Quote) -> bool:
        key = receipt_key(incoming.address, quote.id)
        stored = any(receipt.run_id for receipt in tx.inbox.find(key=(key, f"{key}/piece")))
        return stored or any(piece.id == quote.id for piece in incoming.pieces)

    return [quote for quote in later if not (quote.ours or is_turn(quote))]


def _last_turn(tx: Tx, incoming: Incoming) -> Run | None:
    """The conversation's latest run that gave the model the thread up to its own message."""
    talk = {"tenant": DEFAULT_TENANT, "conversation": incoming.address.key}
    sessions = tx.sessions.find(order="-created_at", limit=RECENT_SESSIONS, **talk)
    ids = tuple(session.id for session in sessions)
    runs = tx.runs.find(session_id=ids, order="-created_at", limit=RECENT_RUNS)
    if incoming.backlog:  # It runs ahead of any live messages that were stored before it.
        runs = [run for run in runs if _said_at(run) <= incoming.sent_at]
    return max(filter(_had_thread, runs), key=_said_at, default=None)


def _had_thread(run: Run) -> bool:
    quotes_nothing = run.schedule_id or run.replaces or run.graph == "compact"
    dropped = run.refused or retry.TAKEN_BACK in run.notices
    return not (quotes_nothing or dropped or UNREAD.text in run.model_content)


def _said_at(run: Run) -> float:
    """A run's position is the time of its message, until a resumed run is queued again."""
    return min(run.position, run.created_at)


class Quoting:
    def __init__(self, engine: Engine, channel: Channel, overhear: int) -> None:
        """`overhear` is how many messages that were not meant for us each chat or thread keeps."""
        self._overhear = overhear
        self._secrets, self._channel = engine.config.secrets, channel

    def may_have_missed(self, tx: Tx, incoming: Incoming) -> bool:
        """Whether a new message calls us back into a thread in which we answer only mentions."""
        address, reply = incoming.address, incoming.reply_to
        called = incoming.addressed or commands.named(incoming)
        under_our_post = reply and reply.ours and reply.id == address.thread
        if not (called and self._channel.abilities.catches_up) or address.private or under_our_post:
            return False
        place = tx.places.get(key=address.key)
        return not ((place and place.own) or tx.inbox.count(key=receipt_key(address, incoming.id)))

    def of(self, tx: Tx, incoming: Incoming, thread: list[Quote]) -> tuple[str, tuple[Json, ...]]:
        """The quotation that goes with a message, and the quoted files that it may be about."""
        quotes = _news(tx, incoming, thread) if thread and not is_new(tx, incoming) else [*thread]
        # The root, unless an earlier turn had it, and what was said just before.
        meant = [quote for quote in thread[:1] if quote in quotes] + quotes[-1:]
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

    def keep(self, work: UnitOfWork, incoming: Incoming) -> None:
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
            return [UNREAD]

    def _words(self, text: str, files: Sequence[Json], limit: int) -> str:
        names = "".join(f" [attached: {file['name']}]" for file in files)
        return clip(self._secrets.mask(f"{text}{names}".strip()), limit)
