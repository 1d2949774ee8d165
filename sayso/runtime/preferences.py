"""Named values that the gateway as a whole keeps in the store."""

from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Preference
from sayso.runtime.values import DEFAULT_TENANT


def get(tx: Tx, name: str) -> str | None:
    found = tx.preferences.get(tenant=DEFAULT_TENANT, name=name)
    return found.value if found else None


def put(tx: Tx, name: str, value: str | None) -> None:
    """None deletes it."""
    if value:
        tx.preferences.put(Preference(tenant=DEFAULT_TENANT, name=name, value=value))
    else:
        tx.preferences.delete(tenant=DEFAULT_TENANT, name=name)
