"""Describes and judges calls as the gateway would, without running them or starting a server."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import orjson

from sayso.config import Settings
from sayso.runtime.admin.agents import FIRST_NAME
from sayso.runtime.approvals.guard import Asker, Guard, Verdict, strictest
from sayso.runtime.core.errors import Invalid, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent
from sayso.runtime.core.values import DEFAULT_TENANT, FIRST_AGENT, WEB, Address, Json, Person
from sayso.runtime.ports.coding_agents import AGENT_TYPE, choose
from sayso.runtime.ports.tool import CallInfo, Tool, ToolContext, ToolError, ToolSpec
from sayso.runtime.tools.toolbox import Toolbox
from sayso.wiring import mcp, stand_ins
from sayso.wiring.guard import guard
from sayso.wiring.tools import toolbox
from sayso.wiring.workspaces import build_workspaces


@dataclass(frozen=True, slots=True)
class TrialCall:
    spec: ToolSpec
    info: CallInfo
    asker: Asker
    in_copy: bool
    callers: tuple[Asker, ...] = ()  # For a sub-agent's call, the agents above it.
    parts: tuple["TrialCall", ...] = ()  # The calls of other tools that this one amounts to.
    by_coding_agent: bool = False

    def judged_by(self, rules: Guard) -> Verdict:
        return strictest(
            [
                rules.judge(call.spec, call.info, asker, in_copy=self.in_copy)
                for call in (self, *self.parts)
                for asker in (self.asker, *self.callers)
            ]
        )


def with_coming_agents(settings: Settings, stored: Sequence[Agent]) -> list[Agent]:
    """Return the stored agents, and those that the next start will add."""
    marked = next((key for key, each in settings.workspaces.items() if each.first_agent), None)
    first = Agent(id=FIRST_AGENT, tenant=DEFAULT_TENANT, name=FIRST_NAME, workspace=marked)
    agents = list(stored) or [first]
    if settings.coding_agents:
        from sayso.wiring import coding_agents

        for new in coding_agents.own_agents(settings):
            if not any((new.tenant, new.name) == (agent.tenant, agent.name) for agent in agents):
                agents.append(replace(new, id=max(agent.id for agent in agents) + 1))
    return agents


class Trial:
    def __init__(
        self, settings: Settings, agents: Sequence[Agent], tools: Toolbox | None = None
    ) -> None:
        """`tools` are those of a running gateway. By default, they are built anew."""
        self.settings, self._workspaces = settings, build_workspaces(settings)
        if tools is None:
            stand_ins.add_search_tools(tools := toolbox(settings))
        self.tools, self.rules = tools, guard(settings, tools)
        self._agents = with_coming_agents(settings, agents)

    def typed_call(
        self, tool: str, arguments: Json, person: str, agent: str, tenant: str, chat: str | None
    ) -> TrialCall:
        """Describe a call that a person has typed. Raises `Refused` if it cannot be judged."""
        found, address = self._agent(tenant, agent), None
        if chat:
            channel, chat_id = self._split("chat", chat, [*self.settings.channels])
            address = Address(channel, chat_id)
        channel, user = self._split("person", person, [*self.settings.channels, WEB])
        asker = Asker(Person(channel, user, user, tenant=tenant), found.id, found.name, address)
        if tool in self.tools:
            arguments = _with_declared_types(self.tools[tool], arguments)
        return self.call(tool, arguments, asker, found.workspace)

    def call(self, name: str, arguments: Json, asker: Asker, workspace: str | None) -> TrialCall:
        """Raises `Refused` if there is no such tool, or if it refuses the arguments."""
        area = self._workspaces.area(
            "chat", workspace if workspace in self._workspaces.named else None
        )
        agent = next((agent for agent in self._agents if agent.id == asker.agent_id), None)
        is_coding = agent is not None and agent.agent_type == AGENT_TYPE
        tool = self.tools.get(name)
        if agent and is_coding and name == "shell":
            tool = choose(self.tools, agent).shell
        if tool is None:
            if not name.startswith(tuple(mcp.prefixes(self.settings))):
                known = ", ".join(self.tools)
                why = Text(
                    "There is no tool called {name}. There is: {known}.",
                    name=repr(name),
                    known=known,
                )
                raise NotFound(why, field="tool")
            return TrialCall(
                ToolSpec(name, "", {}), CallInfo(arguments), asker, area.kind == "copy"
            )
        # A copy does not exist yet, so links are resolved in its real folder.
        folder = area.named.path if area.named else area.path
        context = ToolContext(
            "", asker.agent_id, asker.person, folder, area=area, agent_name=asker.agent_name
        )
        try:
            info = tool.describe_call(arguments, context)
        except ToolError as error:
            why = Text("The tool refuses this before any rule is tried. {error}", error=error)
            raise Invalid(why, field="arguments") from None
        parts = tuple(self.call(*part, asker, workspace) for part in info.includes)
        in_copy = area.kind == "copy"
        return TrialCall(tool.spec, info, asker, in_copy, parts=parts, by_coding_agent=is_coding)

    @staticmethod
    def _split(what: str, text: str, channels: list[str]) -> tuple[str, str]:
        channel, _, own_id = text.partition(":")
        if channel not in channels or not own_id:
            known = ", ".join(channels) or "none"
            why = Text(
                "A {what} is CHANNEL:ID, where CHANNEL is one of: {known}.", what=what, known=known
            )
            raise Invalid(why, field=what)
        return channel, own_id

    def _agent(self, tenant: str, name: str) -> Agent:
        agents = [agent for agent in self._agents if agent.tenant == tenant]
        for agent in agents:
            if name.casefold() in (str(agent.id), agent.name.casefold()):
                return agent
        names = ", ".join(agent.name for agent in agents) or "none"
        why = Text(
            "The tenant {tenant} has no agent {name}. It has: {names}.",
            tenant=tenant,
            name=repr(name),
            names=names,
        )
        raise NotFound(why, field="agent")


def _with_declared_types(tool: Tool, given: Json) -> Json:
    """Read a text as JSON where the tool wants another type, as for `background=true`."""
    arguments = dict(given)
    for name, schema in tool.spec.parameters.get("properties", {}).items():
        if isinstance(given.get(name), str) and schema.get("type") != "string":
            with contextlib.suppress(ValueError):  # The tool reports a bad value.
                arguments[name] = orjson.loads(given[name])
    return arguments
