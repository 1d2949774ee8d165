"""Decides when the bot stays out of a group's message, and keeps the reason for admins."""

from sayso.channels import addressing, commands
from sayso.channels.caches import BoundedCache
from sayso.channels.inbound.catchup import posted_in
from sayso.channels.port import Incoming
from sayso.runtime.chats import conversations, cursors, unanswered
from sayso.runtime.core.records import Silence
from sayso.runtime.core.values import Address, Role
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import Configuration, UnitOfWork


class Silences:
    def __init__(self, channel: str, config: Configuration) -> None:
        self._config, self._log = config, unanswered.Log(channel)
        # The keys of the threads in which the bot has stayed out of a message since its last turn.
        self._gaps: BoundedCache[bool] = BoundedCache()

    def prepare(self, tx: Tx) -> None:
        for row in self._log.load(tx):
            if row.thread and row.reason in ("for_others", "mentions_only"):
                self._gaps[Address(row.channel, row.chat, row.thread).key] = True

    def reason(self, tx: Tx, incoming: Incoming, role: Role | None) -> Silence | None:
        """Return why the message is not for the bot, or None if it is."""
        if incoming.addressed and not incoming.unmentioned:
            return None
        command = commands.command_name(incoming)
        if not incoming.addressed:
            if incoming.opens_thread:
                return "not_addressed"
            # A command needs no mention where the bot already takes part.
            takes_part = (
                conversations.has_session if command in commands.MENU else cursors.is_own_thread
            )
            if not takes_part(tx, incoming.address):
                return "not_addressed"
            if role is None:
                return "no_access"
        if command:
            return None
        if self._config.people.chat_profile(incoming.address).mentions_only:
            return "mentions_only"
        if incoming.for_others:
            return "for_others"
        is_only_text = not (incoming.files or incoming.shared)
        return "thanks" if is_only_text and addressing.is_mere_thanks(incoming.text) else None

    def record(self, work: UnitOfWork, incoming: Incoming, reason: Silence) -> None:
        place, user, sent_at = posted_in(incoming), incoming.user, incoming.sent_at
        self._log.add(work, place, incoming.id, user=user, sent_at=sent_at, reason=reason)

    def note_gap(self, incoming: Incoming) -> None:
        """Note a thread's message that the agent may not get, so that the next turn quotes it.

        This is not left to `record`, because the next message may arrive before that commit.
        """
        if (not incoming.addressed or incoming.unmentioned) and (
            incoming.for_others or self._config.people.chat_profile(incoming.address).mentions_only
        ):
            self._gaps[incoming.address.key] = True

    def has_gap(self, address: Address) -> bool:
        return address.key in self._gaps

    def close_gap(self, address: Address) -> None:
        self._gaps.pop(address.key, None)
