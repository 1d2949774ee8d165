"""Tokens and cost over a period, by day, person and agent. A member sees only their own."""

from dataclasses import dataclass
from typing import Literal

from sayso.runtime.core import clock
from sayso.runtime.core.values import Person, iso_time
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Between, Tx
from sayso.runtime.queries import visibility
from sayso.runtime.runs import budget

Grouping = Literal["day", "person", "agent"]
_AGENT = "agent/"


@dataclass(frozen=True, slots=True)
class Share:
    # A date, a person's id or an agent's id. None for what belongs to people who were erased.
    id: str | None
    name: str | None
    tokens: int
    cost: float


def shares(tx: Tx, viewer: Person, days: int, by: Grouping) -> list[Share]:
    """Divide the usage of the last days. For an admin, each grouping adds up to the same total.

    Days are listed in order, and people and agents by cost and then by tokens.
    """
    today, is_admin = int(clock.now() // budget.DAY), viewer.role == "admin"
    period = range(today - days + 1, today + 1)
    where = visibility.spending(tx, viewer) | {"day": Between(period[0], today)}
    if by == "day":
        where |= {"day": tuple(period)} | ({"holder": budget.TENANT} if is_admin else {})
        daily = tx.spending.sums("day", "tokens", "cost", **where)
        return [
            _share(iso_time(day * budget.DAY)[:10], None, *daily.get(day, ())) for day in period
        ]
    used = tx.spending.sums("holder", "tokens", "cost", **where)
    tokens, cost = used.pop(budget.TENANT, (0, 0))
    used = {holder: amounts for holder, amounts in used.items() if any(amounts)}
    if by == "agent":
        names = {str(agent.id): agent.name for agent in tx.agents.find(tenant=viewer.tenant)}
        agents = {h.removeprefix(_AGENT): used[h] for h in used if h.startswith(_AGENT)}
        found = [_share(key, names.get(key), *amounts) for key, amounts in agents.items()]
    else:
        found = [
            _share(holder, identity.name_of(tx, viewer.tenant, holder), *amounts)
            for holder, amounts in used.items()
            if not holder.startswith(_AGENT)
        ]
    found.sort(key=lambda share: (-share.cost, -share.tokens, share.id))
    # Erasing a person deletes their counters, but not their part of the tenant's.
    if by == "person" and (rest := tokens - sum(share.tokens for share in found)) > 0:
        found.append(_share(None, None, rest, max(cost - sum(share.cost for share in found), 0)))
    return found


def _share(key: str | None, name: str | None, tokens: float = 0, cost: float = 0) -> Share:
    return Share(key, name, int(tokens), round(float(cost), 9))
