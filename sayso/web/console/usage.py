"""The console page of tokens and cost by day, agent and person. Members see only their own."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Annotated

from pydantic import Field

from sayso.runtime.core import clock
from sayso.runtime.core.records import Spending
from sayso.runtime.core.values import Json
from sayso.runtime.people import access
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import overview
from sayso.runtime.runs import budget
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web.auth import caller
from sayso.web.console.pages import page
from sayso.web.http import engine

TOP = 10


@dataclass(slots=True)
class Total:
    tokens: int = 0
    cost: float = 0

    def add(self, row: Spending) -> None:
        self.tokens += row.tokens
        self.cost += row.cost


@page("/usage")
async def usage(days: Annotated[int, Field(ge=1, le=366)] = 30) -> Json:
    viewer, current_engine, today = caller(), engine(), int(clock.now() // budget.DAY)
    period = tuple(range(today - days + 1, today + 1))

    def read(tx: Tx) -> Json:
        agents = access.usable_agents(tx, viewer)
        names = {f"agent/{agent.id}": agent.name for agent in agents}
        by_day = {_date(day): Total() for day in period}
        by_agent, by_person = defaultdict[str, Total](Total), defaultdict[str, Total](Total)
        for row in overview.spending(tx, viewer, period):
            if row.holder.startswith("agent/"):
                by_agent[names.get(row.holder, row.holder)].add(row)
            elif row.holder != budget.TENANT:
                by_person[row.holder].add(row)
            # An admin's chart shows the tenant's totals. Anyone else gets only their own rows.
            if viewer.role != "admin" or row.holder == budget.TENANT:
                by_day[_date(row.day)].add(row)
        # The person's and the tenant's budgets are the same for every agent, so any agent will do.
        work = UnitOfWork(tx, current_engine.config, current_engine.node)
        budgets = [
            budget.view(work, b) for a in agents[:1] for b in budget.budgets(work, viewer, a)
        ]
        return {
            "by_day": by_day,
            "by_agent": _top(by_agent),
            "by_person": _top(by_person),
            "budgets": [view for view in budgets if view["scope"] != "agent"],
            "agents": agents,
        }

    found = await current_engine.store.read(read, in_thread=True)
    return found | {
        "days": days,
        "priced": bool(current_engine.config.models.prices),
        "ceiling": _ceiling,
    }


def _date(day: int) -> date:
    return datetime.fromtimestamp(day * budget.DAY, UTC).date()


def _top(totals: dict[str, Total]) -> list[tuple[str, Total]]:
    spent = (item for item in totals.items() if item[1].tokens)
    return sorted(spent, key=lambda item: -item[1].tokens)[:TOP]


def _ceiling(highest: float) -> float:
    """Return a round number for the top of a chart's axis, such that its half is round too."""
    unit = 10.0 ** math.floor(math.log10(highest)) if highest > 0 else 2.0
    return next(unit * times for times in (1, 2, 4, 6, 8, 10, 20) if unit * times >= highest)
