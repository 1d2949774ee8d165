"""Daily budgets of tokens and money, for each person, agent and tenant, and each person's rate.

A run reserves an estimate of one model call when it is accepted, and gives it back when it ends or
rests. What it really spends is booked after each call, and checked before the next.

Counters only ever get atomic additions, so they need no lock. A check that then reserves does need
one, but takes it only near a limit. So the runs of one tenant do not normally wait for each other.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sayso.runtime.core.errors import Forbidden, NotFound, OverLimit
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.records import Agent, Reservation, Spending
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, Json, Person, Usage, moment
from sayso.runtime.people.identity import accounts
from sayso.runtime.unit_of_work import UnitOfWork

DAY = 86_400
TENANT = "tenant"
LEAST_PROMPT, USUAL_REPLY = 3000, 1000  # Tokens, for the estimate.
# So many reservations can be made at the same instant without passing a limit. That is more than a
# cluster normally has connections to its database.
CONCURRENT_RESERVATIONS = 200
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

    def is_tight(self, tokens: int, cost: float) -> bool:
        """Whether reservations of this size that are not committed yet could use up the rest."""
        allowed = 1 + self.total("extra")
        limits = {"tokens": tokens / (self.max_tokens or 1), "cost": cost / (self.max_cost or 1)}
        return any(
            share + CONCURRENT_RESERVATIONS * limits[measure] >= allowed
            for share, measure in self.shares(reserved=True)
        )

    def reached(self, *, reserved: bool = False) -> str | None:
        """The limit that leaves no room, in words."""
        allowed = 1 + self.total("extra")
        for share, measure in self.shares(reserved=reserved):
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


def shortage(work: UnitOfWork, these: Sequence[Budget]) -> str | None:
    """Whose budget is spent, and when it resets."""
    spent = [
        Text("{whose} has used {budget}.", whose=b.whose, budget=limit)
        for b in these
        if (limit := b.reached())
    ]
    if not spent:
        return None
    hours, minutes = divmod(math.ceil((DAY - work.now % DAY) / 60), 60)
    return sentences(
        *spent,
        Text("It resets at 00:00 UTC, in {hours} h {minutes} min.", hours=hours, minutes=minutes),
    )


def reserve(
    work: UnitOfWork, person: Person, agent: Agent, prompt: int, model: str | None, *, live: bool
) -> Reservation:
    """Only a `live` message, whose sender is there to send it again, is refused for haste."""
    estimate = Usage(max(prompt, LEAST_PROMPT), USUAL_REPLY)
    cost = work.config.models.cost(model or agent.model, estimate)
    these = _checked(work, person, agent, live=live)
    if live:
        tight = [budget for budget in these if budget.is_tight(estimate.total, cost)]
        if _is_hasty(work, these[0], margin=CONCURRENT_RESERVATIONS):
            tight.insert(0, these[0])
        if tight and not work.tx.is_sole_writer:
            _lock(work, tight)
            these = _checked(work, person, agent, live=live)
        own = work.counters.addition(person.tenant, _today(work), person.id)
        own.minute, own.messages = _minute(work), own.messages + 1
    holders = tuple(budget.rows[0].holder for budget in these)
    reservation = Reservation(_today(work), holders, estimate.total, cost)
    work.counters.hold(person.tenant, reservation, 1)
    return reservation


def _checked(work: UnitOfWork, person: Person, agent: Agent, *, live: bool) -> list[Budget]:
    """The budgets as they stand. Raises `OverLimit` if one has no room for another message."""
    these = budgets(work, person, agent)
    if short := shortage(work, these):
        raise OverLimit(short)
    for budget in these if live else ():
        if limit := budget.reached(reserved=True):
            why = Text("Runs under way have reserved what is left of {budget}", budget=limit)
            when = Text("Send it again once they end, or after it resets at 00:00 UTC")
            raise OverLimit(
                Text("{whose} must wait. {why}. {when}.", whose=budget.whose, why=why, when=when)
            )
    if live and _is_hasty(work, these[0]):
        raise OverLimit(
            Text(
                "{name} has sent {count} messages this minute (messages_per_minute). Send it again "
                "in {seconds} s.",
                name=person.name,
                count=f"{work.limits.messages_per_minute:,}",
                seconds=math.ceil(60 - work.now % 60),
            )
        )
    return these


def _lock(work: UnitOfWork, these: Iterable[Budget]) -> None:
    """Totals that were read before this may be out of date."""
    for budget in these:
        work.tx.lock(f"budgets/{budget.rows[0].tenant}/{min(row.holder for row in budget.rows)}")


def spend(work: UnitOfWork, person: Person, agent: Agent, usage: Usage) -> None:
    for holder in (person.id, _holder(agent), TENANT) if usage.total else ():
        addition = work.counters.addition(person.tenant, _today(work), holder)
        addition.tokens += usage.total
        addition.cost += usage.cost


def needs_operator(these: Sequence[Budget]) -> bool:
    """A tenant's own admins cannot lift the limit that the operator has set on it."""
    return any(b.scope == "tenant" and b.reached() and _is_foreign(b) for b in these)


def extend(work: UnitOfWork, by: Person, person: Person, agent: Agent) -> int:
    """Give each spent budget room for half its limit more, today. Returns how many there were."""
    _lock(work, (budget for budget in budgets(work, person, agent) if budget.reached()))
    these = budgets(work, person, agent)
    if by.role != "admin" or (needs_operator(these) and by != OPERATOR):
        who = Text("the operator") if by.role == "admin" else Text("an admin")
        raise Forbidden(Text("Only {who} can extend this budget.", who=who))
    spent = [budget for budget in these if budget.reached()]
    for budget in spent:
        row, allowed = budget.rows[0], max(budget.shares())[0] + EXTENSION
        addition = work.counters.addition(row.tenant, row.day, row.holder)
        addition.extra += allowed - 1 - budget.total("extra")
        facts: Json = {"holder": row.holder, "timesLimit": round(allowed, 3)}
        work.audit("budget_extended", by, tenant=row.tenant, **facts)
    return len(spent)


def extend_for(work: UnitOfWork, by: Person, person_id: str, agent: Agent) -> None:
    """For someone who was refused, and so has no run with a card."""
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
        "resetsAt": moment((_today(work) + 1) * DAY),
    }


def _is_hasty(work: UnitOfWork, person: Budget, margin: int = 0) -> bool:
    limit = work.limits.messages_per_minute
    return bool(limit and person.total("messages") + margin >= limit)


def _is_foreign(budget: Budget) -> bool:
    return budget.rows[0].tenant != DEFAULT_TENANT


def _holder(agent: Agent) -> str:
    return f"agent/{agent.id}"


def _minute(work: UnitOfWork) -> int:
    return int(work.now // 60)


def _today(work: UnitOfWork) -> int:
    return int(work.now // DAY)
