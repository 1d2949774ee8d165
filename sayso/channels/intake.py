"""The way in: who is speaking, is it for us, is it a command, and what does it refer to?"""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from sayso.channels import commands, deciding, pieces, questions
from sayso.channels.catchup import CatchUp
from sayso.channels.command import Command
from sayso.channels.context import Context, is_new
from sayso.channels.door import Door
from sayso.channels.menu import MENU
from sayso.channels.port import Channel, Click, Incoming, Quote
from sayso.runtime.approval import cards, decisions
from sayso.runtime.engine import Engine
from sayso.runtime.errors import Refused, StoreUnavailable
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs.accept import Submission, accept_here, receipt_key
from sayso.runtime.team import pairing
from sayso.runtime.values import Json, Person, Role, well_formed
from sayso.runtime.words import retold, speaking, tr
from sayso.runtime.work import Work

_Take = Callable[[bool, Work], bool]


class Intake:
    def __init__(
        self,
        engine: Engine,
        channel: Channel,
        agent: int | str,
        others: Sequence[str],
        catch_up: CatchUp,
        context: Context,
    ) -> None:
        """`agent` answers, until `/agent` chooses one of the `others`."""
        self.door = Door(channel.name, engine.deps.people)
        self._engine, self._channel = engine, channel
        self._agent, self._others = agent, tuple(others)
        self.language = engine.deps.languages.get(channel.name, "en")
        self._catch_up, self._context = catch_up, context
        self._turnstiles = weakref.WeakValueDictionary[str, asyncio.Lock]()
        # Why a message was not stored. None may overtake it until a new connection is made.
        self.gap: str | None = None

    async def start(self) -> None:
        await self._engine.read(self.door.arm)

    async def message(self, incoming: Incoming, *, fetched: bool = False) -> None:
        """A chat's messages are stored in order, and those that come together share a commit."""
        async with self._turnstiles.setdefault(incoming.address.key, asyncio.Lock()):
            take = partial(self._take, incoming, await self._thread(incoming), fetched)
            if commands.parse(incoming) or self.door.claims(incoming):
                # The next waits, since a refusal is a second job and must not be overtaken.
                await self._store(take, incoming, fetched, shared=False)
                return
        await self._store(take, incoming, fetched, shared=True)

    async def _store(self, take: _Take, incoming: Incoming, fetched: bool, shared: bool) -> None:
        with speaking(self.language), self._minding_the_gap():
            try:
                if not await self._engine.write(partial(take, shared), shared=shared):
                    await self._engine.write(partial(take, False))
            except Refused as refusal:
                await self._engine.write(partial(self._refuse, incoming, refusal, fetched))

    def _take(
        self, incoming: Incoming, thread: list[Quote], fetched: bool, shared: bool, work: Work
    ) -> bool:
        """False if it can be done only with the database to itself, and the job is `shared`."""
        if self.gap:
            raise StoreUnavailable(self.gap)
        incoming = self._as_meant(incoming, work.tx)
        role, for_us = self._standing(incoming, work.tx)
        if not for_us:
            self._context.keep(work, incoming)
            self._catch_up.note(work, incoming, ours=False, fetched=fetched)
            return True
        claims = self.door.claims(incoming)
        if role and not (claims or commands.parse(incoming)):
            about = self._context.of(work.tx, incoming, thread)
            accept_here(work, self._submission(incoming, role, *about))
        elif shared:
            return False
        elif work.first_sight(receipt_key(incoming.address, incoming.id)):
            self._answer_at_once(work, incoming, role, thread)
        self._note(work, incoming, fetched, ours=bool(role or claims))
        return True

    def _answer_at_once(
        self, work: Work, incoming: Incoming, role: Role | None, thread: list[Quote]
    ) -> None:
        if self.door.claims(incoming):
            self.door.make_admin(self._person(incoming), incoming, work)
        elif role and (command := commands.parse(incoming)):
            plans = command[0] == "plan"
            about = self._context.of(work.tx, incoming, thread) if plans else ("", ())
            submission = self._submission(incoming, role, *about)
            commands.obey(work, Command(*command, incoming, submission))
        else:
            self.door.turn_away(self._person(incoming), incoming, work)

    async def _thread(self, incoming: Incoming) -> list[Quote]:
        """Only the platform has what was said in a thread before we were called into it."""

        def first_call(tx: Tx) -> bool:
            return is_new(tx, incoming) and all(self._standing(incoming, tx))

        command = commands.parse(incoming)
        needless = incoming.opens_thread or (command and command[0] != "plan")
        with self._minding_the_gap():
            if incoming.address.thread and not needless and await self._engine.read(first_call):
                return await self._context.thread(incoming)
        return []

    @contextlib.contextmanager
    def _minding_the_gap(self) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable as error:
            self.gap = str(error)
            raise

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

        with speaking(self.language):
            try:
                return await self._engine.vote(self._person(click), data, job)
            except Refused as refusal:
                return retold(str(refusal))

    def _as_meant(self, incoming: Incoming, tx: Tx) -> Incoming:
        incoming = pieces.unseen(incoming, tx)
        incoming = replace(incoming, text=well_formed(incoming.text))
        return questions.as_answer(tx, incoming) or incoming

    def _note(self, work: Work, incoming: Incoming, fetched: bool, *, ours: bool) -> None:
        pieces.note(work, incoming)
        self._catch_up.note(work, incoming, ours=ours, fetched=fetched)

    def _standing(self, incoming: Incoming, tx: Tx) -> tuple[Role | None, bool]:
        """The speaker's role, and whether the message is meant for us."""
        role = self._engine.deps.people.role(tx, self._channel.name, incoming.user)
        if role is None and self._votes(incoming):
            role = "member"
        if incoming.addressed or role is None or incoming.opens_thread:
            return role, incoming.addressed
        place = tx.places.get(key=incoming.address.key)
        command = commands.parse(incoming)
        if command and command[0] in MENU:  # Where we take part, these need no mention.
            return role, bool(tx.sessions.count(conversation=incoming.address.key))
        return role, bool(place and place.own)

    def _votes(self, incoming: Incoming) -> bool:
        """Whether someone whom a rule names is typing what a button would do."""
        if self._person(incoming).id not in self._engine.deps.guard.approvers:
            return False
        command = commands.parse(incoming)
        return command is not None and command[0] in deciding.FOR_APPROVERS

    def _person(self, who: Incoming | Click, role: Role = "member") -> Person:
        return Person(self._channel.name, who.user, well_formed(who.name) or who.user, role)

    def _refuse(self, incoming: Incoming, refusal: Refused, fetched: bool, work: Work) -> None:
        incoming = self._as_meant(incoming, work.tx)
        if work.first_sight(receipt_key(incoming.address, incoming.id)):
            work.post(incoming.address, cards.escape(retold(str(refusal))))
            if (command := commands.parse(incoming)) and command[0] in deciding.VOTES:
                decisions.record_refusal(work, self._person(incoming), incoming.text, refusal)
        self._note(work, incoming, fetched, ours=True)

    def _submission(
        self, incoming: Incoming, role: Role, quoted: str, files: tuple[Json, ...]
    ) -> Submission:
        return Submission(
            sender=self._person(incoming, role),
            agent=self._agent,
            choices=self._others,
            content="" if incoming.forwarded_from else incoming.text,
            address=incoming.address,
            client_message_id=incoming.id,
            quoted=quoted,
            attachments=incoming.files + files,
            sent_at=incoming.sent_at,
            position=incoming.sent_at if self._channel.abilities.catches_up else None,
            backlog=incoming.backlog,
        )
