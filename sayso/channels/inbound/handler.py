"""The way in: who is speaking, is it for us, is it a command, and what does it refer to?"""

import asyncio
import logging
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from sayso.channels import commands, dead_letters
from sayso.channels.commands import votes
from sayso.channels.inbound import answers, changes, multipart
from sayso.channels.inbound.access_gate import AccessGate
from sayso.channels.inbound.catchup import CatchUp
from sayso.channels.inbound.context import Quoting, is_new
from sayso.channels.inbound.deferred import ChatEvent, DeferredEvents, Deletion, Move, NewMessage
from sayso.channels.port import Channel, Click, Incoming, Quote
from sayso.runtime.admin import pairing
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Refused, RowLocked, StoreUnavailable
from sayso.runtime.core.i18n import tr, translate, use_language
from sayso.runtime.core.records import ChatCursor
from sayso.runtime.core.tasks import urgently
from sayso.runtime.core.values import Address, Json, Person, Role, well_formed
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import decisions, edits
from sayso.runtime.runs.chat_moves import move_chat
from sayso.runtime.runs.submissions import Submission, receipt_key, submit_local
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)


class InboundHandler:
    def __init__(
        self,
        engine: Engine,
        channel: Channel,
        agent: int | str,
        others: Sequence[str],
        overhear: int,
    ) -> None:
        """`agent` answers, until `/agent` chooses one of the `others`."""
        self.access_gate = AccessGate(channel.name, engine.config.people)
        self._engine, self._channel = engine, channel
        self._agent, self._others = agent, tuple(others)
        self.language = engine.config.languages.get(channel.name, "en")
        self.catch_up = CatchUp(engine, channel)
        self._quoting = Quoting(engine, channel, overhear)
        self._turnstiles = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self.deferred = DeferredEvents(engine, channel.name, self._apply, self._give_up)
        # Why a message was not stored. None may overtake it until a new connection is made.
        self.gap: str | None = None

    async def message(self, incoming: Incoming, source: ChatCursor | None = None) -> None:
        """A chat's messages are stored in order, and those that come together share a commit.

        Raises only `StoreUnavailable`. A message that meets any other error is set aside.
        """
        async with self._contained():
            try:
                if incoming.fault:
                    raise incoming.fault
                await self._receive(incoming, source)
            except StoreUnavailable:
                raise
            except Exception as error:
                await self._fail(incoming, source, error)

    async def deleted(self, chat: str, message_id: str) -> None:
        async with self._contained():
            await self._store(chat, Deletion(message_id))

    async def moved(self, chat: str, new_chat: str) -> None:
        # Messages under the new id wait, so that they find the group's session there.
        key = Address(self._channel.name, new_chat).key
        async with self._contained(), self._turnstiles.setdefault(key, asyncio.Lock()):
            await self._store(chat, Move(new_chat))

    async def unreadable(self, error: Exception) -> None:
        log.error("%s: an event is set aside", self._channel.name, exc_info=error)
        dead_letters.show_in_health(self._engine.node, self._channel.name, error)
        reason = f"An event could not be handled: {dead_letters.describe(error)}."

        def job(work: UnitOfWork) -> None:
            dead_letters.set_aside(work, Address(self._channel.name, ""), _apology(), reason)

        with use_language(self.language):
            await self._engine.write(job)

    @asynccontextmanager
    async def _contained(self) -> AsyncIterator[None]:
        """Around the handling of one event, whose own fault must not hold up any other."""
        try:
            with use_language(self.language), urgently():
                try:
                    yield
                except StoreUnavailable:
                    raise
                except Exception as error:
                    await self.unreadable(error)
        except StoreUnavailable as error:
            self.gap = str(error)
            raise

    async def _give_up(self, event: ChatEvent | None, error: Exception) -> None:
        if isinstance(event, NewMessage):
            await self._fail(event.incoming, None, error)
        else:
            await self.unreadable(error)

    async def _fail(self, incoming: Incoming, source: ChatCursor | None, error: Exception) -> None:
        log.error(
            "Message %s in %s is set aside", incoming.id, incoming.address.key, exc_info=error
        )
        dead_letters.show_in_health(self._engine.node, self._channel.name, error)
        job = partial(self._set_aside, incoming, source, error)
        await self._engine.write(job, order_key=self.deferred.order_key(incoming.address.chat))

    def _set_aside(
        self, incoming: Incoming, source: ChatCursor | None, error: Exception, work: UnitOfWork
    ) -> None:
        if self.gap:
            raise StoreUnavailable(self.gap)
        key = receipt_key(incoming.address, incoming.id)
        new = work.first_sight(key)
        if incoming.edited_at is not None and (run := changes.waiting_run(work, incoming)):
            edits.withdraw(work, run, edits.EDITED)
        elif not new:
            return
        role, for_us = self._standing(incoming, work.tx)
        if new and role and for_us:
            work.post(incoming.address, _apology())
        reason = f"Message {incoming.id} could not be handled: {dead_letters.describe(error)}."
        dead_letters.set_aside(work, incoming.address, _apology(), reason)
        multipart.note(work, incoming)
        self.catch_up.note(work, incoming, ours=bool(role and for_us), source=source)

    async def _receive(self, incoming: Incoming, source: ChatCursor | None) -> None:
        address = incoming.address
        # One at a time, so that fetching a thread cannot change the order in it.
        async with self._turnstiles.setdefault(address.key, asyncio.Lock()):
            thread = await self._thread(incoming)
        if source is None:
            await self._store(address.chat, NewMessage(incoming, thread))
            return None
        # The platform is not waiting for a message that is read back, so this can outwait a lock.
        while True:
            with suppress(RowLocked):
                return await self._write(
                    address.chat, lambda w: self._take(w, incoming, thread, source)
                )

    async def _store(self, chat: str, event: ChatEvent) -> None:
        await self._write(chat, self.deferred.job(chat, event))

    async def _write(self, chat: str, job: Callable[[UnitOfWork], None]) -> None:
        def unless_overtaking(work: UnitOfWork) -> None:
            if self.gap:
                raise StoreUnavailable(self.gap)
            try:
                job(work)
            except RowLocked:
                raise
            except StoreUnavailable as error:  # At once, since the next job may share this commit.
                self.gap = str(error)
                raise

        await self._engine.write(unless_overtaking, order_key=self.deferred.order_key(chat))

    def _apply(self, work: UnitOfWork, chat: str, event: ChatEvent) -> None:
        match event:
            case NewMessage(incoming, thread):
                self._take(work, incoming, thread, None)
            case Deletion(message_id):
                changes.delete(work, Address(self._channel.name, chat), message_id)
            case Move(new_chat):
                move_chat(work, self._channel.name, chat, new_chat)

    def _take(
        self, work: UnitOfWork, said: Incoming, thread: list[Quote], source: ChatCursor | None
    ) -> None:
        """`source` is the place that the message was read back from, unless it is live."""
        incoming = self._as_meant(said, work.tx)
        role, for_us = self._standing(incoming, work.tx)
        claims, edited = self.access_gate.claims(incoming), incoming.edited_at is not None
        try:
            if edited and not self._counts_as_new(work, incoming, source):
                stale = changes.is_stale(work, incoming)
                if run := None if stale else changes.waiting_run(work, incoming):
                    message = self._submission(incoming, role or "member", "", ())
                    changes.apply(work, run, incoming, message, for_us=bool(role and for_us))
            elif not for_us:
                self._quoting.keep(work, incoming)
            elif role and not (claims or commands.named(incoming)):
                about = self._quoting.of(work.tx, incoming, thread)
                message = self._submission(incoming, role, *about)
                run = changes.run_of_comment(work, incoming)
                if not (run and changes.add_forward(work, run, incoming, message)):
                    submit_local(work, message)
            elif work.first_sight(receipt_key(incoming.address, incoming.id)):
                self._answer_at_once(work, incoming, role, thread)
        except Refused as refusal:
            work.undo()
            if work.first_sight(receipt_key(incoming.address, incoming.id)):
                self._refuse(work, incoming, refusal)
        if edited and not changes.is_stale(work, incoming):
            changes.note(work, incoming)
        if for_us:
            multipart.note(work, incoming)
        self.catch_up.note(work, incoming, ours=for_us and bool(role or claims), source=source)

    def _counts_as_new(self, work: UnitOfWork, edited: Incoming, source: ChatCursor | None) -> bool:
        """Whether it is certain that nothing was done about any earlier version of the message."""
        if work.tx.inbox.count(key=receipt_key(edited.address, edited.id)):
            return False
        unread = source is not None and edited.sent_at > source.cursor_at
        recent = work.now - edited.sent_at < changes.EDITABLE_SECONDS
        return (unread or recent) and not changes.is_stale(work, edited)

    def _answer_at_once(
        self, work: UnitOfWork, incoming: Incoming, role: Role | None, thread: list[Quote]
    ) -> None:
        if self.access_gate.claims(incoming):
            self.access_gate.make_admin(self._person(incoming), incoming, work)
        elif role and (name := commands.named(incoming)):
            about = self._quoting.of(work.tx, incoming, thread) if name == "plan" else ("", ())
            commands.obey(work, name, incoming, self._submission(incoming, role, *about))
        else:
            self.access_gate.turn_away(self._person(incoming), incoming, work)

    async def _thread(self, incoming: Incoming) -> list[Quote]:
        """Only the platform has what was said in a thread while nobody was talking to us."""

        def is_due(tx: Tx) -> bool:
            unseen = is_new(tx, incoming) or self._quoting.may_have_missed(tx, incoming)
            return unseen and all(self._standing(incoming, tx))

        needless = incoming.opens_thread or commands.named(incoming) not in (None, "plan")
        if incoming.address.thread and not needless and await self._engine.read(is_due):
            return await self._quoting.thread(incoming)
        return []

    async def click(self, click: Click) -> str:
        data = well_formed(click.data)

        def job(work: UnitOfWork) -> str:
            # A rule may name an approver who is not allowed to chat.
            role = work.people.role(work.tx, self._channel.name, click.user) or "member"
            by, (button, _, code) = self._person(click, role), data.partition(":")
            if button not in pairing.BUTTONS:
                return cards.receipt(decisions.press(work, data, by))
            pairing.settle(work, by, code, accept=pairing.BUTTONS[button])
            return tr("Let in.") if pairing.BUTTONS[button] else tr("Refused.")

        with use_language(self.language), urgently():
            try:
                return await self._engine.vote(self._person(click), data, job)
            except RowLocked:
                return tr("That request is busy, so nothing was decided. Please press again.")
            except StoreUnavailable:
                raise
            except Refused as refusal:
                return translate(str(refusal))
            except Exception as error:
                await self.unreadable(error)
                return tr("A fault in Sayso kept that from counting. Please try again.")

    def _as_meant(self, incoming: Incoming, tx: Tx) -> Incoming:
        incoming = multipart.unseen(incoming, tx)
        return answers.as_answer(tx, replace(incoming, text=well_formed(incoming.text)))

    def _standing(self, incoming: Incoming, tx: Tx) -> tuple[Role | None, bool]:
        """The speaker's role, and whether the message is meant for us."""
        role = self._engine.config.people.role(tx, self._channel.name, incoming.user)
        if role is None and commands.named(incoming) in votes.FOR_APPROVERS:
            # Someone whom a rule names may type what a button would do.
            approver = self._person(incoming).id in self._engine.guard.approvers
            role = "member" if approver else None
        if incoming.addressed or role is None or incoming.opens_thread:
            return role, incoming.addressed
        if commands.named(incoming) in commands.MENU:  # Where we take part, these need no mention.
            return role, not is_new(tx, incoming)
        place = tx.places.get(key=incoming.address.key)
        return role, bool(place and place.own)

    def _person(self, who: Incoming | Click, role: Role = "member") -> Person:
        return Person(self._channel.name, who.user, well_formed(who.name) or who.user, role)

    def _refuse(self, work: UnitOfWork, incoming: Incoming, refusal: Refused) -> None:
        work.post(incoming.address, cards.escape(translate(str(refusal))))
        if commands.named(incoming) in votes.VOTES:
            decisions.record_refusal(work, self._person(incoming), incoming.text, refusal)

    def _submission(
        self, incoming: Incoming, role: Role, quoted: str, files: tuple[Json, ...]
    ) -> Submission:
        return Submission(
            sender=self._person(incoming, role),
            agent=self._agent,
            choices=self._others,
            content=incoming.text,
            address=incoming.address,
            client_message_id=incoming.id,
            quoted=quoted,
            forwards=incoming.forwards,
            attachments=incoming.files + files,
            sent_at=incoming.sent_at,
            position=incoming.sent_at if self._channel.abilities.catches_up else None,
            backlog=incoming.backlog,
        )


def _apology() -> str:
    return tr("⚠️ A fault in Sayso kept me from handling a message here. Please send it again.")
