"""Adds an agent of the type `acp` for a coding agent that is new in the settings."""

from sayso.runtime.admin.agents import FIRST_MAX_ITERATIONS
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core.records import Agent
from sayso.runtime.ports.coding_agents import AGENT_TYPE
from sayso.runtime.ports.store import get_preference, put_preference
from sayso.runtime.unit_of_work import UnitOfWork


def new_agent(name: str, tenant: str, workspace: str | None) -> Agent:
    return Agent(
        tenant=tenant,
        name=name,
        description="A coding agent.",
        agent_type=AGENT_TYPE,
        max_iterations=FIRST_MAX_ITERATIONS,
        workspace=workspace,
    )


def add_agent(work: UnitOfWork, wanted: Agent) -> None:
    """Each value from the settings is stored only once, so that an admin's later choice stays."""
    tenant, name, workspace = wanted.tenant, wanted.name, wanted.workspace
    work.tx.lock(key := f"coding_agent/{tenant}/{name}")
    earlier, now = get_preference(work.tx, key), f"workspace={workspace or ''}"
    if earlier == now:
        return
    put_preference(work.tx, key, now)
    same_name = (
        a for a in work.tx.agents.find(tenant=tenant) if a.name.casefold() == name.casefold()
    )
    agent = next(same_name, None)
    if agent is None and earlier is None:
        work.tx.agents.add(wanted)
        [agent] = work.tx.agents.find(tenant=tenant, name=name)
        fields = {"name": name, "agent_type": AGENT_TYPE, "workspace": workspace}
        work.audit("agent_made", SAYSO, tenant=tenant, agent=agent.id, fields=fields)
    elif agent and agent.agent_type == AGENT_TYPE and workspace:
        work.tx.agents.update({"id": agent.id}, workspace=workspace)
        fields = {"workspace": workspace}
        work.audit("agent_changed", SAYSO, tenant=tenant, agent=agent.id, fields=fields)
