"""Gives the first agent the workspace that the settings mark with `first_agent`."""

from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core.values import FIRST_AGENT
from sayso.runtime.ports.store import get_preference, put_preference
from sayso.runtime.unit_of_work import UnitOfWork

_GIVEN = "first_agent_workspace"  # The preference that names the workspace that was given last.


def assign(work: UnitOfWork, name: str) -> None:
    """Make this the first agent's workspace, only once, so that an admin's later choice stays.

    The agent's earlier workspace stays on its list, so that the sessions there can go on.
    """
    agent = work.tx.agents.lock(id=FIRST_AGENT)
    if agent is None or get_preference(work.tx, _GIVEN) == name:
        return
    put_preference(work.tx, _GIVEN, name)
    known = work.config.workspaces.for_tenant(agent.tenant)
    earlier = dict.fromkeys((agent.workspace, *agent.workspaces))
    others = tuple(other for other in earlier if other in known and other != name)
    work.tx.agents.update({"id": agent.id}, workspace=name, workspaces=others)
    fields = {"workspace": name, "workspaces": others}
    work.audit("agent_changed", SAYSO, agent=agent.id, fields=fields)
