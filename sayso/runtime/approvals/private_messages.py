"""Messages for one person alone, which are stored encrypted and never reach a model or a group.

Someone on a chat platform gets a direct message through the outbox. Someone who uses a token or
the console has no such chat, so the message is kept for them to fetch.
"""

from sayso.runtime.approvals import cards
from sayso.runtime.core import clock
from sayso.runtime.core.encryption import SECRET_SLOT, Cipher
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.records import OutboxMessage, PersonalSecret
from sayso.runtime.core.safe_text import PRIVATE_MARK, disarm_fake_cards
from sayso.runtime.core.values import WEB, Address, Json, Person, iso_time, new_id
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.unit_of_work import UnitOfWork

# A longer text could be split into several messages, and only the first would carry the mark.
MAX_CHARACTERS = 900
KEPT_SECONDS = 7 * 86_400
MAX_KEPT = 50
_KIND = "message"
_RUN_SLOT = f"{SECRET_SLOT}run-"


def direct_address(person: Person) -> Address | None:
    """Return the person's direct chat, or None if they use a token or the console."""
    return None if person.channel == WEB else Address(person.channel, person.user, private=True)


def post(work: UnitOfWork, address: Address, markdown: str, slot: str, *, lasting: bool) -> None:
    """Put an encrypted message in the outbox. `slot` must start with `SECRET_SLOT`."""
    text = work.secrets.mask(f"{PRIVATE_MARK} {disarm_fake_cards(markdown)}")
    work.post(address, work.config.cipher.encrypt(text), slot=slot, lasting=lasting, card=True)


def send(work: UnitOfWork, person: Person, text: str, run_id: str = "") -> None:
    """Send plain text to a person. If it cannot be delivered, the chat of `run_id` is told."""
    if address := direct_address(person):
        literal = "\n".join(map(cards.escape, text.splitlines()))
        post(work, address, literal, f"{_RUN_SLOT}{run_id}-{new_id()}", lasting=False)
        return
    if identity.is_removed(work.tx, person.tenant, person.id):
        return
    rows, own = work.tx.personal_secrets, _own(person)
    if older := rows.pluck("key", order="-key", **own)[MAX_KEPT - 1 :]:
        rows.delete(key=tuple(older), **own)
    value, expires_at = work.config.cipher.encrypt(text), work.now + KEPT_SECONDS
    rows.add(
        PersonalSecret(**own, key=new_id(), value=value, created_at=work.now, expires_at=expires_at)
    )


def report_undelivered(work: UnitOfWork, message: OutboxMessage) -> None:
    """If this undeliverable message was a tool's private one, say so in the chat that asked."""
    run_id = message.slot.removeprefix(_RUN_SLOT).partition("-")[0]
    run = work.tx.runs.get(id=run_id) if message.slot.startswith(_RUN_SLOT) else None
    if run and run.address and not run.address.private:
        with work.language_of(run.address):
            text = tr(
                "⚠️ I have a private message for {name}, but cannot send them a direct message. "
                "Once they have written to me directly, an admin can send it again.",
                name=cards.escape(run.sender.name),
            )
        work.post(run.address, text, session_id=run.session_id)


def kept_for(tx: Tx, person: Person, cipher: Cipher) -> list[Json]:
    """Return the messages that are kept for a person, newest first."""
    found = tx.personal_secrets.find(order="-key", expires_at=Above(clock.now()), **_own(person))
    return [
        {"id": row.key, "text": cipher.decrypt(row.value), "createdAt": iso_time(row.created_at)}
        for row in found
    ]


def delete(work: UnitOfWork, person: Person, message_id: str) -> None:
    if not work.tx.personal_secrets.delete(key=message_id, **_own(person)):
        raise NotFound("There is no such private message.")


def _own(person: Person) -> Json:
    return {"tenant": person.tenant, "person_id": person.id, "service": "", "kind": _KIND}
