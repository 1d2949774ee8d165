"""The way in: who is speaking, is it for us, is it a command, and what does it refer to?"""

import asyncio
import logging
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from sayso.channels import commands, pieces, questions
from sayso.channels.catchup import CatchUp
from sayso.channels.command import Command
from sayso.channels.context import Context
from sayso.channels.menu import MENU
from sayso.channels.port import Channel, Click, Incoming
from sayso.runtime import cards, decisions
from sayso.runtime.accept import Submission, receipt_key
from sayso.runtime.engine import Engine
from sayso.runtime.errors import Refused
from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Member
from sayso.runtime.values import DEFAULT_TENANT, Json, Person, Role, well_formed
from sayso.runtime.work import Work

log = logging.getLogger(__name__)

STRANGER_SECONDS, MAX_STRANGERS = 60, 200  # Each is told once a minute; so many in a minute.
_CODE_ALPHABET = "ABCDEFGHJKMNPQRSTVWXYZ23456789"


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
        self.claim_code: str | None = None  # Makes the first admin, on a channel that has none.
        self._engine, self._channel, self._agent, self._others = (
            engine,
            channel,
            agent,
            tuple(others),
        )
        self._catch_up, self._context = catch_up, context
        self._turnstiles = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._told: dict[str, float] = {}

    async def start(self) -> None:
        people, name = self._engine.deps.people, self._channel.name
        if not await self._engine.read(lambda tx: people.admins(tx, name)):
            self.claim_code = "".join(secrets.choice(_CODE_ALPHABET) for _ in range(12))

    async def message(self, incoming: Incoming, *, fetched: bool = False) -> None:
        # One at a time for each chat, so that fetching a thread cannot change their order.
        async with self._turnstiles.setdefault(incoming.address.key, asyncio.Lock()):
            incoming, role, for_us = await self._engine.read(partial(self._read, incoming))
            try:
                if not for_us:
                    if self._channel.abilities.catches_up or self._context.overhear:
                        await self._engine.write(partial(self._overhear, incoming, fetched))
                elif self._claims(incoming):
                    await self._once(incoming, partial(self._make_admin, incoming), fetched)
                elif role is None:
                    await self._once(incoming, partial(self._turn_away, incoming), fetched, False)
                elif command := commands.parse(incoming):
                    about = await self._context.of(incoming) if command[0] == "plan" else ("", ())
                    order = Command(*command, incoming, self._submission(incoming, role, *about))
                    await self._once(incoming, lambda work: commands.obey(work, order), fetched)
                else:
                    submission = self._submission(incoming, role, *await self._context.of(incoming))
                    note = partial(self._note, incoming, fetched, True)
                    await self._engine.submit_local(submission, note)
            except Refused as refusal:
                await self._answer(incoming, str(refusal), fetched)

    async def click(self, click: Click) -> str:
        def job(work: Work) -> str:
            # A rule may name an approver who is not allowed to chat.
            role = work.deps.people.role(work.tx, self._channel.name, click.user) or "member"
            by = self._person(click, role)
            return cards.receipt(decisions.press(work, click.data, by))

        try:
            return await self._engine.write(job)
        except Refused as refusal:
            return str(refusal)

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
        if incoming.addressed or role is None or incoming.opens_thread:
            return role, incoming.addressed
        place = tx.places.get(key=incoming.address.key)
        command = commands.parse(incoming)
        if command and command[0] in MENU:  # Where we take part, these need no mention.
            return role, bool(tx.sessions.count(conversation=incoming.address.key))
        return role, bool(place and place.own)

    def _person(self, who: Incoming | Click, role: Role) -> Person:
        return Person(self._channel.name, who.user, well_formed(who.name) or who.user, role)

    async def _once(
        self, incoming: Incoming, act: Callable[[Work], None], fetched: bool, ours: bool = True
    ) -> None:
        """Act on a message that starts no run, unless it is a redelivery."""

        def job(work: Work) -> None:
            if work.first_sight(receipt_key(incoming.address, incoming.id)):
                act(work)
            self._note(incoming, fetched, ours, work)

        await self._engine.write(job)

    async def _answer(self, incoming: Incoming, text: str, fetched: bool) -> None:
        await self._once(incoming, lambda w: w.post(incoming.address, cards.escape(text)), fetched)

    def _claims(self, incoming: Incoming) -> bool:
        code = self.claim_code
        return code is not None and incoming.address.private and code in incoming.text.upper()

    def _make_admin(self, incoming: Incoming, work: Work) -> None:
        name = self._channel.name
        if work.deps.people.admins(work.tx, name):
            work.post(incoming.address, "That code has been used.")
            return
        member = Member(tenant=DEFAULT_TENANT, channel=name, user=incoming.user, role="admin")
        work.tx.members.add(member)
        work.tx.after_commit(partial(setattr, self, "claim_code", None))
        work.post(incoming.address, "You are now this bot's admin. Say something, or try `/help`.")
        log.info("%s:%s is now an admin", name, incoming.user)

    def _turn_away(self, incoming: Incoming, work: Work) -> None:
        now = time.monotonic()
        self._told = {user: at for user, at in self._told.items() if now - at < STRANGER_SECONDS}
        who = f"{incoming.user}/{incoming.address.chat}"
        if who in self._told or len(self._told) >= MAX_STRANGERS:
            return
        work.tx.after_commit(lambda: self._told.update({who: now}))
        text = (
            f"I only talk with people on my list. Ask my operator to add your id, "
            f"`{incoming.user}`, to `allow` under `[channels.{self._channel.name}]`."
        )
        if self.claim_code:
            text += (
                " If you are the operator, send me the code that I printed at start, in private."
            )
        work.post(incoming.address, text)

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
            attachments=incoming.files + files,
            sent_at=incoming.sent_at,
            position=incoming.sent_at if self._channel.abilities.catches_up else None,
            backlog=incoming.backlog,
        )
