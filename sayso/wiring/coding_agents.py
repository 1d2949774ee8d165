"""Build the coding agents from the settings, and say which guard rules cannot bind them.

A gateway imports this module only if the settings have a coding agent.
"""

import asyncio
import fnmatch
import logging
from collections.abc import Iterator, Sequence
from functools import partial

from yarl import URL

from sayso.adapters.coding_agents.agent import AcpAgent
from sayso.adapters.coding_agents.definition import Definition
from sayso.adapters.coding_agents.inference import ModelRoute
from sayso.adapters.coding_agents.presets import PRESETS, Preset
from sayso.adapters.coding_agents.tools import OtherCall, StartCodingAgent
from sayso.adapters.tools.network.credentials import Credential
from sayso.adapters.tools.shell import Shell
from sayso.adapters.tools.shell.jobs import Access
from sayso.config import Settings
from sayso.config.coding_agents import secrets_of
from sayso.config.models import ModelSettings
from sayso.config.schema import GuardRule
from sayso.runtime.admin.coding_agents import add_agent, new_agent
from sayso.runtime.core.hosts import Host
from sayso.runtime.core.records import Agent
from sayso.runtime.engine import Engine
from sayso.runtime.ports.coding_agents import (
    AGENT_TYPE,
    ONLY_IF_IT_ASKS,
    UNBOUND_TOOLS,
    CodingAgentFailed,
    coding_agents_in,
)
from sayso.runtime.ports.tool import Tool

log = logging.getLogger(__name__)


def tools(settings: Settings, shell: Shell) -> list[Tool]:
    return [StartCodingAgent(build(settings, shell)), OtherCall()]


def build(settings: Settings, shell: Shell) -> list[AcpAgent]:
    """They always get bubblewrap, and never the network, mounts or variables of `[shell]`."""
    sandbox = shell.guest_sandbox if shell.guest_sandbox and shell.guest_sandbox.can_mount else None
    own_shell = Shell(sandbox, env={}, trusted=(), guest_sandbox=sandbox)
    own_shell.protected = shell.protected
    access = Access(sandbox, {}, [Host.parse(host) for host in settings.shell.hosts])
    agents = []
    for name, table in settings.coding_agents.items():
        preset = PRESETS.get(table.preset_for(name) or "", Preset())
        definition = Definition(
            name=name,
            command=table.command or [preset.program],
            preset=preset,
            mode=table.mode or preset.mode,
            route=_route(table.model, settings.models[table.model]),
            access=access,
            host_tenants=settings.shell.tenants,
            mounts=table.mounts,
            env=table.env,
            caps=shell.limits.caps,
            timeout=table.timeout,
            silence=table.silence,
            agent_folders=shell.agent_folders,
        )
        agents.append(
            AcpAgent(name, table.model, table.agents or (), table.tenants, own_shell, definition)
        )
    return agents


def own_agents(settings: Settings) -> list[Agent]:
    """The agents that Sayso adds, one for each coding agent whose table lists none."""
    tables = settings.coding_agents.items()
    return [new_agent(name, t.tenants[0], t.workspace) for name, t in tables if not t.agents]


async def settle(engine: Engine, settings: Settings) -> None:
    """Give each coding agent an agent, and warn of what cannot work or cannot bind."""
    for agent in own_agents(settings):
        await engine.write_with_retry(partial(add_agent, wanted=agent))
    for each in coding_agents_in(engine.config.tools):
        try:
            await asyncio.to_thread(each.check)
        except CodingAgentFailed as error:
            log.warning("coding_agents.%s cannot start. %s", each.name, error)
    agents = await engine.read(lambda tx: tx.agents.find())
    for warning in warnings(settings, agents):
        log.warning("%s", warning)


def warnings(settings: Settings, agents: Sequence[Agent]) -> Iterator[str]:
    """Name the rules that only seem to bind a coding agent, and the agents of the wrong type."""
    coding = [agent for agent in agents if agent.agent_type == AGENT_TYPE]
    numbered = enumerate(settings.guard, 1)
    if loose := [f"guard[{n}]" for n, rule in numbered if _only_seems_to_bind(rule, coding)]:
        yield f"{', '.join(loose)}: a coding agent is bound only if it asks. {ONLY_IF_IT_ASKS}"
    for name, table in settings.coding_agents.items():
        for agent in agents:
            is_its_own = agent.tenant in table.tenants and _is_among(agent, table.agents or [name])
            if is_its_own and agent.agent_type != AGENT_TYPE:
                yield (
                    f"coding_agents.{name}: the agent {agent.name} does not run it, because its "
                    f"type is {agent.agent_type} and not {AGENT_TYPE}."
                )


def _only_seems_to_bind(rule: GuardRule, agents: Sequence[Agent]) -> bool:
    # A coding agent never has these rights, so the sandbox enforces such a rule.
    is_enforced = rule.contained is False or rule.match.keys() & {"hosts", "credentials"}
    if is_enforced or rule.action == "allow" or not fnmatch.filter(UNBOUND_TOOLS, rule.tool):
        return False
    in_tenant = (agent for agent in agents if not rule.tenant or agent.tenant in rule.tenant)
    return any(not rule.agent or _is_among(agent, rule.agent) for agent in in_tenant)


def _is_among(agent: Agent, names: Sequence[str]) -> bool:
    return any(name.casefold() in (str(agent.id), agent.name.casefold()) for name in names)


def _route(name: str, model: ModelSettings) -> ModelRoute:
    is_anthropic, url = model.provider == "anthropic", model.address
    headers = {key.lower(): text for key, text in model.request_headers.items()}
    credential = Credential(
        name=f"models.{name}",
        url=URL(f"{url.removesuffix('/v1')}/v1" if is_anthropic else url),
        header="authorization",
        value=headers.pop("authorization", f"Bearer {model.key}"),
        secrets=secrets_of(model),
        methods=["POST"],
        tenants=(),
    )
    return ModelRoute(
        api="anthropic" if is_anthropic else "openai",
        model=model.model_name,
        credential=credential,
        headers=headers,
        query=dict(model.endpoint.query),
        timeout=model.effective_timeout,
    )
