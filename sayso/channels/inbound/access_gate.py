"""What a stranger meets: the code that makes the first admin, and pairing."""

import logging
import time
from functools import partial

from sayso.channels.port import Incoming
from sayso.runtime.admin import pairing
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.records import Member
from sayso.runtime.core.values import Json, Person
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

STRANGER_SECONDS, MAX_STRANGERS = 60, 200  # Each is told once a minute; so many in a minute.


class AccessGate:
    def __init__(self, channel: str, known: identity.People) -> None:
        self.claim_code: str | None = None  # Makes the first admin, on a channel that has none.
        self._channel, self._known = channel, known
        self._told: dict[str, tuple[float, str]] = {}  # When, and in answer to which message.

    def arm(self, tx: Tx) -> None:
        self.claim_code = None if self._known.admins(tx, self._channel) else pairing.new_code(12)

    def claims(self, incoming: Incoming) -> bool:
        code = self.claim_code
        return code is not None and incoming.address.private and code in incoming.text.upper()

    def make_admin(self, person: Person, incoming: Incoming, work: UnitOfWork) -> None:
        identity.lock_membership(work.tx, person.tenant)
        if self._known.admins(work.tx, self._channel):
            work.post(incoming.address, tr("That code has been used."))
            return
        where: Json = {"tenant": person.tenant, "channel": person.channel, "user": person.user}
        work.tx.members.put(Member(role="admin", **where))
        pairing.withdraw(work, person.tenant, person.id)
        work.audit("admin_claimed", person)
        work.tx.after_commit(partial(setattr, self, "claim_code", None))
        work.post(
            incoming.address, tr("You are now this bot's admin. Say something, or try `/help`.")
        )
        log.info("%s is now an admin", person.id)

    def turn_away(self, person: Person, incoming: Incoming, work: UnitOfWork) -> None:
        now = time.monotonic()
        self._told = {k: told for k, told in self._told.items() if now - told[0] < STRANGER_SECONDS}
        who = f"{incoming.user}/{incoming.address.chat}"
        if who not in self._told and len(self._told) >= MAX_STRANGERS:
            return
        # Noted before the commit, which a burst shares. The same message again was not stored.
        if self._told.setdefault(who, (now, incoming.id))[1] != incoming.id:
            return
        if identity.removed(work.tx, person.tenant, person.id):
            work.post(incoming.address, tr("You no longer have access. An admin can give it back."))
            return
        text = pairing.request(work, person, incoming.address)
        if self.claim_code:
            text += tr(
                " If you are the operator, send me the code printed at my start, in private."
            )
        work.post(incoming.address, text)
