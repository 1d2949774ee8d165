"""What a channel could not handle. It is set aside for an admin, and everything else goes on."""

from sayso.channels.port import ChannelError
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.records import OutboxMessage
from sayso.runtime.core.values import DEFAULT_TENANT, Address, new_id
from sayso.runtime.node.local import LocalNode
from sayso.runtime.unit_of_work import UnitOfWork

HEALTH_SECONDS = 3600  # Health names the latest failure for this long.
MAX_SET_ASIDE = 100  # For one chat. A fault that keeps coming back must not fill the disk.


def describe(error: Exception) -> str:
    """Of an unforeseen error only the type, because its text may quote a person or a token."""
    if isinstance(error, ChannelError | StoreUnavailable):
        return str(error) or repr(error)
    return f"Sayso failed with {type(error).__name__}; its log has the details"


def set_aside(work: UnitOfWork, address: Address, text: str, reason: str) -> None:
    """List a failure among the undeliverable messages, where an admin sees it.

    `text` is what the chat gets if an admin chooses to send it. It holds no person's words, so
    erasing a person need not find it.
    """
    if work.tx.outbox.count(status="dead", lane=address.key) >= MAX_SET_ASIDE:
        return
    post = OutboxMessage(
        tenant=DEFAULT_TENANT,
        slot=new_id(),
        session_id=None,
        lane=address.key,
        address=address,
        text=text,
        status="dead",
        error=work.secrets.mask(reason),
        created_at=work.now,
    )
    work.tx.outbox.add(post)


def show_in_health(node: LocalNode, channel: str, error: Exception) -> None:
    """The channel goes on working, so this does not make the node unready."""
    node.faults.report(f"a message on {channel}", error, HEALTH_SECONDS)
