"""The index from terms to passages. No other part of knowledge knows which database it is on.

Each term is filed under its agent's number, so one agent's documents neither slow down nor
colour another's search. The databases' own rankings are not used: they read every match.
"""

from typing import cast

from sayso.adapters.knowledge.fts.index import Index
from sayso.adapters.knowledge.fts.postgres import GinIndex
from sayso.adapters.knowledge.fts.sqlite import Fts5Index
from sayso.adapters.store import transaction
from sayso.runtime.ports.store import Tx


def index(tx: Tx, agent_id: int) -> Index:
    sql = cast(transaction.Tx, tx).sql
    return (Fts5Index if sql.dialect.name == "sqlite" else GinIndex)(tx, sql, agent_id)
