"""The chat's side of alerts: other bots' messages that start runs, and replies to an alert."""

from collections.abc import Sequence
from dataclasses import replace

from sayso.channels import quotes
from sayso.channels.inbound.catchup import CatchUp
from sayso.channels.port import Channel, Incoming
from sayso.runtime.chats import conversations, inbox
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.records import ChatCursor
from sayso.runtime.core.values import Address, fix_surrogates
from sayso.runtime.ports.store import Tx
from sayso.runtime.schedules import triggers
from sayso.runtime.schedules.triggers import Trigger
from sayso.runtime.unit_of_work import UnitOfWork


class BotMessages:
    """Passes other bots' messages to the triggers that name them. Such text is never a command."""

    def __init__(self, channel: Channel, catch_up: CatchUp) -> None:
        self._channel, self._catch_up = channel, catch_up
        self._triggers: dict[tuple[str, str], Trigger] = {}

    def listen_for(self, own: Sequence[Trigger]) -> None:
        """Set the channel's triggers, before it connects."""
        self._triggers = {(trigger.chat, trigger.bot): trigger for trigger in own}
        self._channel.heard_bots = frozenset(self._triggers)

    def handle(self, work: UnitOfWork, incoming: Incoming, source: ChatCursor | None) -> None:
        """Act on a bot's message, and move its chat's cursor."""
        trigger = self._triggers.get((incoming.address.chat, incoming.user))
        thread, is_answered = self._thread(incoming), False
        is_live_edit = incoming.edited_at is not None and source is None
        if trigger and thread and not is_live_edit and inbox.mark_seen(work, thread, incoming.id):
            text = fix_surrogates(quotes.with_shared(incoming.text, incoming.shared))
            try:
                is_answered = triggers.fire(work, trigger, thread, text, incoming.sent_at)
            except Refused as refusal:
                work.undo()
                inbox.mark_seen(work, thread, incoming.id)
                triggers.report(work, trigger, thread, refusal)
        self._catch_up.move_cursors(work, incoming, accepted=is_answered, source=source)

    def _thread(self, incoming: Incoming) -> Address | None:
        """Return the thread that the message starts. A reply, perhaps to us, starts none."""
        if incoming.reply_to:
            return None
        if incoming.opens_thread:
            return incoming.address
        return self._channel.thread_under(incoming.address, incoming.id)


def route_reply(tx: Tx, channel: Channel, incoming: Incoming) -> Incoming:
    """Address a reply to an alert to the alert's conversation, where replies form its thread."""
    if (reply := incoming.reply_to) is None or incoming.opens_thread:
        return incoming
    thread = channel.thread_under(incoming.address, reply.id)
    if thread and conversations.has_session(tx, thread):
        return replace(incoming, address=thread)
    return incoming
