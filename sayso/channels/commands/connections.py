"""`/connections`, with which people list and end the connections to their own accounts."""

from sayso.channels.commands.command import Command
from sayso.runtime.approvals import private_messages
from sayso.runtime.approvals.cards import escape
from sayso.runtime.core.encryption import SECRET_SLOT
from sayso.runtime.core.errors import Conflict, Invalid
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.values import iso_time, new_id
from sayso.runtime.runs import connections
from sayso.runtime.unit_of_work import UnitOfWork


def list_or_end(work: UnitOfWork, command: Command) -> str:
    match command.arguments.replace("`", "").split():
        case [verb, service] if verb.lower() in ("end", "delete", "revoke"):
            connections.end(work, command.sender, service)
            return tr("Disconnected from {service}.", service=escape(service))
        case [_, *_]:
            raise Invalid("Use /connections or /connections end NAME.")
    if not command.address.private:
        raise Conflict(
            Text(
                "Send /{command} in a direct message, where nobody else can read it.",
                command=command.name,
            )
        )
    if not (found := connections.list_for(work.tx, command.sender, work.config)):
        return tr("No service here uses personal accounts.")
    for waiting in (connection for connection in found if connection.link):
        text = f"{escape(waiting.service)}: <{waiting.link}>"
        private_messages.post(work, command.address, text, SECRET_SLOT + new_id(), lasting=False)
    lines = [f"- `{connection.service}` {_state(connection)}" for connection in found]
    return "\n".join([*lines, "", tr("`/connections end NAME` ends one.")])


def _state(connection: connections.Connection) -> str:
    if connection.link:
        return tr("waits for you to sign in, with the link above")
    if connection.connected_at is None:
        return tr("is not connected. You get a link when the agent first needs it")
    return tr("has been connected since {day}", day=iso_time(connection.connected_at)[:10])
