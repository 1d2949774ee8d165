"""The link with which the asker of a "connect" decision signs in to a service.

A link is the decision's id with a signature, so nothing more is stored for it. It works only while
the decision is pending, and a finished sign-in settles the decision. Opening it changes nothing,
which makes a chat's link preview harmless.
"""

import hmac

from sayso.runtime.approvals import cards, private_messages
from sayso.runtime.core import clock
from sayso.runtime.core.encryption import SECRET_SLOT
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.records import Decision, OutboxMessage
from sayso.runtime.core.values import Person
from sayso.runtime.ports.personal import PersonalService
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.unit_of_work import Configuration, UnitOfWork

PATH = "/connect"
_SLOT = f"{SECRET_SLOT}connect-"


def link(config: Configuration, decision: Decision) -> str:
    """Return the decision's link. Give it to the asker and to nobody else."""
    return f"{service_of(config, decision).gateway_url}{PATH}/{_token(config, decision)}"


def service_of(config: Configuration, decision: Decision) -> PersonalService:
    service = config.tools.personal.get(decision.service or "")
    if service is None or decision.tenant not in service.tenants:
        raise NotFound(Text("{service} is no longer in the settings.", service=decision.service))
    return service


def find(tx: Tx, config: Configuration, token: str) -> Decision:
    """Return the pending decision that a link's last part stands for."""
    decision_id = token.partition("-")[0]
    found = _pending(tx, id=decision_id) if decision_id.isalnum() else []
    if not (found and hmac.compare_digest(token.encode(), _token(config, found[0]).encode())):
        raise NotFound(
            "This link has been used, or has expired. Ask the agent again for a new one."
        )
    return found[0]


def awaited(tx: Tx, person: Person) -> list[Decision]:
    """Return the pending decisions that wait for this person to sign in, oldest first."""
    return [d for d in _pending(tx, tenant=person.tenant) if d.asker.id == person.id]


def send(work: UnitOfWork, decision: Decision) -> None:
    """Send the link in a direct message, if the asker has a direct chat."""
    if (address := private_messages.direct_address(decision.asker)) is None:
        return
    with work.language_of(address):
        text = tr(
            "Open this link to connect your account at {service}. It works once. Do not pass it "
            "on: whoever signs in with it is connected as you.",
            service=cards.escape(decision.service or ""),
        )
    text += f"\n\n<{link(work.config, decision)}>"
    private_messages.post(work, address, text, _SLOT + decision.id, lasting=True)


def withdraw(work: UnitOfWork, decision: Decision) -> None:
    """Replace the link in the asker's direct chat, now that its decision is settled."""
    if (sent := work.tx.outbox.lock(slot=_SLOT + decision.id)) is None:
        return
    if sent.status == "dead":
        work.tx.outbox.delete(id=sent.id)
        return
    service = cards.escape(decision.service or "")
    with work.language_of(sent.address):
        if decision.status == "approved":
            text = tr("Your account at {service} is connected.", service=service)
        else:
            text = tr("The link for {service} no longer works.", service=service)
    private_messages.post(work, sent.address, text, sent.slot, lasting=False)


def report_undelivered(work: UnitOfWork, message: OutboxMessage) -> None:
    """If this undeliverable message held a link, tell the chat that asked, without the link."""
    if not message.slot.startswith(_SLOT):
        return
    for decision in _pending(work.tx, id=message.slot.removeprefix(_SLOT)):
        for address in (address for address in decision.cards if not address.private):
            with work.language_of(address):
                text = tr(
                    "⚠️ I cannot send {name} a direct message. To get the link, send me "
                    "`/connections` in a direct message.",
                    name=cards.escape(decision.asker.name),
                )
            work.post(address, text, session_id=decision.session_id)


def _pending(tx: Tx, **where: str) -> list[Decision]:
    still_open = {"status": "pending", "expires_at": Above(clock.now())}
    return tx.decisions.find(order="created_at", limit=None, kind="connect", **still_open, **where)


def _token(config: Configuration, decision: Decision) -> str:
    # A restore changes the edition, so that a link which was used since the backup stays used.
    signature = config.cipher.sign(f"connect {decision.id} {decision.edition}")
    return f"{decision.id}-{signature}"
