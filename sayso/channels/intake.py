"""The way in: who is speaking, is it for us, is it a command, and what does it refer to?"""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from sayso.channels import commands, deciding, pieces, questions
from sayso.channels.catchup import CatchUp
from sayso.channels.command import Command
from sayso.channels.context import Context
from sayso.channels.door import Door
from sayso.channels.menu import MENU
from sayso.channels.port import Channel, Click, Incoming
from sayso.runtime.approval import cards, decisions
from sayso.runtime.engine import Engine
from sayso.runtime.errors import Refused, StoreUnavailable
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs.accept import Submission, receipt_key
from sayso.runtime.team import pairing
from sayso.runtime.values import Json, Person, Role, well_formed
from sayso.runtime.words import retold, speaking, tr
from sayso.runtime.work import Work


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
        self._engine, self._channel, self._agent, self._others = (
            engine,
            channel,
            agent,
            tuple(others),
        )
        self.language = engine.deps.languages.get(channel.name, "en")
        self._catch_up, self._context = catch_up, context
        self._turnstiles = weakref.WeakValueDictionary[str, asyncio.Lock]()
        # Why a message was not stored. None may overtake it until a new connection is made.
        self.gap: str | None = None

    async def start(self) -> None:
        await self._engine.read(self.door.arm)

    async def message(self, incoming: Incoming, *, fetched: bool = False) -> None:
        # One at a time for each chat, so that fetching a thread cannot change their order.
        async with self._turnstiles.setdefault(incoming.address.key, asyncio.Lock()):
            if self.gap:
                raise StoreUnavailable(self.gap)
            try:
                await self._take(incoming, fetched)
            except StoreUnavailable as error:
                self.gap = str(error)
                raise

    async def _take(self, incoming: Incoming, fetched: bool) -> None:
        incoming, role, for_us = await self._engine.read(partial(self._read, incoming))
        try:
            if not for_us:
                if self._channel.abilities.catches_up or self._context.overhear:
                    await self._engine.write(
                        partial(self._overhear, incoming, fetched), shared=True
                    )
            elif self.door.claims(incoming):
                claim = partial(self.door.make_admin, self._person(incoming), incoming)
                await self._once(incoming, claim, fetched)
            elif role is None:
                refuse = partial(self.door.turn_away, self._person(incoming), incoming)
                await self._once(incoming, refuse, fetched, False)
            elif command := commands.parse(incoming):
                about = await self._context.of(incoming) if command[0] == "plan" else ("", ())
                order = Command(*command, incoming, self._submission(incoming, role, *about))
                await self._once(incoming, lambda work: commands.obey(work, order), fetched)
            else:
                submission = self._submission(incoming, role, *await self._context.of(incoming))
                note = partial(self._note, incoming, fetched, True)
                await self._engine.submit_local(submission, note)
        except Refused as refusal:
            await self._once(incoming, partial(self._refuse, incoming, refusal), fetched)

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

    def _read(self, incoming: Incoming, tx: Tx) -> tuple[Incoming, Role | None, bool]:
        incoming = pieces.unseen(incoming, tx)
        incoming = replace(incoming, text=well_formed(incoming.text))
        incoming = questions.as_answer(tx, incoming) or incoming
        return incoming, *self._standing(incoming, tx)

    def _overhear(self, incoming: Incoming, fetched: bool, work: Work) -> None:
        self._context.keep(work, incoming)
        self._catch_up.note(work, incoming, ours=False, fetched=fetched)

    def _note(self, incoming: Incoming, fetched: bool, ours: bool, work: Work) -> None:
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

    async def _once(
        self, incoming: Incoming, act: Callable[[Work], None], fetched: bool, ours: bool = True
    ) -> None:
        """Act on a message that starts no run, unless it is a redelivery."""

        def job(work: Work) -> None:
            if work.first_sight(receipt_key(incoming.address, incoming.id)):
                act(work)
            self._note(incoming, fetched, ours, work)

        with speaking(self.language):
            await self._engine.write(job)

    def _refuse(self, incoming: Incoming, refusal: Refused, work: Work) -> None:
        work.post(incoming.address, cards.escape(retold(str(refusal))))
        if (command := commands.parse(incoming)) and command[0] in deciding.VOTES:
            decisions.record_refusal(work, self._person(incoming), incoming.text, refusal)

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
