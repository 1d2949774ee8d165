"""Each person's connections to the services at which they sign in with their own account.

A connection belongs to one account in one tenant. Linked accounts do not share it, because an
admin can link any two accounts.
"""

from dataclasses import dataclass
from functools import partial

from sayso.runtime.approvals import connect_links
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import PersonalSecret
from sayso.runtime.core.values import Person
from sayso.runtime.ports.personal import CONNECTED
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import Configuration, UnitOfWork


@dataclass(frozen=True, slots=True)
class Connection:
    """The state of one person's account at one service."""

    service: str
    host: str
    connected_at: float | None  # None if they are not connected.
    link: str | None  # The Connect link, while one of their runs waits for a sign-in.


def list_for(tx: Tx, person: Person, config: Configuration) -> list[Connection]:
    """List the person's services, including any that has left the settings and still has tokens."""
    held = {row.service: row.created_at for row in _tokens(tx, person.tenant, person.id)}
    hosts = {service.name: service.host for service in config.tools.services_for(person.tenant)}
    waiting = {d.service: d for d in connect_links.awaited(tx, person) if d.service in hosts}
    return [
        Connection(
            name,
            hosts.get(name, ""),
            held.get(name),
            connect_links.link(config, waiting[name]) if name in waiting else None,
        )
        for name in sorted(hosts.keys() | held.keys())
    ]


def end(work: UnitOfWork, person: Person, service: str) -> None:
    """Delete the person's tokens for a service. Its tools stay listed, and ask for a sign-in."""
    own = {"tenant": person.tenant, "person_id": person.id, "service": service, "kind": CONNECTED}
    if (tokens := work.tx.personal_secrets.lock(**own)) is None:
        raise NotFound(Text("You are not connected to {service}.", service=service[:80]))
    work.tx.personal_secrets.delete(**own)
    work.audit("disconnected", person, service=service)
    _revoke(work, tokens, tell=True)


def remove_all_of(work: UnitOfWork, tenant: str, person_id: str) -> None:
    """Delete every personal secret of someone who is removed or erased."""
    for tokens in _tokens(work.tx, tenant, person_id):
        _revoke(work, tokens, tell=False)
    work.tx.personal_secrets.delete(tenant=tenant, person_id=person_id)


def _tokens(tx: Tx, tenant: str, person_id: str) -> list[PersonalSecret]:
    return tx.personal_secrets.find(tenant=tenant, person_id=person_id, kind=CONNECTED)


def _revoke(work: UnitOfWork, tokens: PersonalSecret, *, tell: bool) -> None:
    if service := work.config.tools.personal.get(tokens.service):
        work.tx.after_commit(partial(service.revoke, tokens, tell=tell))
