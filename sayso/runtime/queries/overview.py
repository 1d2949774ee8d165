"""Queries about a whole tenant or gateway: the audit log, tenants and the nodes' load."""

from collections.abc import Iterable

from sayso.runtime.audit import reports
from sayso.runtime.core.records import AuditEntry
from sayso.runtime.core.states import WORKING
from sayso.runtime.core.values import OPERATOR, Person
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.queries import visibility


def audit_after(tx: Tx, viewer: Person, after: int, limit: int) -> list[AuditEntry]:
    """List the audit entries whose `seq` is above `after`, oldest first."""
    where = visibility.audit_entries(viewer)
    return tx.audit.find(order="seq", limit=limit, seq=Above(after), **where)


def verify_audit(tx: Tx, viewer: Person, earlier_head: str | None) -> str | None:
    """Verify the whole audit chain and return its head. Raises `Conflict` at the first fault."""
    visibility.require_audit_verifier(viewer)
    return reports.verify(reports.entries(tx), earlier_head)


def tenants(tx: Tx, viewer: Person) -> set[str]:
    """Return the tenants that the viewer can act in. Only the operator has more than one."""
    found = {viewer.tenant}
    if viewer == OPERATOR:
        found.update(tx.agents.distinct("tenant"), tx.tokens.distinct("tenant", kind="api"))
    return found


def working_runs(tx: Tx, viewer: Person, node_ids: Iterable[str]) -> dict[str, int]:
    """Count the runs that each node is working on.

    The counts cover all tenants, so only the default tenant's admins get any.
    """
    if not viewer.hosts:
        return {}
    return {node_id: tx.runs.count(status=WORKING, node=node_id) for node_id in node_ids}
