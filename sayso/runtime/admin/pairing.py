"""Pairing: a stranger asks for access and gets a code, which an admin accepts or refuses."""

import secrets

from sayso.runtime.admin import membership
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.records import Pairing
from sayso.runtime.core.safe_text import CARD_MARK
from sayso.runtime.core.values import Address, Button, Person
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Below, Tx
from sayso.runtime.unit_of_work import UnitOfWork

OPEN_SECONDS, REFUSED_SECONDS = 3600, 86_400
MAX_OPEN = 20  # For each channel.
BUTTONS = {"pair": True, "unpair": False}  # Each button's data prefix, and whether it accepts.
_ALPHABET = "ABCDEFGHJKMNPQRSTVWXYZ23456789"


def new_code(length: int) -> str:
    return "".join(secrets.choice(_ALPHABET) for _ in range(length))


def request(work: UnitOfWork, person: Person, address: Address) -> str:
    """Open or find a stranger's request, and return the reply. The code is a name, not a secret."""
    rows, opening = work.tx.pairings, tr("I only talk with people on my list. ")
    if (pairing := rows.get(tenant=person.tenant, person_id=person.id)) is None:
        # Protects the limit, and one request per person.
        work.tx.lock(f"pairings/{person.channel}")
        pairing = rows.get(tenant=person.tenant, person_id=person.id)
    if pairing is None:
        if rows.count(channel=person.channel, refused=False) >= MAX_OPEN:
            return opening + tr(
                "Too many are asking just now. Give an admin your id: `{id}`.", id=person.id
            )
        admins = sorted(work.people.admins(work.tx, person.channel))
        pairing = Pairing(
            code=new_code(8),
            tenant=person.tenant,
            channel=person.channel,
            person=person,
            person_id=person.id,
            address=address,
            cards=tuple(Address(person.channel, admin, private=True) for admin in admins),
            expires_at=work.now + OPEN_SECONDS,
        )
        rows.add(pairing)
        work.tx.after_commit(work.node.deadline_changed.set)
        work.audit("pairing_asked", person, code=pairing.code)
        _show(work, pairing, None)
    if pairing.refused:
        return opening + tr("An admin has turned your request down.")
    return opening + tr(
        "Your pairing code is `{code}`, and your id is `{id}`. "
        "Within the hour, an admin can let you in with `sayso pair {code}`.",
        code=pairing.code,
        id=person.id,
    )


def waiting(tx: Tx, by: Person) -> list[Pairing]:
    membership.require_admin(by)
    found = tx.pairings.find(tenant=by.tenant, refused=False, order="expires_at")
    return [pairing for pairing in found if membership.manages_channel(by, pairing.channel)]


def settle(work: UnitOfWork, by: Person, code: str, *, accept: bool) -> Pairing:
    """Accept or refuse a pairing request."""
    wanted = code.strip("` ").upper()
    membership.require_admin(by)
    identity.lock_membership(work.tx, by.tenant)
    work.tx.pairings.lock(code=wanted)
    pairing = next((p for p in waiting(work.tx, by) if p.code == wanted), None)
    lapsed = pairing and identity.is_removed(work.tx, pairing.tenant, pairing.person_id)
    if pairing is None or pairing.expires_at <= work.now or lapsed:
        raise NotFound("No such pairing code is open. It may have expired or been used.")
    if accept:
        let_in(work, by, pairing.person_id)
    else:
        until = work.now + REFUSED_SECONDS
        work.tx.pairings.update({"code": pairing.code}, refused=True, expires_at=until)
        work.audit("pairing_refused", by, person=pairing.person_id)
        _show(work, pairing, Text("Refused by {name}", name=by.name))
    return pairing


def let_in(work: UnitOfWork, by: Person, person_id: str) -> None:
    """Give a person access, and close their pairing request if they have one."""
    membership.add(work, by, person_id)
    if pairing := work.tx.pairings.lock(tenant=by.tenant, person_id=person_id):
        member = {"tenant": by.tenant, "channel": pairing.channel, "user": pairing.person.user}
        work.tx.members.update(member, name=pairing.person.name)
        _close(work, pairing, Text("Let in by {name}", name=by.name))
        with work.language_of(pairing.address):
            text = tr("You have been let in. Send your message again, or `/help`.")
        work.post(pairing.address, text)


def withdraw(work: UnitOfWork, tenant: str, person_id: str) -> None:
    if pairing := work.tx.pairings.lock(tenant=tenant, person_id=person_id):
        _close(work, pairing, "Withdrawn")


def expire(work: UnitOfWork, code: str) -> None:
    if pairing := work.tx.pairings.lock(code=code, expires_at=Below(work.now)):
        _close(work, pairing, "Expired")


def _close(work: UnitOfWork, pairing: Pairing, outcome: str) -> None:
    work.tx.pairings.delete(code=pairing.code)
    if not pairing.refused:
        _show(work, pairing, outcome)


def _show(work: UnitOfWork, pairing: Pairing, outcome: str | None) -> None:
    code = pairing.code
    with work.language_of(pairing.address):  # Its cards are on the same channel.
        lines = [f"{CARD_MARK} **{tr('Pairing')}** · `{code}`"]
        lines += [tr("{name} asks to chat.", name=cards.name_with_id(pairing.person))]
        lines += [f"**{cards.escape(translate(outcome))}**"] if outcome else []
        buttons = [
            Button(tr("Let in"), f"pair:{code}", "primary"),
            Button(tr("Refuse"), f"unpair:{code}"),
        ]
    for number, address in enumerate(pairing.cards):
        slot, shown = f"pairing-{code}.{number}", [] if outcome else buttons
        work.post(address, "\n\n".join(lines), slot=slot, buttons=shown, card=True)
