"""The console page of tokens and cost by day, agent and person. Members see only their own."""

import math
from typing import Annotated

from pydantic import Field

from sayso.runtime.core.values import Json
from sayso.runtime.people import access
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries.usage import shares
from sayso.runtime.runs import budget
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web.auth import caller
from sayso.web.console.pages import page
from sayso.web.http import engine


@page("/usage")
async def usage(days: Annotated[int, Field(ge=1, le=366)] = 30) -> Json:
    viewer, current_engine = caller(), engine()

    def read(tx: Tx) -> Json:
        agents, is_admin = access.usable_agents(tx, viewer), viewer.role == "admin"
        # The person's and the tenant's budgets are the same for every agent, so any agent will do.
        work = UnitOfWork(tx, current_engine.config, current_engine.node)
        budgets = [
            budget.view(work, b) for a in agents[:1] for b in budget.budgets(work, viewer, a)
        ]
        return {
            "by_day": shares(tx, viewer, days, "day"),
            "by_agent": shares(tx, viewer, days, "agent") if is_admin else [],
            "by_person": shares(tx, viewer, days, "person") if is_admin else [],
            "budgets": [view for view in budgets if view["scope"] != "agent"],
            "agents": agents,
        }

    found = await current_engine.store.read(read, in_thread=True)
    has_cost = any(day.cost for day in found["by_day"])  # A price may have been removed since.
    return found | {
        "days": days,
        "priced": has_cost or bool(current_engine.config.models.prices),
        "ceiling": _ceiling,
    }


def _ceiling(highest: float) -> float:
    """Return a round number for the top of a chart's axis, such that its half is round too."""
    unit = 10.0 ** math.floor(math.log10(highest)) if highest > 0 else 2.0
    return next(unit * times for times in (1, 2, 4, 6, 8, 10, 20) if unit * times >= highest)
