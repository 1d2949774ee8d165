"""The time of the last restore: `sayso restore` stores it, and each start reads it."""

from sayso.runtime.approvals import cards, notices
from sayso.runtime.deps import Deps
from sayso.runtime.ports.store import Tx, get_preference, put_preference
from sayso.runtime.unit_of_work import UnitOfWork, write

_RESTORED, _CARDS_DUE = "restored", "restored/cards"  # Preferences.


def save(tx: Tx, at: float, webhooks_doubted_until: float) -> None:
    put_preference(tx, _RESTORED, f"{at} {webhooks_doubted_until}")
    put_preference(tx, _CARDS_DUE, "yes")


async def load(deps: Deps) -> None:
    """The first start after a restore also shows the open cards afresh."""
    if await deps.store.read(lambda tx: get_preference(tx, _RESTORED)):
        last = deps.last_restore
        last.at, last.webhooks_doubted_until = await write(deps, _load)


def _load(work: UnitOfWork) -> tuple[float, float]:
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
    return at, until
