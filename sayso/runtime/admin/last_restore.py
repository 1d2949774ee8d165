"""Stores the time of the last restore from a backup, and loads it at start-up."""

from functools import partial

from sayso.runtime.approvals import cards, notices
from sayso.runtime.node.local import LastRestore
from sayso.runtime.ports.store import Store, Tx, get_preference, put_preference
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

_RESTORED, _CARDS_DUE = "restored", "restored/cards"  # The names of two preferences.


def save(tx: Tx, at: float, webhooks_doubted_until: float) -> None:
    put_preference(tx, _RESTORED, f"{at} {webhooks_doubted_until}")
    put_preference(tx, _CARDS_DUE, "yes")


async def load(store: Store, transactions: Transactions) -> None:
    """Load the time into the node. The first start after a restore also posts open cards again."""
    if await store.read(lambda tx: get_preference(tx, _RESTORED)):
        await transactions.write(_load)


def _load(work: UnitOfWork) -> None:
    tx = work.tx
    at, until = map(float, (get_preference(tx, _RESTORED) or "0 0").split())
    if (ahead := at - work.now) > 0:  # The clock was ahead during the restore.
        at, until = at - ahead, until and until - ahead
        put_preference(tx, _RESTORED, f"{at} {until}")
    if get_preference(tx, _CARDS_DUE):
        put_preference(tx, _CARDS_DUE, None)
        for decision_id in tx.decisions.pluck("id", status="pending"):
            if decision := notices.lock_pending(work, decision_id):
                cards.show(work, decision)
    tx.after_commit(partial(setattr, work.node, "last_restore", LastRestore(at, until)))
