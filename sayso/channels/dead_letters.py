"""Reports the events and messages that a channel could not handle, while the channel goes on."""

import logging

from sayso.channels.port import ChannelError
from sayso.runtime.chats import outbox
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.values import Address
from sayso.runtime.engine import Engine
from sayso.runtime.node.local import LocalNode
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

HEALTH_SECONDS = 3600  # The health report names the latest failure for this long.


def describe(error: Exception) -> str:
    """Describe an error for an admin.

    An unexpected error is named only by its type, because its text may quote a person or a token.
    """
    if isinstance(error, ChannelError | StoreUnavailable):
        return str(error) or repr(error)
    return f"Sayso failed with {type(error).__name__}; its log has the details"


def apology() -> str:
    return tr("⚠️ A fault in Sayso kept me from handling a message here. Please send it again.")


def show_in_health(node: LocalNode, channel: str, error: Exception) -> None:
    """Add the error to the health report. The node stays ready, since the channel still works."""
    node.faults.report(f"a message on {channel}", error, HEALTH_SECONDS)


async def report_event(engine: Engine, channel: str, error: Exception) -> None:
    """Dead-letter an event that has no message to answer, such as one that could not be parsed."""
    log.error("%s: an event is set aside", channel, exc_info=error)
    show_in_health(engine.node, channel, error)
    reason = f"An event could not be handled: {describe(error)}."

    def job(work: UnitOfWork) -> None:
        outbox.add_dead_letter(work, Address(channel, ""), apology(), reason)

    await engine.write(job)
