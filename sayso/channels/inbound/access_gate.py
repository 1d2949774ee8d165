"""Answers people who have no access yet: the claim code that makes the first admin, and pairing."""

import logging
import time

from sayso.channels.port import Incoming
from sayso.runtime.admin import pairing
from sayso.runtime.chats import members
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.values import Address, Person
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import Configuration, UnitOfWork

log = logging.getLogger(__name__)

STRANGER_SECONDS = 60  # A stranger gets at most one answer in a chat within this time.
MAX_STRANGERS = 200  # At most this many strangers are answered within that time.


class AccessGate:
    def __init__(self, channel: str, config: Configuration) -> None:
        self.claim_code: str | None = None  # It is None if the channel has an admin.
        self._channel, self._config = channel, config
        # For each stranger and chat: when we answered, and the id of the message that we answered.
        self._answered: dict[str, tuple[float, str]] = {}

    def prepare(self, tx: Tx) -> None:
        """Make a claim code if the channel has no admin, unless it already has a code."""
        is_needed = self._config.people.needs_first_admin(tx, self._channel)
        self.claim_code = (self.claim_code or pairing.new_code(12)) if is_needed else None

    def has_claim_code(self, incoming: Incoming) -> bool:
        code = self.claim_code
        return code is not None and incoming.address.private and code in incoming.text.upper()

    def make_admin(self, person: Person, incoming: Incoming, work: UnitOfWork) -> None:
        if not members.add_first_admin(work, person):
            work.post(incoming.address, tr("That code has been used."))
            return
        pairing.withdraw(work, person.tenant, person.id)
        work.audit("admin_claimed", person)
        work.tx.after_commit(self._clear_claim_code)
        work.post(
            incoming.address, tr("You are now this bot's admin. Say something, or try `/help`.")
        )
        log.info("%s is now an admin", person.id)

    def _clear_claim_code(self) -> None:
        self.claim_code = None

    def answer_stranger(self, person: Person, incoming: Incoming, work: UnitOfWork) -> None:
        """Tell someone who has no access how to get it."""
        if not self._may_answer(incoming):
            return
        if identity.is_removed(work.tx, person.tenant, person.id):
            work.post(incoming.address, tr("You no longer have access. An admin can give it back."))
            return
        text = pairing.request(work, person, incoming.address)
        if self.claim_code:
            text += tr(
                " If you are the operator, send me the code printed at my start, in private."
            )
        work.post(incoming.address, text)

    def ask_admins(self, person: Person, address: Address, work: UnitOfWork) -> None:
        """Start a pairing for someone who cannot be answered until they are let in."""
        if not identity.is_removed(work.tx, person.tenant, person.id):
            pairing.request(work, person, address)

    def _may_answer(self, incoming: Incoming) -> bool:
        """Apply the rate limits on answers to strangers, and count this answer."""
        now = time.monotonic()
        self._answered = {
            key: (answered_at, message_id)
            for key, (answered_at, message_id) in self._answered.items()
            if now - answered_at < STRANGER_SECONDS
        }
        key = f"{incoming.user}/{incoming.address.chat}"
        if key not in self._answered and len(self._answered) >= MAX_STRANGERS:
            return False
        # The answer is counted before its commit, because a burst of messages shares that commit.
        # If the same message gets here again, that commit failed, so the message is answered.
        _, answered_id = self._answered.setdefault(key, (now, incoming.id))
        return answered_id == incoming.id
