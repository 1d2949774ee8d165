"""Finds the context of a message: the question that it answers, and the messages to quote with it.

The agent is given a quotation of the messages that the sender shared or replied to, of the
thread, and of the talk that the bot overheard in the group.
"""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sayso.channels import commands
from sayso.channels.files import as_recording
from sayso.channels.inbound.catchup import posted_in
from sayso.channels.port import Channel, ChannelError, Incoming, Quote
from sayso.channels.quotes import as_quote
from sayso.runtime.admin.retention import OVERHEARD_SECONDS
from sayso.runtime.chats import conversations, cursors, inbox
from sayso.runtime.core import clock
from sayso.runtime.core.processes import WAKE_UP
from sayso.runtime.core.records import Run
from sayso.runtime.core.safe_text import is_private
from sayso.runtime.core.values import Json, fix_surrogates
from sayso.runtime.engine import Engine
from sayso.runtime.models.projection import clip
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import retry
from sayso.runtime.runs.submissions import CLOCK_SLACK
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

ANSWER_SECONDS = 600  # For this long after a question, its answer in a group needs no mention.
THREAD_MESSAGES = 20
THREAD_SECONDS = 2  # The timeout for fetching a thread. Slack wants its acknowledgement in three.
OVERHEARD_CHARACTERS = 500
SUBJECT_CHARACTERS = 60_000  # Shared by the quoted messages that a turn is probably about.
BACKGROUND_CHARACTERS = 40_000  # Shared by the other quoted messages.
MIN_CHARACTERS = 2000  # Each quoted message gets this many, however many messages there are.
RECENT_RUNS = 20  # How far back to look for the last run that quoted a thread.
WITHHELD = "[A private message, which you may not see.]"
UNREAD = Quote("", "Note", "The earlier messages here could not be read; say so.")


def route_answer(tx: Tx, incoming: Incoming) -> Incoming:
    """If the message answers an open `ask_user` question, address it to that question's chat.

    An ordinary message would not always reach the question: a reply to the card may start a thread
    of its own, and an answer in a group has no mention.
    """
    address, reply = incoming.address, incoming.reply_to
    if incoming.files or incoming.forwards or (incoming.addressed and not reply):
        return incoming
    # A bare name may be the answer, but a question that is put to a colleague is not.
    asks_colleague = incoming.for_others and incoming.text.endswith(("?", "？"))
    if asks_colleague and (incoming.unmentioned or not incoming.addressed):
        return incoming
    for question in conversations.open_questions(tx, address.channel, incoming.user):
        answer = replace(incoming, addressed=True, unmentioned=False)
        copies = conversations.cards_of(tx, question)
        for card in copies:
            if reply and conversations.is_shown_as(card, address.chat, reply.id):
                return replace(answer, address=card.address, opens_thread=False)
        # A card without buttons leaves the outbox once it has been sent.
        is_shown = all(card.shown for card in copies if card.address == address)
        in_time = -CLOCK_SLACK < incoming.sent_at - question.created_at < ANSWER_SECONDS
        # Such a card cannot be told from the bot's other messages, so a reply to any may answer it.
        follows = reply is None or (reply.ours and (reply.id == address.thread or not copies))
        if follows and address in question.cards and is_shown and in_time:
            return answer
    return incoming


@dataclass(frozen=True, slots=True)
class Quotation:
    """The messages that are quoted with a turn, and the quoted files that it may be about."""

    text: str = ""
    files: tuple[Json, ...] = ()


class ContextBuilder:
    def __init__(self, engine: Engine, channel: Channel, overhear: int) -> None:
        """Each chat or thread keeps its last `overhear` messages that were not for the bot."""
        self._overhear = overhear
        self._secrets, self._channel = engine.config.secrets, channel

    def may_have_missed(self, tx: Tx, incoming: Incoming) -> bool:
        """Return whether the message's thread may hold messages that the agent has not seen.

        That is so in a thread that is new to the bot, and when a new message calls the bot back
        into a thread in which it answers only mentions.
        """
        address, reply = incoming.address, incoming.reply_to
        if not conversations.has_session(tx, address):
            return True
        calls_us = incoming.addressed or commands.command_name(incoming)
        under_our_post = reply and reply.ours and reply.id == address.thread
        if not (calls_us and self._channel.abilities.has_threads):
            return False
        if address.private or under_our_post:
            return False
        return not (cursors.is_own_thread(tx, address) or inbox.has_seen(tx, address, incoming.id))

    async def fetch_thread(self, incoming: Incoming) -> list[Quote]:
        try:
            async with asyncio.timeout(THREAD_SECONDS):
                return await self._channel.thread(incoming, THREAD_MESSAGES)
        except (ChannelError, TimeoutError) as error:
            log.warning("The thread %s could not be read: %r", incoming.address.key, error)
            return [UNREAD]

    def quotation(self, tx: Tx, incoming: Incoming, thread: list[Quote]) -> Quotation:
        quotes = list(thread)
        if thread and conversations.has_session(tx, incoming.address):
            quotes = _unseen_in_thread(tx, incoming, thread)
        # The turn is probably about the thread's root, unless an earlier turn quoted the root, or
        # about the message just before it, or about a message that it replies to or shares.
        subjects = [quote for quote in thread[:1] if quote in quotes] + quotes[-1:]
        if reply := incoming.reply_to:
            subjects.append(reply)
            if all(quote.id != reply.id for quote in quotes):
                quotes.append(reply)
        if self._overhear and not incoming.address.private:
            quoted_ids = {quote.id for quote in quotes}
            overheard = self._overheard(tx, incoming)
            quotes = [quote for quote in overheard if quote.id not in quoted_ids] + quotes
        quotes += incoming.shared
        subjects += incoming.shared
        files = {
            file["ref"]: as_recording(file) | {"quoted": True}
            for quote in subjects
            for file in quote.files
        }
        return Quotation(self._format(quotes, subjects), tuple(files.values()))

    def _format(self, quotes: list[Quote], subjects: list[Quote]) -> str:
        subject_ids = {quote.id for quote in subjects}
        lines = []
        for quote in quotes:
            if quote.id in subject_ids:
                limit = SUBJECT_CHARACTERS // len(subjects)
            else:
                limit = BACKGROUND_CHARACTERS // len(quotes)
            shown = WITHHELD if quote.ours and is_private(quote.text) else quote.text
            if text := self._excerpt(shown, quote.files, max(limit, MIN_CHARACTERS)):
                lines.append(f"{quote.author}: {text}")
        return fix_surrogates("\n".join(lines))

    def _excerpt(self, text: str, files: Sequence[Json], limit: int) -> str:
        names = "".join(f" [attached: {file['name']}]" for file in files)
        return clip(self._secrets.mask(f"{text}{names}".strip()), limit)

    def overhear(self, work: UnitOfWork, incoming: Incoming) -> None:
        """Keep a message that was not meant for the bot, if the channel is set to do so."""
        if not self._overhear:
            return
        quote = as_quote(incoming.id, incoming.name, incoming.text, incoming.files, incoming.shared)
        conversations.store_overheard(
            work,
            posted_in(incoming),
            incoming.id,
            user=incoming.user,
            author=fix_surrogates(incoming.name),
            text=self._excerpt(quote.text, quote.files, OVERHEARD_CHARACTERS),
            edited=incoming.edited_at is not None,
            limit=self._overhear,
        )

    def _overheard(self, tx: Tx, incoming: Incoming) -> list[Quote]:
        """Return the messages overheard since the last turn, which quoted the earlier ones."""
        rows = conversations.overheard_since_last_run(
            tx,
            incoming.address,
            posted_in=posted_in(incoming),
            not_before=clock.now() - OVERHEARD_SECONDS,
            limit=self._overhear,
        )
        return [Quote(row.key.rpartition("/")[2], row.author, row.text) for row in rows]


def _unseen_in_thread(tx: Tx, incoming: Incoming, thread: list[Quote]) -> list[Quote]:
    """Return the messages of a thread that the agent has had neither as a turn nor as a quote."""
    if thread == [UNREAD]:
        return [UNREAD]
    last, ids = _last_run_with_thread(tx, incoming), [quote.id for quote in thread]
    if last and last.client_message_id in ids:
        later = thread[ids.index(last.client_message_id) + 1 :]
    else:  # That run's message was deleted, or is too far back.
        later = [quote for quote in thread if quote.sent_at > (_sent_at(last) if last else 0)]
    piece_ids = {piece.id for piece in incoming.pieces}

    def is_turn(quote: Quote) -> bool:
        return quote.id in piece_ids or inbox.has_run(tx, incoming.address, quote.id)

    return [quote for quote in later if not (quote.ours or is_turn(quote))]


def _last_run_with_thread(tx: Tx, incoming: Incoming) -> Run | None:
    """Return the latest run that gave the model the thread up to that run's own message."""
    runs = conversations.recent_runs(tx, incoming.address, RECENT_RUNS)
    if incoming.backlog:  # A missed message runs ahead of live messages that were stored first.
        runs = [run for run in runs if _sent_at(run) <= incoming.sent_at]
    return max(filter(_had_thread, runs), key=_sent_at, default=None)


def _had_thread(run: Run) -> bool:
    quotes_nothing = run.schedule_id or run.replaces or run.graph not in (None, "plan")
    dropped = run.refused or retry.RETRY_FORBIDDEN in run.notices
    is_wake_up = run.client_message_id.startswith(WAKE_UP)
    return not (quotes_nothing or is_wake_up or dropped or UNREAD.text in run.model_content)


def _sent_at(run: Run) -> float:
    """Return the time of a run's message. That is its position, until the run is queued again."""
    return min(run.position, run.created_at)
