"""The way in: who is speaking, is it for us, is it a command, and what does it refer to?"""

import asyncio
import itertools
import logging
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from sayso.channels import commands, faults
from sayso.channels.commands import votes
from sayso.channels.inbound import answers, changes, pieces
from sayso.channels.inbound.catchup import CatchUp
from sayso.channels.inbound.quoting import Quoting, is_new
from sayso.channels.inbound.strangers import Door
from sayso.channels.port import Channel, Click, Incoming, Quote
from sayso.runtime.approval import cards, decisions
from sayso.runtime.engine import Engine
from sayso.runtime.errors import Refused, StoreUnavailable
from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Place
from sayso.runtime.runs import edits
from sayso.runtime.runs.accept import Submission, accept_here, receipt_key
from sayso.runtime.runs.moves import move_chat
from sayso.runtime.team import pairing
from sayso.runtime.urgency import urgently
from sayso.runtime.values import Address, Json, Person, Role, well_formed
from sayso.runtime.words import retold, speaking, tr
from sayso.runtime.work import Work

log = logging.getLogger(__name__)


@dataclass(slots=True, weakref_slot=True)
class _Arrival:
    """A message on its way into the store, which takes a second job if it is a stranger's."""

    incoming: Incoming
    source: Place | None  # Where it was read back from, unless it is live.
    thread: list[Quote]
    ahead: "_Arrival | None"  # The one before it in its chat.
    shared: bool  # Whether its next job runs beside other nodes' jobs.
    job: int = 0  # Its last job's place in line.
    taken: bool = False  # Its last job did all, though the commit may be yet to come.
    over: bool = False  # It has no more jobs, whatever became of it.

    @property
    def is_next(self) -> bool:
        if (ahead := self.ahead) is None or ahead.over:
            return True
        return ahead.taken and ahead.job < self.job  # A later job that has run was undone since.


class Intake:
    def __init__(
        self,
        engine: Engine,
        channel: Channel,
        agent: int | str,
        others: Sequence[str],
        overhear: int,
    ) -> None:
        """`agent` answers, until `/agent` chooses one of the `others`."""
        self.door = Door(channel.name, engine.deps.people)
        self._engine, self._channel = engine, channel
        self._agent, self._others = agent, tuple(others)
        self.language = engine.deps.languages.get(channel.name, "en")
        self.catch_up = CatchUp(engine, channel)
        self._quoting = Quoting(engine, channel, overhear)
        self._turnstiles = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._last = weakref.WeakValueDictionary[str, _Arrival]()  # By chat.
        self._jobs = itertools.count()
        # Why a message was not stored. None may overtake it until a new connection is made.
        self.gap: str | None = None

    async def message(self, incoming: Incoming, source: Place | None = None) -> None:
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
                log.exception("Message %s in %s is set aside", incoming.id, incoming.address.key)
                faults.show_in_health(self._engine.deps, self._channel.name, error)
                await self._engine.write(partial(self._set_aside, incoming, source, error))

    async def deleted(self, chat: str, message_id: str) -> None:
        job = partial(changes.delete, chat=Address(self._channel.name, chat), message_id=message_id)
        async with self._contained():
            if not await self._engine.write(partial(job, shared=True), shared=True):
                await self._engine.write(partial(job, shared=False))

    async def moved(self, chat: str, new_chat: str) -> None:
        async with self._contained():
            await self._engine.write(lambda w: move_chat(w, self._channel.name, chat, new_chat))

    async def unreadable(self, error: Exception) -> None:
        log.error("%s: an event is set aside", self._channel.name, exc_info=error)
        faults.show_in_health(self._engine.deps, self._channel.name, error)
        reason = f"An event could not be handled: {faults.describe(error)}."

        def job(work: Work) -> None:
            faults.set_aside(work, Address(self._channel.name, ""), _apology(), reason)

        with speaking(self.language):
            await self._engine.write(job)

    @asynccontextmanager
    async def _contained(self) -> AsyncIterator[None]:
        """Around the handling of one event, whose own fault must not hold up any other."""
        try:
            with speaking(self.language), urgently():
                try:
                    yield
                except StoreUnavailable:
                    raise
                except Exception as error:
                    await self.unreadable(error)
        except StoreUnavailable as error:
            self.gap = str(error)
            raise

    def _set_aside(
        self, incoming: Incoming, source: Place | None, error: Exception, work: Work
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
        reason = f"Message {incoming.id} could not be handled: {faults.describe(error)}."
        faults.set_aside(work, incoming.address, _apology(), reason)
        pieces.note(work, incoming)
        self.catch_up.note(work, incoming, ours=bool(role and for_us), source=source)

    async def _receive(self, incoming: Incoming, source: Place | None) -> None:
        address = incoming.address
        # One at a time, so that fetching a thread cannot change the order in it.
        async with self._turnstiles.setdefault(address.key, asyncio.Lock()):
            thread = await self._thread(incoming)
        ahead, shared = self._last.get(address.chat), not commands.named(incoming)
        arrival = self._last[address.chat] = _Arrival(incoming, source, thread, ahead, shared)
        await self._store(arrival)

    async def _store(self, arrival: _Arrival) -> None:
        try:
            while not arrival.taken:
                arrival.job = next(self._jobs)
                await self._engine.write(partial(self._try, arrival), shared=arrival.shared)
                arrival.shared = False
        finally:
            arrival.over, arrival.ahead = True, None

    def _try(self, arrival: _Arrival, work: Work) -> None:
        """Does nothing while the one ahead needs another job, so that none overtakes it."""
        arrival.taken = False  # The store may have undone this job, to do it again.
        if self.gap:
            raise StoreUnavailable(self.gap)
        if arrival.is_next:
            arrival.taken = self._take(work, arrival)

    def _take(self, work: Work, arrival: _Arrival) -> bool:
        """False if it can be done only with the database to itself, and the job is shared."""
        incoming = self._as_meant(arrival.incoming, work.tx)
        role, for_us = self._standing(incoming, work.tx)
        claims, edited = self.door.claims(incoming), incoming.edited_at is not None
        try:
            if edited and not self._counts_as_new(work, incoming, arrival.source):
                stale = changes.is_stale(work, incoming)
                if run := None if stale else changes.waiting_run(work, incoming):
                    if arrival.shared:
                        return False
                    message = self._submission(incoming, role or "member", "", ())
                    changes.apply(work, run, incoming, message, for_us=bool(role and for_us))
            elif not for_us:
                self._quoting.keep(work, incoming)
            elif role and not (claims or commands.named(incoming)):
                about = self._quoting.of(work.tx, incoming, arrival.thread)
                message = self._submission(incoming, role, *about)
                run = changes.run_of_comment(work, incoming)
                if run and arrival.shared:
                    return False
                if not (run and changes.add_forward(work, run, incoming, message)):
                    accept_here(work, message)
            elif arrival.shared:
                return False
            elif work.first_sight(receipt_key(incoming.address, incoming.id)):
                self._answer_at_once(work, incoming, role, arrival.thread)
        except Refused as refusal:
            work.undo()
            if work.first_sight(receipt_key(incoming.address, incoming.id)):
                self._refuse(work, incoming, refusal)
        if edited and not changes.is_stale(work, incoming):
            changes.note(work, incoming)
        if for_us:
            pieces.note(work, incoming)
        ours = for_us and bool(role or claims)
        self.catch_up.note(work, incoming, ours=ours, source=arrival.source)
        return True

    def _counts_as_new(self, work: Work, edited: Incoming, source: Place | None) -> bool:
        """Whether it is certain that nothing was done about any earlier version of the message."""
        if work.tx.inbox.count(key=receipt_key(edited.address, edited.id)):
            return False
        unread = source is not None and edited.sent_at > source.cursor_at
        recent = work.now - edited.sent_at < changes.EDITABLE_SECONDS
        return (unread or recent) and not changes.is_stale(work, edited)

    def _answer_at_once(
        self, work: Work, incoming: Incoming, role: Role | None, thread: list[Quote]
    ) -> None:
        if self.door.claims(incoming):
            self.door.make_admin(self._person(incoming), incoming, work)
        elif role and (name := commands.named(incoming)):
            about = self._quoting.of(work.tx, incoming, thread) if name == "plan" else ("", ())
            commands.obey(work, name, incoming, self._submission(incoming, role, *about))
        else:
            self.door.turn_away(self._person(incoming), incoming, work)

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

        def job(work: Work) -> str:
            # A rule may name an approver who is not allowed to chat.
            role = work.deps.people.role(work.tx, self._channel.name, click.user) or "member"
            by, (button, _, code) = self._person(click, role), data.partition(":")
            if button not in pairing.BUTTONS:
                return cards.receipt(decisions.press(work, data, by))
            pairing.settle(work, by, code, accept=pairing.BUTTONS[button])
            return tr("Let in.") if pairing.BUTTONS[button] else tr("Refused.")

        with speaking(self.language), urgently():
            try:
                return await self._engine.vote(self._person(click), data, job)
            except StoreUnavailable:
                raise
            except Refused as refusal:
                return retold(str(refusal))
            except Exception as error:
                await self.unreadable(error)
                return tr("A fault in Sayso kept that from counting. Please try again.")

    def _as_meant(self, incoming: Incoming, tx: Tx) -> Incoming:
        incoming = pieces.unseen(incoming, tx)
        return answers.as_answer(tx, replace(incoming, text=well_formed(incoming.text)))

    def _standing(self, incoming: Incoming, tx: Tx) -> tuple[Role | None, bool]:
        """The speaker's role, and whether the message is meant for us."""
        role = self._engine.deps.people.role(tx, self._channel.name, incoming.user)
        if role is None and commands.named(incoming) in votes.FOR_APPROVERS:
            # Someone whom a rule names may type what a button would do.
            approver = self._person(incoming).id in self._engine.deps.guard.approvers
            role = "member" if approver else None
        if incoming.addressed or role is None or incoming.opens_thread:
            return role, incoming.addressed
        if commands.named(incoming) in commands.MENU:  # Where we take part, these need no mention.
            return role, not is_new(tx, incoming)
        place = tx.places.get(key=incoming.address.key)
        return role, bool(place and place.own)

    def _person(self, who: Incoming | Click, role: Role = "member") -> Person:
        return Person(self._channel.name, who.user, well_formed(who.name) or who.user, role)

    def _refuse(self, work: Work, incoming: Incoming, refusal: Refused) -> None:
        work.post(incoming.address, cards.escape(retold(str(refusal))))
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
