"""The time of the last restore: `sayso restore` stores it, and each start reads it."""

from functools import partial

from sayso.runtime.approvals import cards, notices
from sayso.runtime.node.local import LastRestore
from sayso.runtime.ports.store import Store, Tx, get_preference, put_preference
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

_RESTORED, _CARDS_DUE = "restored", "restored/cards"  # Preferences.


def save(tx: Tx, at: float, webhooks_doubted_until: float) -> None:
    put_preference(tx, _RESTORED, f"{at} {webhooks_doubted_until}")
    put_preference(tx, _CARDS_DUE, "yes")


async def load(store: Store, transactions: Transactions) -> None:
    """The first start after a restore also shows the open cards afresh."""
    if await store.read(lambda tx: get_preference(tx, _RESTORED)):
        await transactions.write(_load)


def _load(work: UnitOfWork) -> None:
    tx = work.tx
    at, until = map(float, (get_preference(tx, _RESTORED) or "0 0").split())
    if (ahead := at - work.now) > 0:  # The clock was wrong then.
        at, until = at - ahead, until and until - ahead
        put_preference(tx, _RESTORED, f"{at} {until}")
    if get_preference(tx, _CARDS_DUE):
        put_preference(tx, _CARDS_DUE, None)
        for decision_id in tx.decisions.pluck("id", status="pending"):
            if decision := notices.lock_pending(work, decision_id):
                cards.show(work, decision)
    tx.after_commit(partial(setattr, work.node, "last_restore", LastRestore(at, until)))
