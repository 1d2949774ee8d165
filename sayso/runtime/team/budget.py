"""Daily budgets of tokens and money, for each person, agent and tenant, and each person's rate.

A run reserves an estimate of one model call when it is accepted, and gives it back when it ends or
rests. What it really spends is booked after each call, and checked before the next.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from sayso.runtime.errors import Forbidden, NotFound, OverLimit
from sayso.runtime.records import Agent, Reservation, Spending
from sayso.runtime.team.people import accounts
from sayso.runtime.values import DEFAULT_TENANT, OPERATOR, Json, Person, Usage, moment
from sayso.runtime.work import Work

DAY = 86_400
TENANT = "tenant"
LEAST_PROMPT, USUAL_REPLY = 3000, 1000  # Tokens, for the estimate.
EXTENSION = 0.5  # Of the limit.

Scope = Literal["user", "agent", "tenant"]


@dataclass(frozen=True, slots=True)
class Budget:
    scope: Scope
    whose: str
    rows: Sequence[Spending]  # Today's. A person has one for each account, this one's first.
    max_tokens: int | None
    max_cost: float | None

    def total(self, field: str) -> float:
        return sum(getattr(row, field) for row in self.rows)

    def shares(self, *, reserved: bool = False) -> Iterator[tuple[float, str]]:
        """How much of each limit is gone, and what it measures."""
        for measure, limit in (("tokens", self.max_tokens), ("cost", self.max_cost)):
            if limit:
                used = self.total(measure) + reserved * self.total(f"reserved_{measure}")
                yield used / limit, measure

    def reached(self, *, reserved: bool = False) -> str | None:
        """The limit that leaves no room, in words."""
        allowed = 1 + self.total("extra")
        for share, measure in self.shares(reserved=reserved):
            if share >= allowed:
                tokens, cost = (self.max_tokens or 0) * allowed, (self.max_cost or 0) * allowed
                amount = f"{tokens:,.0f} tokens" if measure == "tokens" else f"{cost:,.2f} in cost"
                return f"today's budget of {amount} (daily_{measure}_per_{self.scope})"
        return None


def budgets(work: Work, person: Person, agent: Agent) -> list[Budget]:
    ids, limits = accounts(work.tx, agent.tenant, person.id), work.deps.limits
    holders = (*ids, _holder(agent), TENANT)
    *own, agents, tenants = work.books.open(agent.tenant, _today(work), holders)
    return [
        Budget("user", person.name, own, limits.daily_tokens_per_user, limits.daily_cost_per_user),
        Budget(
            "agent",
            f"The agent {agent.name}",
            [agents],
            limits.daily_tokens_per_agent,
            limits.daily_cost_per_agent,
        ),
        Budget(
            "tenant",
            f"The tenant {agent.tenant}",
            [tenants],
            limits.daily_tokens_per_tenant,
            limits.daily_cost_per_tenant,
        ),
    ]


def shortage(work: Work, these: Sequence[Budget]) -> str | None:
    """Whose budget is spent, and when it resets."""
    spent = [f"{b.whose} has used {limit}." for b in these if (limit := b.reached())]
    if not spent:
        return None
    hours, minutes = divmod(math.ceil((DAY - work.now % DAY) / 60), 60)
    return f"{' '.join(spent)} It resets at 00:00 UTC, in {hours} h {minutes} min."


def reserve(
    work: Work, person: Person, agent: Agent, prompt: int, model: str | None, *, live: bool
) -> Reservation:
    """Only a `live` message, whose sender is there to send it again, is refused for haste."""
    these = budgets(work, person, agent)
    if short := shortage(work, these):
        raise OverLimit(short)
    if live:
        for budget in these:
            if limit := budget.reached(reserved=True):
                why = f"Runs under way have reserved what is left of {limit}"
                when = "Send it again once they end, or after it resets at 00:00 UTC"
                raise OverLimit(f"{budget.whose} must wait. {why}. {when}.")
            work.books.rely_on(budget.rows, partial(_is_full, work, budget))
        _count_message(work, these[0])
    estimate = Usage(max(prompt, LEAST_PROMPT), USUAL_REPLY)
    cost = work.deps.models.cost(model or agent.model, estimate)
    holders = tuple(budget.rows[0].holder for budget in these)
    reservation = Reservation(_today(work), holders, estimate.total, cost)
    work.books.hold(person.tenant, reservation, 1)
    return reservation


def spend(work: Work, person: Person, agent: Agent, usage: Usage) -> None:
    if usage.total:
        holders = (person.id, _holder(agent), TENANT)
        for row in work.books.open(person.tenant, _today(work), holders):
            row.tokens += usage.total
            row.cost += usage.cost


def needs_operator(these: Sequence[Budget]) -> bool:
    """A tenant's own admins cannot lift the limit that the operator has set on it."""
    return any(b.scope == "tenant" and b.reached() and _is_foreign(b) for b in these)


def extend(work: Work, by: Person, these: Sequence[Budget]) -> int:
    """Give those that are spent room for half their limit more, today. Returns how many."""
    if by.role != "admin" or (needs_operator(these) and by != OPERATOR):
        who = "the operator" if by.role == "admin" else "an admin"
        raise Forbidden(f"Only {who} can extend this budget.")
    spent = [budget for budget in these if budget.reached()]
    for budget in spent:
        row, allowed = budget.rows[0], max(budget.shares())[0] + EXTENSION
        row.extra += allowed - 1 - budget.total("extra")
        facts: Json = {"holder": row.holder, "timesLimit": round(allowed, 3)}
        work.audit("budget_extended", by, tenant=row.tenant, **facts)
    return len(spent)


def extend_for(work: Work, by: Person, person_id: str, agent: Agent) -> None:
    """For someone who was refused, and so has no run with a card."""
    channel, _, user = person_id.partition(":")
    person = Person(channel, user, person_id, tenant=agent.tenant)
    if not extend(work, by, budgets(work, person, agent)):
        raise NotFound(
            f"No budget of {person_id} with the agent {agent.name} is spent today.", field="person"
        )


def view(work: Work, budget: Budget) -> Json:
    allowed = 1 + budget.total("extra")
    return {
        "scope": budget.scope,
        "holder": budget.rows[0].holder,
        "tokens": budget.total("tokens"),
        "reservedTokens": budget.total("reserved_tokens"),
        "maxTokens": budget.max_tokens and round(budget.max_tokens * allowed),
        "cost": round(budget.total("cost"), 6),
        "maxCost": budget.max_cost and round(budget.max_cost * allowed, 6),
        "resetsAt": moment((_today(work) + 1) * DAY),
    }


def _is_full(work: Work, budget: Budget, rows: Sequence[Spending]) -> bool:
    return bool(replace(budget, rows=rows).reached(reserved=True)) or _is_hasty(work, rows)


def _is_hasty(work: Work, rows: Sequence[Spending]) -> bool:
    limit, minute = work.deps.limits.messages_per_minute, work.now // 60
    return bool(limit and sum(row.messages for row in rows if row.minute == minute) >= limit)


def _count_message(work: Work, person: Budget) -> None:
    limit, minute = work.deps.limits.messages_per_minute, int(work.now // 60)
    if _is_hasty(work, person.rows):
        raise OverLimit(
            f"{person.whose} has sent {limit:,} messages this minute (messages_per_minute). "
            f"Send it again in {math.ceil(60 - work.now % 60)} s."
        )
    row = person.rows[0]
    row.minute, row.messages = minute, row.messages * (row.minute == minute) + 1


def _is_foreign(budget: Budget) -> bool:
    return budget.rows[0].tenant != DEFAULT_TENANT


def _holder(agent: Agent) -> str:
    return f"agent/{agent.id}"


def _today(work: Work) -> int:
    return int(work.now // DAY)
