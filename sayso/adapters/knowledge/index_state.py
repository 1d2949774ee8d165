"""Index state that nodes share through the store: statistics, and each document's writer."""

from typing import NamedTuple

from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.ports.store import Between, Tx, get_preference, put_preference


class IndexStats(NamedTuple):
    changes: int  # A version counter, which only increases.
    size: int  # The number of passages.


def get_stats(tx: Tx, agent_id: int) -> IndexStats:
    if found := get_preference(tx, f"knowledge/{agent_id}"):
        return IndexStats(*map(int, found.split()))
    return IndexStats(
        0, sum(d.passages for d in tx.documents.find(agent_id=agent_id, current=True))
    )


def all_stats(tx: Tx) -> dict[int, IndexStats]:
    """Return the stored statistics by agent id. A knowledge base has them once it has changed."""
    found = tx.preferences.find(tenant=DEFAULT_TENANT, name=Between("knowledge/", "knowledge/:"))
    return {int(p.name.partition("/")[2]): IndexStats(*map(int, p.value.split())) for p in found}


def set_stats(tx: Tx, agent_id: int, new: IndexStats) -> None:
    put_preference(tx, f"knowledge/{agent_id}", f"{new.changes} {new.size}")


def get_writer(tx: Tx, document_id: int) -> str | None:
    """Return the id of the node that is writing this document, or None once it is complete."""
    return get_preference(tx, f"writing/{document_id}")


def set_writer(tx: Tx, document_id: int, node: str | None) -> None:
    put_preference(tx, f"writing/{document_id}", node)
