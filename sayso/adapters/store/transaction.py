"""The `Tx` port: the tables of one transaction, and the effects that follow its commit."""

import logging
from collections.abc import Callable
from typing import Any

from sayso.adapters.store.rows import Rows, Sql
from sayso.adapters.store.schema import metadata
from sayso.adapters.store.spending import SpendingRows

log = logging.getLogger(__name__)

Effect = Callable[[], object]


class Tx:
    """One transaction's tables. A store reuses the instance, because setting them up takes time."""

    def __init__(self, sql: Sql) -> None:
        self.sql, self.is_sole_writer, self.lock = sql, sql.is_sole_writer, sql.lock
        self._effects: list[Effect] = []
        self._early_effects: list[Effect] = []
        self._earlier_effects = 0

    def __getattr__(self, table: str) -> Any:
        """Create each table's `Rows` on first use, and cache it as an attribute."""
        if table not in metadata.tables:
            raise AttributeError(f"There is no table {table!r}.")
        kind = SpendingRows if table == "spending" else Rows[Any]
        setattr(self, table, rows := kind(self.sql, metadata.tables[table]))
        return rows

    def after_commit(self, effect: Effect, *, early: bool = False) -> None:
        (self._early_effects if early else self._effects).append(effect)

    def undo(self) -> None:
        del self._effects[self._earlier_effects :]
        self.sql.undo()

    def begin_job(self) -> None:
        """Mark the start of a job, so that `undo` keeps the effects of the earlier jobs."""
        self._earlier_effects = len(self._effects)

    def run_early_effects(self) -> bool:
        """Run the effects that need not wait for the commit, and return whether there were any."""
        effects, self._early_effects = self._early_effects, []
        _call_each(effects)
        return bool(effects)

    def run_effects(self) -> None:
        self.run_early_effects()
        effects, self._effects = self._effects, []
        _call_each(effects)

    def discard_effects(self) -> None:
        self._effects.clear()
        self._early_effects.clear()


def _call_each(effects: list[Effect]) -> None:
    for effect in effects:
        try:
            effect()
        except Exception:
            log.exception("An action that follows a commit failed")
