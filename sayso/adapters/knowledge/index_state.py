"""What nodes leave in the store for each other: how each base stands, and who is writing what."""

from typing import NamedTuple

from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.ports.store import Between, Tx, get_preference, put_preference


class IndexStats(NamedTuple):
    changes: int  # It only rises.
    size: int  # In passages.


def tally(tx: Tx, agent_id: int) -> IndexStats:
    if found := get_preference(tx, f"knowledge/{agent_id}"):
        return IndexStats(*map(int, found.split()))
    return IndexStats(
        0, sum(d.passages for d in tx.documents.find(agent_id=agent_id, current=True))
    )


def tallies(tx: Tx) -> dict[int, IndexStats]:
    """Of the bases that have changed since tallies were first kept."""
    found = tx.preferences.find(tenant=DEFAULT_TENANT, name=Between("knowledge/", "knowledge/:"))
    return {int(p.name.partition("/")[2]): IndexStats(*map(int, p.value.split())) for p in found}


def set_tally(tx: Tx, agent_id: int, new: IndexStats) -> None:
    put_preference(tx, f"knowledge/{agent_id}", f"{new.changes} {new.size}")


def writer(tx: Tx, document_id: int) -> str | None:
    """The node that began this document, until it is whole."""
    return get_preference(tx, f"writing/{document_id}")


def set_writer(tx: Tx, document_id: int, node: str | None) -> None:
    put_preference(tx, f"writing/{document_id}", node)
