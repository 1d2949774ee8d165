"""The full-text index, which maps terms to passages. It has one implementation per database.

Each term is indexed under its agent's id, so one agent's documents affect neither the speed nor the
ranking of another agent's search. The databases' own ranking functions are not used, because they
read every match.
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
