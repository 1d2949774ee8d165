"""The time of the last restore: `sayso restore` stores it, and each start reads it."""

from sayso.runtime import preferences
from sayso.runtime.approval import cards, notices
from sayso.runtime.deps import Deps
from sayso.runtime.ports.store import Tx
from sayso.runtime.work import Work, write

_RESTORED, _CARDS_DUE = "restored", "restored/cards"  # Preferences.


def save(tx: Tx, at: float, webhooks_doubted_until: float) -> None:
    preferences.put(tx, _RESTORED, f"{at} {webhooks_doubted_until}")
    preferences.put(tx, _CARDS_DUE, "yes")


async def load(deps: Deps) -> None:
    """The first start after a restore also shows the open cards afresh."""
    if await deps.store.read(lambda tx: preferences.get(tx, _RESTORED)):
        last = deps.last_restore
        last.at, last.webhooks_doubted_until = await write(deps, _load)


def _load(work: Work) -> tuple[float, float]:
    tx = work.tx
    at, until = map(float, (preferences.get(tx, _RESTORED) or "0 0").split())
    if (ahead := at - work.now) > 0:  # The clock was wrong then.
        at, until = at - ahead, until and until - ahead
        preferences.put(tx, _RESTORED, f"{at} {until}")
    if preferences.get(tx, _CARDS_DUE):
        preferences.put(tx, _CARDS_DUE, None)
        for decision_id in tx.decisions.pluck("id", status="pending"):
            if decision := notices.lock_pending(work, decision_id):
                cards.show(work, decision)
    return at, until
