"""Daily token and cost budgets for each person, agent and tenant, and each person's message rate.

A run reserves the estimated usage of one model call when it is accepted, and gives that back when
it ends or is suspended. Its real usage is recorded after each call, and checked before the next.

Counters only get atomic additions, so they need no lock. Checking and then reserving does need a
lock, but takes it only near a limit. So the runs of one tenant do not normally wait for each other.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sayso.runtime.core.errors import Forbidden, NotFound, OverLimit
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.records import Agent, Reservation, Spending
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, Json, Person, Usage, iso_time
from sayso.runtime.people.identity import accounts
from sayso.runtime.unit_of_work import UnitOfWork

DAY = 86_400
TENANT = "tenant"
# Tokens, for the estimate that a run reserves.
MIN_PROMPT_TOKENS, TYPICAL_REPLY_TOKENS = 3000, 1000
# This many reservations can be made at the same instant without exceeding a limit. That is more
# than a cluster normally has connections to its database.
CONCURRENT_RESERVATIONS = 200
EXTENSION = 0.5  # The fraction of the limit that one extension adds.

BudgetScope = Literal["user", "agent", "tenant"]


@dataclass(frozen=True, slots=True)
class Budget:
    """Today's usage and limits for one person, agent or tenant."""

    scope: BudgetScope
    whose: str  # The holder's name, for messages.
    rows: Sequence[Spending]  # A person has a row for each linked account, the current one first.
    max_tokens: int | None
    max_cost: float | None

    def total(self, field: str) -> float:
        return sum(getattr(row, field) for row in self.rows)

    def used_fractions(self, *, reserved: bool = False) -> Iterator[tuple[float, str]]:
        """Yield the used fraction of each limit, with its measure: "tokens" or "cost"."""
        for measure, limit in (("tokens", self.max_tokens), ("cost", self.max_cost)):
            if limit:
                used = self.total(measure)
                if reserved:
                    used += self.total(f"reserved_{measure}")
                yield used / limit, measure

    def is_near_limit(self, tokens: int, cost: float) -> bool:
        """Whether concurrent, uncommitted reservations of this size could use up the budget."""
        allowed = 1 + self.total("extra")
        limits = {"tokens": tokens / (self.max_tokens or 1), "cost": cost / (self.max_cost or 1)}
        return any(
            share + CONCURRENT_RESERVATIONS * limits[measure] >= allowed
            for share, measure in self.used_fractions(reserved=True)
        )

    def exhausted_limit(self, *, reserved: bool = False) -> str | None:
        """Describe the limit that has been used up, if there is one."""
        allowed = 1 + self.total("extra")
        for share, measure in self.used_fractions(reserved=reserved):
            if share >= allowed:
                tokens, cost = (self.max_tokens or 0) * allowed, (self.max_cost or 0) * allowed
                amount = (
                    Text("{count} tokens", count=f"{tokens:,.0f}")
                    if measure == "tokens"
                    else Text("{cost} in cost", cost=f"{cost:,.2f}")
                )
                return Text(
                    "today's budget of {amount} (daily_{measure}_per_{scope})",
                    amount=amount,
                    measure=measure,
                    scope=self.scope,
                )
        return None


def budgets(work: UnitOfWork, person: Person, agent: Agent) -> list[Budget]:
    """Return the person's, the agent's and the tenant's budgets, in that order."""
    ids, limits = accounts(work.tx, agent.tenant, person.id), work.limits
    holders = (*ids, _holder(agent), TENANT)
    *own, agents, tenants = work.counters.totals(agent.tenant, _today(work), holders, _minute(work))
    return [
        Budget("user", person.name, own, limits.daily_tokens_per_user, limits.daily_cost_per_user),
        Budget(
            "agent",
            Text("The agent {name}", name=agent.name),
            [agents],
            limits.daily_tokens_per_agent,
            limits.daily_cost_per_agent,
        ),
        Budget(
            "tenant",
            Text("The tenant {name}", name=agent.tenant),
            [tenants],
            limits.daily_tokens_per_tenant,
            limits.daily_cost_per_tenant,
        ),
    ]


def why_exhausted(work: UnitOfWork, candidates: Sequence[Budget]) -> str | None:
    """If any budget is used up, return a message that says whose it is and when it resets."""
    exhausted = [
        Text("{whose} has used {budget}.", whose=b.whose, budget=limit)
        for b in candidates
        if (limit := b.exhausted_limit())
    ]
    if not exhausted:
        return None
    hours, minutes = divmod(math.ceil((DAY - work.now % DAY) / 60), 60)
    return sentences(
        *exhausted,
        Text("It resets at 00:00 UTC, in {hours} h {minutes} min.", hours=hours, minutes=minutes),
    )


def reserve(
    work: UnitOfWork, person: Person, agent: Agent, prompt: int, model: str | None, *, live: bool
) -> Reservation:
    """Reserve the estimated usage of one model call. Raises `OverLimit` if a budget is used up.

    A `live` message has a sender who can send it again. Only such a message is also refused for the
    rate limit, or because other runs have reserved the rest of a budget.
    """
    estimate = Usage(max(prompt, MIN_PROMPT_TOKENS), TYPICAL_REPLY_TOKENS)
    cost = work.config.models.cost(model or agent.model, estimate)
    current = _require_room(work, person, agent, live=live)
    if live:
        near_limit = [budget for budget in current if budget.is_near_limit(estimate.total, cost)]
        if _is_over_rate_limit(work, current[0], margin=CONCURRENT_RESERVATIONS):
            near_limit.insert(0, current[0])
        if near_limit and not work.tx.is_sole_writer:
            _lock(work, near_limit)
            current = _require_room(work, person, agent, live=live)
        own = work.counters.addition(person.tenant, _today(work), person.id)
        own.minute, own.messages = _minute(work), own.messages + 1
    holders = tuple(budget.rows[0].holder for budget in current)
    reservation = Reservation(_today(work), holders, estimate.total, cost)
    work.counters.change_reserved(person.tenant, reservation, 1)
    return reservation


def spend(work: UnitOfWork, person: Person, agent: Agent, usage: Usage) -> None:
    """Add real usage to the person's, the agent's and the tenant's counters."""
    if not usage.total:
        return
    for holder in (person.id, _holder(agent), TENANT):
        addition = work.counters.addition(person.tenant, _today(work), holder)
        addition.tokens += usage.counted
        addition.cost += usage.cost


def needs_operator(candidates: Sequence[Budget]) -> bool:
    """Whether only the operator can extend these. A tenant's admins cannot lift its own limit."""
    return any(
        b.scope == "tenant" and b.exhausted_limit() and _is_other_tenants(b) for b in candidates
    )


def extend(work: UnitOfWork, by: Person, person: Person, agent: Agent) -> int:
    """Add half of the limit to each used-up budget, for today. Returns how many were extended."""
    _lock(work, (budget for budget in budgets(work, person, agent) if budget.exhausted_limit()))
    candidates = budgets(work, person, agent)
    if by.role != "admin" or (needs_operator(candidates) and by != OPERATOR):
        who = Text("the operator") if by.role == "admin" else Text("an admin")
        raise Forbidden(Text("Only {who} can extend this budget.", who=who))
    spent = [budget for budget in candidates if budget.exhausted_limit()]
    for budget in spent:
        row, allowed = budget.rows[0], max(budget.used_fractions())[0] + EXTENSION
        addition = work.counters.addition(row.tenant, row.day, row.holder)
        addition.extra += allowed - 1 - budget.total("extra")
        facts: Json = {"holder": row.holder, "timesLimit": round(allowed, 3)}
        work.audit("budget_extended", by, tenant=row.tenant, **facts)
    return len(spent)


def extend_for(work: UnitOfWork, by: Person, person_id: str, agent: Agent) -> None:
    """Extend the budgets of someone whose message was refused, and who therefore has no card."""
    channel, _, user = person_id.partition(":")
    person = Person(channel, user, person_id, tenant=agent.tenant)
    if not extend(work, by, person, agent):
        raise NotFound(
            Text(
                "No budget of {person} with the agent {agent} is spent today.",
                person=person_id,
                agent=agent.name,
            ),
            field="person",
        )


def view(work: UnitOfWork, budget: Budget) -> Json:
    allowed = 1 + budget.total("extra")
    return {
        "scope": budget.scope,
        "holder": budget.rows[0].holder,
        "tokens": budget.total("tokens"),
        "reservedTokens": budget.total("reserved_tokens"),
        "maxTokens": budget.max_tokens and round(budget.max_tokens * allowed),
        "cost": round(budget.total("cost"), 6),
        "maxCost": budget.max_cost and round(budget.max_cost * allowed, 6),
        "resetsAt": iso_time((_today(work) + 1) * DAY),
    }


def _require_room(work: UnitOfWork, person: Person, agent: Agent, *, live: bool) -> list[Budget]:
    """Read the budgets, and raise `OverLimit` if any has no room for another message."""
    current = budgets(work, person, agent)
    if reason := why_exhausted(work, current):
        raise OverLimit(reason)
    if not live:
        return current
    for budget in current:
        if limit := budget.exhausted_limit(reserved=True):
            why = Text("Runs under way have reserved what is left of {budget}", budget=limit)
            when = Text("Send it again once they end, or after it resets at 00:00 UTC")
            raise OverLimit(
                Text("{whose} must wait. {why}. {when}.", whose=budget.whose, why=why, when=when)
            )
    if _is_over_rate_limit(work, current[0]):
        raise OverLimit(
            Text(
                "{name} has sent {count} messages this minute (messages_per_minute). Send it again "
                "in {seconds} s.",
                name=person.name,
                count=f"{work.limits.messages_per_minute:,}",
                seconds=math.ceil(60 - work.now % 60),
            )
        )
    return current


def _lock(work: UnitOfWork, candidates: Iterable[Budget]) -> None:
    """Lock these budgets. Totals that were read before this call may be out of date."""
    for budget in candidates:
        work.tx.lock(f"budgets/{budget.rows[0].tenant}/{min(row.holder for row in budget.rows)}")


def _is_over_rate_limit(work: UnitOfWork, person: Budget, margin: int = 0) -> bool:
    limit = work.limits.messages_per_minute
    return bool(limit and person.total("messages") + margin >= limit)


def _is_other_tenants(budget: Budget) -> bool:
    return budget.rows[0].tenant != DEFAULT_TENANT


def _holder(agent: Agent) -> str:
    return f"agent/{agent.id}"


def _minute(work: UnitOfWork) -> int:
    return int(work.now // 60)


def _today(work: UnitOfWork) -> int:
    return int(work.now // DAY)
