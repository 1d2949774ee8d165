"""The tenant and ownership rules, as conditions for queries that read many rows.

An admin sees all rows of their tenant. Anyone else sees only their own rows, and only those of the
agents that their token names, if it names any.

Commands need the same rules for a single record, so those checks are in the layers below:
`identity.can_see_session`, `voters.may_see` for a decision and `access.may_use` for an agent.
"""

from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.values import Json, Person
from sayso.runtime.people.access import agent_filter, tenant_filter
from sayso.runtime.people.identity import accounts
from sayso.runtime.ports.store import Tx


def own_tenant(viewer: Person) -> Json:
    """Match the rows of the tenant that the viewer is acting in, even for the operator."""
    return {"tenant": viewer.tenant}


def own_sessions(viewer: Person) -> Json:
    """Match the sessions that the viewer owns, even for an admin."""
    return own_tenant(viewer) | {"owner": viewer.id} | agent_filter(viewer)


def sessions(viewer: Person) -> Json:
    return _owned(viewer, "owner") | agent_filter(viewer)


def runs(tx: Tx, viewer: Person) -> Json:
    where = _owned(viewer, "sender_id")
    if viewer.agents is not None:  # A run's row does not name its agent, but its session's does.
        where["session_id"] = tuple(tx.sessions.distinct("id", **sessions(viewer)))
    return where


def spending(tx: Tx, viewer: Person) -> Json:
    """Match the usage counters. A person's own counters include those of their linked accounts."""
    if viewer.role == "admin":
        return own_tenant(viewer)
    return own_tenant(viewer) | {"holder": accounts(tx, viewer.tenant, viewer.id)}


def audit_entries(viewer: Person) -> Json:
    """Match the audit entries. The operator sees those of all tenants."""
    require_audit_reader(viewer)
    return tenant_filter(viewer)


def require_audit_reader(viewer: Person) -> None:
    if viewer.role != "admin":
        raise Forbidden("Only an admin can read the audit log.")


def require_audit_verifier(viewer: Person) -> None:
    if not viewer.hosts:
        raise Forbidden("All tenants share the chain, so only the default one's admins may.")


def _owned(viewer: Person, owner_field: str) -> Json:
    if viewer.role == "admin":
        return own_tenant(viewer)
    return own_tenant(viewer) | {owner_field: viewer.id}
