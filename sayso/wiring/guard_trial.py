"""Describes and judges calls as the gateway would, without running them or starting a server."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from sayso.config import Settings
from sayso.runtime.admin.agents import FIRST_NAME
from sayso.runtime.approvals.guard import Asker, Guard, Verdict, strictest
from sayso.runtime.core.errors import Invalid, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent
from sayso.runtime.core.values import FIRST_AGENT, WEB, Address, Json, Person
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

    def judged_by(self, rules: Guard) -> Verdict:
        askers = (self.asker, *self.callers)
        return strictest(
            [rules.judge(self.spec, self.info, asker, in_copy=self.in_copy) for asker in askers]
        )


class Trial:
    def __init__(
        self, settings: Settings, agents: Sequence[Agent], tools: Toolbox | None = None
    ) -> None:
        """`tools` are those of a running gateway. By default, they are built anew."""
        self.settings, self._workspaces = settings, build_workspaces(settings)
        if tools is None:
            stand_ins.add_search_tools(tools := toolbox(settings))
        self.tools, self.rules, self._agents = tools, guard(settings, tools), agents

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
        if (tool := self.tools.get(name)) is None:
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
        return TrialCall(tool.spec, info, asker, area.kind == "copy")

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
        # Before the first start there are none, so assume the first agent as it will be made.
        marked = (key for key, each in self.settings.workspaces.items() if each.first_agent)
        first = Agent(id=FIRST_AGENT, tenant=tenant, name=FIRST_NAME, workspace=next(marked, None))
        agents = [agent for agent in self._agents or [first] if agent.tenant == tenant]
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
