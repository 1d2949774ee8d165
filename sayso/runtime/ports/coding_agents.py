"""The port for coding agents: programs such as Claude Code, which have a tool loop of their own.

The types for a running agent are in `coding_process`, which is imported only when one runs.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Protocol

from sayso.runtime.core.errors import Conflict, Forbidden
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent
from sayso.runtime.ports.tool import Tool, ToolContext

if TYPE_CHECKING:
    from sayso.runtime.ports.coding_process import AgentProcess, ModelUse

AGENT_TYPE = "acp"
# The guard sees the start of a coding agent as a call of the first tool. The second stands for any
# of its calls that no single built-in tool describes. No model is offered either.
START_TOOL, OTHER_TOOL = "coding_agent", "coding_agent_call"
# A coding agent can do what these tools do, whether or not it asks first.
UNBOUND_TOOLS = (
    OTHER_TOOL,
    *"shell read_file list_files search_files write_file edit_file".split(),
)
ONLY_IF_IT_ASKS = (
    "A coding agent can read, write and run commands in its sandbox without asking, and no rule "
    "stops that. Rules for coding_agent bind its start. In a private copy, rules for "
    "apply_changes, write_file and edit_file bind what is applied."
)


class CodingAgentFailed(Conflict):
    """The coding agent could not start, or did not finish its turn. The message names the cause."""


class CodingAgent(Protocol):
    """One coding agent from the settings."""

    name: str
    model: str  # Its model's name in the settings.
    agents: Sequence[str]  # The names or ids of the agents that run it.
    tenants: Sequence[str]
    shell: Tool  # It describes the agent's commands, whose sandbox is not that of `[shell]`.

    def check(self) -> None:
        """Raise `CodingAgentFailed` if it cannot run on this machine."""

    def running(
        self, context: ToolContext, uses: "list[ModelUse]"
    ) -> "AbstractAsyncContextManager[AgentProcess]":
        """Run the agent in its sandbox. Each model request is added to `uses` when it ends."""


class StartTool(Tool):
    """The tool named `START_TOOL`. It holds the coding agents, which are replaced along with it."""

    coding_agents: Sequence[CodingAgent] = ()


def coding_agents_in(tools: Mapping[str, Tool]) -> Sequence[CodingAgent]:
    return start.coding_agents if isinstance(start := tools.get(START_TOOL), StartTool) else ()


def choose(tools: Mapping[str, Tool], agent: Agent) -> CodingAgent:
    """Return the coding agent that lists this agent, or has its name, or is the only one."""
    own = {str(agent.id), agent.name.casefold()}
    every = coding_agents_in(tools)
    listing = [each for each in every if own & {name.casefold() for name in each.agents}]
    namesakes = [each for each in every if each.name.casefold() in own]
    only = every if len(every) == 1 and not every[0].agents else []
    if not (found := listing or namesakes or only):
        raise Conflict(
            Text(
                "The agent {name} has no coding agent. List it in the agents of a "
                "[coding_agents.NAME] table in the settings.",
                name=agent.name,
            )
        )
    if agent.tenant not in found[0].tenants:
        raise Forbidden(
            Text("This tenant may not use the coding agent {name}.", name=found[0].name)
        )
    return found[0]
