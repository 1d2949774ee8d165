"""Handles a channel's incoming events: messages, button clicks, deletions and moved groups.

A message takes these steps:

1. `message` fetches the sender's groups and the thread's earlier messages, if they are needed.
2. The `Sequencer` starts a transaction, in the order in which the chat's events arrived.
3. `_handle_message` checks the sender, and decides whether the message is an edit, talk among
   other people, a turn for the agent or a command. A turn goes to `submit_local`.
4. The same transaction moves the chat's cursor. Once it has committed, `message` returns and the
   adapter acknowledges the event.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from sayso.channels import commands, dead_letters
from sayso.channels.commands import votes
from sayso.channels.commands.command import Command
from sayso.channels.inbound import changes, multipart
from sayso.channels.inbound.access_gate import AccessGate
from sayso.channels.inbound.alerts import BotMessages, route_reply
from sayso.channels.inbound.call_editor import CallEditor, as_edit_command
from sayso.channels.inbound.catchup import CatchUp
from sayso.channels.inbound.context import UNREAD, ContextBuilder, Quotation, route_answer
from sayso.channels.inbound.group_lookup import GroupLookup
from sayso.channels.inbound.sequencer import ChatEvent, Deletion, Move, NewMessage, Sequencer
from sayso.channels.inbound.silences import Silences
from sayso.channels.port import Channel, Click, FilledForm, FormResult, Incoming, Invitation, Quote
from sayso.runtime.admin import pairing
from sayso.runtime.approvals import cards
from sayso.runtime.chats import inbox, members, outbox, progress_messages
from sayso.runtime.core.errors import Forbidden, Refused, RowLocked, StoreUnavailable
from sayso.runtime.core.i18n import tr, translate, use_language
from sayso.runtime.core.records import ChatCursor
from sayso.runtime.core.tasks import urgently
from sayso.runtime.core.values import Address, Person, Role, fix_surrogates
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import continuation, decisions, edits, progress
from sayso.runtime.runs.chat_moves import move_chat
from sayso.runtime.runs.submissions import Submission, submit_local
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

CARD_SECONDS, CARD_POLL_SECONDS = 2, 0.05  # Slack wants its acknowledgement in three seconds.


class InboundHandler:
    def __init__(self, engine: Engine, channel: Channel, overhear: int) -> None:
        """`overhear` is how many group messages that are not for the bot are kept as context."""
        self._engine, self._channel = engine, channel
        self._overhears = overhear > 0
        self.language = engine.config.languages.get(channel.name, "en")
        self.access_gate = AccessGate(channel.name, engine.config)
        self.silences = Silences(channel.name, engine.config)
        self.group_lookup = GroupLookup(engine, channel)
        self.catch_up = CatchUp(engine, channel)
        self.bot_messages = BotMessages(channel, self.catch_up)
        self.sequencer = Sequencer(
            engine, channel.name, self._handle_event, self._report_deferred, self._is_ignored
        )
        self._context = ContextBuilder(engine, channel, overhear)
        self._editor = CallEditor(engine, channel)
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    # Messages

    async def message(self, incoming: Incoming, source: ChatCursor | None = None) -> None:
        """Store a message. Messages that arrive together can share one commit.

        `source` is None for a live message. For a missed message, it is the cursor from which the
        catch-up is reading. Raises only `StoreUnavailable`: any other error dead-letters the
        message.
        """
        async with self._handling_event():
            try:
                await self._store_message(incoming, source)
            except StoreUnavailable:
                raise
            except Exception as error:
                await self._report_message(incoming, source, error)

    async def _store_message(self, incoming: Incoming, source: ChatCursor | None) -> None:
        if incoming.fault:
            raise incoming.fault
        chat = incoming.address.chat
        # The lock keeps a later message from overtaking this one while its thread is fetched.
        # Nothing may be awaited between releasing it and queuing the write.
        async with self._lock(incoming.address):
            incoming = (edit := as_edit_command(incoming)) or incoming
            if self.group_lookup.groups:
                await self._look_up_groups(incoming)
            if incoming.reply_to and commands.command_name(incoming) in votes.FOR_APPROVERS:
                await self._wait_for_cards(incoming.address)
            if edit:
                await self._editor.take_command(partial(self._edit_command, edit))
            thread = await self._fetch_thread(incoming)
        if source is None:
            await self.sequencer.store(chat, NewMessage(incoming, thread))
            return
        # The platform is not waiting for a missed message, so it can wait for a locked row. The
        # store pauses between its attempts, so this loop does not spin.
        while True:
            with suppress(RowLocked):
                await self.sequencer.write(
                    chat, lambda work: self._handle_message(work, incoming, thread, source)
                )
                return

    async def _wait_for_cards(self, address: Address) -> None:
        """Let a typed vote wait briefly until the ids of its chat's new cards are stored.

        People can answer a card before its send has returned, and long before that after a crash.
        """
        is_sending = partial(outbox.is_sending_card, address=address)
        deadline = time.monotonic() + CARD_SECONDS
        while time.monotonic() < deadline and await self._engine.read(is_sending, snapshot=False):
            await asyncio.sleep(CARD_POLL_SECONDS)

    def _edit_command(self, incoming: Incoming, tx: Tx) -> Command | None:
        """Return an `/edit` to act on, or None to leave the message to `_handle_message`."""
        role = self._role(tx, incoming)
        if role is None or not self._is_for_us(tx, incoming, role):
            return None
        is_replayed = self._engine.node.last_restore.is_after(incoming.sent_at)
        if is_replayed or incoming.edited_at or inbox.has_seen(tx, incoming.address, incoming.id):
            return None
        arguments = "".join(incoming.text.split(maxsplit=1)[1:])
        return Command("edit", arguments, incoming, self._submission(incoming, role, Quotation()))

    async def _look_up_groups(self, incoming: Incoming) -> None:
        """Ask the platform about the sender's groups, if the message may be for the bot."""
        command = commands.command_name(incoming)
        if command in votes.FOR_APPROVERS:
            await self.group_lookup.for_vote(incoming.user)
        elif command or incoming.addressed or not incoming.opens_thread:
            await self.group_lookup.for_access(incoming.user, fresh=command is not None)

    async def _fetch_thread(self, incoming: Incoming) -> list[Quote]:
        """Ask the platform for the messages of a thread that the agent has not seen."""
        if not incoming.address.thread or incoming.opens_thread or incoming.from_bot:
            return []
        if commands.command_name(incoming) not in (None, "plan"):
            return []

        self.silences.note_gap(incoming)
        has_gap = self._channel.abilities.has_threads and self.silences.has_gap(incoming.address)

        def is_needed(tx: Tx) -> bool:
            if not (has_gap or self._context.may_have_missed(tx, incoming)):
                return False
            if has_gap and inbox.has_seen(tx, incoming.address, incoming.id):
                return False
            role = self._role(tx, incoming)
            return role is not None and self._is_for_us(tx, incoming, role)

        if not await self._engine.read(is_needed):
            return []
        if (thread := await self._context.fetch_thread(incoming)) != [UNREAD]:
            self.silences.close_gap(incoming.address)
        return thread

    def _handle_message(
        self, work: UnitOfWork, incoming: Incoming, thread: list[Quote], source: ChatCursor | None
    ) -> None:
        """Act on a message and move its chat's cursor, all in one transaction."""
        if incoming.from_bot:
            self.bot_messages.handle(work, incoming, source)
            return
        incoming = route_reply(work.tx, self._channel, incoming)
        if incoming.pieces:
            incoming = multipart.without_seen_pieces(work.tx, incoming)
        incoming = route_answer(work.tx, replace(incoming, text=fix_surrogates(incoming.text)))
        role = self._role(work.tx, incoming)
        silence = self.silences.reason(work.tx, incoming, role)
        for_us = silence is None
        claims_admin = self.access_gate.has_claim_code(incoming)
        edited = incoming.edited_at is not None

        try:
            if edited and not changes.counts_as_new(work, incoming, source):
                submission = self._submission(incoming, role or "member", Quotation())
                changes.apply_edit(work, incoming, submission, for_us=for_us and role is not None)
            elif silence:
                self._context.overhear(work, incoming)
                self.silences.record(work, incoming, silence)
            elif role and not claims_admin and not commands.command_name(incoming):
                self._submit(work, incoming, role, thread)
            elif inbox.mark_seen(work, incoming.address, incoming.id):
                self._answer_directly(work, incoming, role, thread)
        except Refused as refusal:
            work.undo()
            if inbox.mark_seen(work, incoming.address, incoming.id):
                self._refuse(work, incoming, refusal)

        if edited:
            changes.record_edit(work, incoming)
        if for_us and incoming.pieces:
            multipart.record_pieces(work, incoming)
        accepted = for_us and (role is not None or claims_admin)
        self.catch_up.move_cursors(work, incoming, accepted=accepted, source=source)

    def _role(self, tx: Tx, incoming: Incoming) -> Role | None:
        """Return the sender's role, or None if the sender has no access."""
        role = self._engine.config.people.role(tx, self._channel.name, incoming.user)
        if role is None and commands.command_name(incoming) in votes.FOR_APPROVERS:
            # An approver who is not allowed to chat may still type what a button would do.
            is_approver = members.is_named(tx, self._person(incoming), self._engine.guard.approvers)
            return "member" if is_approver else None
        return role

    def _is_for_us(self, tx: Tx, incoming: Incoming, role: Role | None) -> bool:
        """Return whether the message is meant for the bot."""
        return self.silences.reason(tx, incoming, role) is None

    def _is_ignored(self, tx: Tx, incoming: Incoming) -> bool:
        """Return whether no earlier event that is still deferred can make this message matter."""
        if incoming.from_bot:
            return False
        incoming = route_answer(tx, incoming)
        if self._overhears or incoming.addressed or incoming.edited_at is not None:
            return False
        in_thread = incoming.address.thread and not incoming.opens_thread
        return self._role(tx, incoming) is None or not (
            in_thread or commands.command_name(incoming)
        )

    def _submit(
        self, work: UnitOfWork, incoming: Incoming, role: Role, thread: list[Quote]
    ) -> None:
        """Queue a run for the message.

        Telegram delivers a forwarded message just after the text that its sender typed with it. The
        forward is added to the run of that text if possible.
        """
        quotation = self._context.quotation(work.tx, incoming, thread)
        submission = self._submission(incoming, role, quotation)
        if incoming.comment_id and changes.add_to_comment(work, incoming, submission):
            return
        submit_local(work, submission)

    def _answer_directly(
        self, work: UnitOfWork, incoming: Incoming, role: Role | None, thread: list[Quote]
    ) -> None:
        """Answer a command, a stranger, or the one-time code that makes the first admin."""
        if self.access_gate.has_claim_code(incoming):
            self.access_gate.make_admin(self._person(incoming), incoming, work)
        elif role and (name := commands.command_name(incoming)):
            quotation = Quotation()
            if name == "plan":
                quotation = self._context.quotation(work.tx, incoming, thread)
            commands.execute(work, name, incoming, self._submission(incoming, role, quotation))
        else:
            self.access_gate.answer_stranger(self._person(incoming), incoming, work)
            self.silences.record(work, incoming, "no_access")

    def _refuse(self, work: UnitOfWork, incoming: Incoming, refusal: Refused) -> None:
        work.post(incoming.address, cards.escape(translate(str(refusal))))
        if commands.command_name(incoming) in votes.VOTES:
            decisions.record_refusal(work, self._person(incoming), incoming.text, refusal)

    def _submission(self, incoming: Incoming, role: Role, quotation: Quotation) -> Submission:
        people = self._engine.config.people
        agent, *other_agents = people.roster(self._channel.name).agents
        return Submission(
            sender=self._person(incoming, role),
            agent=people.chat_profile(incoming.address).agent or agent,
            choices=tuple(map(str, other_agents)),
            content=incoming.text,
            address=incoming.address,
            client_message_id=incoming.id,
            quoted=quotation.text,
            forwards=incoming.forwards,
            attachments=incoming.files + quotation.files,
            sent_at=incoming.sent_at,
            position=incoming.sent_at if self._channel.abilities.catches_up else None,
            backlog=incoming.backlog,
        )

    def _person(
        self, event: Incoming | Click | FilledForm | Invitation, role: Role = "member"
    ) -> Person:
        return Person(
            self._channel.name, event.user, fix_surrogates(event.name) or event.user, role
        )

    def _lock(self, address: Address) -> asyncio.Lock:
        return self._locks.setdefault(address.key, asyncio.Lock())

    # Invitations and notices

    async def invited(self, invitation: Invitation) -> bool:
        """Return whether the bot may join a chat. A stranger's direct chat starts a pairing."""
        person, channel = self._person(invitation), self._channel.name
        address = Address(channel, invitation.user, private=True)

        def is_welcome(tx: Tx) -> bool:
            if self._engine.config.people.role(tx, channel, invitation.user):
                return True
            # The first admin needs a chat in which to send the code, and an approver one to vote.
            return invitation.private and (
                self.access_gate.claim_code is not None
                or members.is_named(tx, person, self._engine.guard.approvers)
            )

        def ask_admins(work: UnitOfWork) -> None:
            if inbox.mark_seen(work, address, invitation.id):
                self.access_gate.ask_admins(person, address, work)

        if self.group_lookup.groups:
            await self.group_lookup.for_access(invitation.user, fresh=False)
        if await self._engine.read(is_welcome):
            return True
        has_asked = partial(inbox.has_seen, address=address, message_id=invitation.id)
        if invitation.private and not await self._engine.read(has_asked):
            with use_language(self.language):
                await self._engine.write_with_retry(ask_admins)
        return False

    async def notify(self, address: Address, user: str, text: str, key: str) -> None:
        def job(work: UnitOfWork) -> None:
            has_access = work.people.role(work.tx, self._channel.name, user) is not None
            may_be_operator = address.private and self.access_gate.claim_code is not None
            if (has_access or may_be_operator) and inbox.mark_seen(work, address, f"{key}/notice"):
                work.post(address, cards.escape(fix_surrogates(text)))

        async with self._handling_event():
            await self.sequencer.write(address.chat, job)

    # Clicks, deletions and moved groups

    async def click(self, click: Click) -> str:
        """Store a button click, and return a short confirmation or error to show."""
        if click.address is None:
            return await self._take_click(click)
        has_seen = partial(inbox.has_seen, address=click.address, message_id=click.id)
        if not await self._engine.read(has_seen):
            line = await self._take_click(click)
            # A click that counted has been answered in its own transaction. A refusal has not.
            await self._engine.write_with_retry(lambda work: self._answer_click(work, click, line))
        return ""

    def _answer_click(self, work: UnitOfWork, click: Click, line: str) -> str:
        """If the click is an event in a chat, record it and post the line there, but only once."""
        if click.address and inbox.mark_seen(work, click.address, click.id) and line:
            to_whom = "" if click.address.private else f"{self._person(click).name}: "
            work.post(click.address, cards.escape(to_whom + line))
        return line

    async def _take_click(self, click: Click) -> str:
        data = fix_surrogates(click.data)
        button, _, code = data.partition(":")
        avoids_repeats = self._channel.abilities.answers_clicks_with_messages

        def job(work: UnitOfWork) -> str:
            return self._answer_click(work, click, act(work))

        def act(work: UnitOfWork) -> str:
            # A rule may name an approver who is not allowed to chat.
            role = work.people.role(work.tx, self._channel.name, click.user) or "member"
            person = self._person(click, role)
            if button == progress.STOP:  # The run itself tells the chat who stopped it.
                progress_messages.stop(work, code, person)
                return "" if avoids_repeats else tr("Stopped") + tr(".")
            if button in pairing.BUTTONS:
                accept = pairing.BUTTONS[button]
                pairing.settle(work, person, code, accept=accept)
                return tr("Let in.") if accept else tr("Refused.")
            if button == continuation.BUTTON:
                continuation.continue_run(work, person, code)
                return "" if avoids_repeats else tr("Going on.")
            decision = decisions.decide_by_button(work, data, person)
            if avoids_repeats and decision.status != "pending" and decision.asker.id == person.id:
                return ""  # The card that the asker has just pressed now shows the outcome.
            return cards.vote_confirmation(decision)

        with use_language(self.language), urgently():
            knows_groups = True
            try:
                knows_groups = await self.group_lookup.for_vote(click.user, code.partition(":")[0])
                if button == cards.EDIT:
                    return await self._editor.begin(await self._presser(click), code, click)
                if button == progress.STOP:
                    return await self._engine.write(job)
                return await self._engine.vote(self._person(click), data, job)
            except RowLocked:
                return tr("That request is busy, so nothing was decided. Please press again.")
            except StoreUnavailable:
                raise
            except Refused as refusal:
                if isinstance(refusal, Forbidden) and not knows_groups:
                    return tr("Your groups could not be looked up, so nothing was decided.")
                return translate(str(refusal))
            except Exception as error:
                await self.unreadable(error)
                return tr("A fault in Sayso kept that from counting. Please try again.")

    async def submit(self, form: FilledForm) -> FormResult:
        """Store the edit that a form holds, or return why it was refused."""
        with use_language(self.language), urgently():
            try:
                await self.group_lookup.for_vote(form.user)
                return await self._editor.take_form(await self._presser(form), form)
            except StoreUnavailable:
                raise
            except Exception as error:
                await self.unreadable(error)
                fault = tr("A fault in Sayso kept that from counting. Please try again.")
                return FormResult(False, fault)

    async def _presser(self, event: Click | FilledForm) -> Person:
        """Return who pressed a button. A rule may name an approver who is not allowed to chat."""
        people, channel = self._engine.config.people, self._channel.name
        role = await self._engine.read(lambda tx: people.role(tx, channel, event.user))
        return self._person(event, role or "member")

    async def deleted(self, chat: str, message_id: str) -> None:
        async with self._handling_event():
            await self.sequencer.store(chat, Deletion(message_id))

    async def moved(self, chat: str, new_chat: str) -> None:
        # Messages under the new id wait for the move, so that they find the group's session.
        async with self._handling_event(), self._lock(Address(self._channel.name, new_chat)):
            await self.sequencer.store(chat, Move(new_chat))

    def _handle_event(self, work: UnitOfWork, chat: str, event: ChatEvent) -> None:
        """Handle a live event, in the transaction that the sequencer has started for it."""
        match event:
            case NewMessage(incoming, thread):
                self._handle_message(work, incoming, thread, None)
            case Deletion(message_id):
                inbox.delete_message(work, Address(self._channel.name, chat), message_id)
            case Move(new_chat):
                move_chat(work, self._channel.name, chat, new_chat)

    # Failures

    @asynccontextmanager
    async def _handling_event(self) -> AsyncIterator[None]:
        """Set an event's language and priority, and keep its failure from blocking other events.

        Only a failure of the store stops the later events, which must not overtake this one.
        """
        try:
            with use_language(self.language), urgently():
                try:
                    yield
                except StoreUnavailable:
                    raise
                except Exception as error:
                    await self.unreadable(error)
        except StoreUnavailable as error:
            self.sequencer.halt(error)
            raise

    async def unreadable(self, error: Exception) -> None:
        """List an event that could not be handled as a dead letter, for an admin."""
        with use_language(self.language):
            await dead_letters.report_event(self._engine, self._channel.name, error)

    async def _report_deferred(self, event: ChatEvent | None, error: Exception) -> None:
        if isinstance(event, NewMessage):
            await self._report_message(event.incoming, None, error)
        else:
            await self.unreadable(error)

    async def _report_message(
        self, incoming: Incoming, source: ChatCursor | None, error: Exception
    ) -> None:
        address = incoming.address
        log.error("Message %s in %s is set aside", incoming.id, address.key, exc_info=error)
        dead_letters.show_in_health(self._engine.node, self._channel.name, error)
        job = partial(self._dead_letter, incoming, source, error)
        await self.sequencer.write(address.chat, job)

    def _dead_letter(
        self, incoming: Incoming, source: ChatCursor | None, error: Exception, work: UnitOfWork
    ) -> None:
        """List a failed message for an admin, tell its sender, and move the cursor past it."""
        address = incoming.address
        is_new = inbox.mark_seen(work, address, incoming.id)
        edited = incoming.edited_at is not None
        if edited and (run := inbox.unanswered_run(work, address, incoming.id)):
            edits.withdraw(work, run, edits.EDITED)  # The run must not go on with the old text.
        elif not is_new:
            return
        role = self._role(work.tx, incoming)
        accepted = role is not None and self._is_for_us(work.tx, incoming, role)
        if is_new and accepted:
            work.post(address, dead_letters.apology())
        reason = f"Message {incoming.id} could not be handled: {dead_letters.describe(error)}."
        outbox.add_dead_letter(work, address, dead_letters.apology(), reason)
        if incoming.pieces:
            multipart.record_pieces(work, incoming)
        self.catch_up.move_cursors(work, incoming, accepted=accepted, source=source)
