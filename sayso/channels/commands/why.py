"""`/why`: tells an admin why the bot did not answer recent messages."""

from datetime import UTC, datetime

from sayso.channels.commands.command import Command
from sayso.runtime.chats import unanswered
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import tr, translate
from sayso.runtime.core.records import Unanswered
from sayso.runtime.unit_of_work import UnitOfWork

MAX_LINES = 10


def explain(work: UnitOfWork, command: Command) -> str:
    """List this group's unanswered messages or, in a direct message, those of the whole channel."""
    address, reply = command.address, command.incoming.reply_to
    if len(words := command.arguments.replace("`", "").split()) > 1:
        raise Invalid("Use /why alone, or with the id of a person or a chat.")
    scope = address.channel if address.private else f"{address.channel}:{address.chat}"
    rows = unanswered.latest(work.tx, command.sender, 2 * unanswered.ROWS, scope)
    if words:
        wanted = f"{address.channel}:{words[0].removeprefix(f'{address.channel}:')}"
        rows = [row for row in rows if wanted in (row.person_id, f"{row.channel}:{row.chat}")]
    elif reply and not reply.ours:
        rows = [row for row in rows if row.message_id == reply.id]
    lines = [_describe(row, with_chat=address.private) for row in rows[:MAX_LINES]]
    others = tr(
        "A message that is not listed may be waiting, which `/status` shows. Or it never reached "
        "me: a bot wrote it, I am not in that chat, or the platform hides it from bots."
    )
    return "\n".join([*(lines or [tr("I know of no unanswered message here.")]), "", others])


def _describe(row: Unanswered, *, with_chat: bool) -> str:
    when = f"{datetime.fromtimestamp(row.sent_at, UTC):%Y-%m-%d %H:%M:%S} UTC"
    chat = f"{row.channel}:{row.chat}"
    where = f" → `{chat}`" if with_chat and chat != row.person_id else ""
    return f"- {when} `{row.person_id}`{where}: {translate(unanswered.explain(row.reason))}"
