"""The two tools by which the guard judges a coding agent. Sayso never runs either of them."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.coding_agents import OTHER_TOOL, START_TOOL, CodingAgent, StartTool
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError
from sayso.runtime.tools.typed import A, Arguments, TypedTool

_CHANGING_KINDS = ("edit", "delete", "move")


class StartArguments(Arguments):
    name: str
    task: str = ""
    delegated: bool = False


class OtherArguments(Arguments):
    kind: str = "other"
    title: str = ""
    command: str | None = None
    paths: list[str] = Field(default_factory=list)
    input: Any = None
    diff: str | None = None


class _JudgedOnly(TypedTool[A]):
    workspace_use = "changes"

    def is_offered_to(self, agent: Agent) -> bool:
        return False

    async def call(self, arguments: A, context: ToolContext) -> str:
        raise ToolError("Only a coding agent makes this call.")


class StartCodingAgent(_JudgedOnly[StartArguments], StartTool):
    def __init__(self, coding_agents: Sequence[CodingAgent]) -> None:
        super().__init__(START_TOOL, "Start a coding agent.", StartArguments)
        self.coding_agents = coding_agents

    def inspect(self, arguments: StartArguments, context: ToolContext) -> CallInfo:
        return CallInfo(
            arguments.model_dump(),
            # As a sub-agent, it could otherwise do unasked what the rules forbid its caller.
            contained=not arguments.delegated,
            summary=_describe_start(arguments.name, context.area),
            caution=Text("It can read and change files there, and run commands, without asking"),
        )


class OtherCall(_JudgedOnly[OtherArguments]):
    def __init__(self) -> None:
        super().__init__(OTHER_TOOL, "Another call of a coding agent.", OtherArguments)

    def inspect(self, arguments: OtherArguments, context: ToolContext) -> CallInfo:
        changes = arguments.kind in _CHANGING_KINDS or arguments.diff
        parts: list[tuple[str, dict[str, Any]]] = []
        for path in (path for path in arguments.paths if not path.startswith("/")):
            if changes:
                parts.append(("write_file", {"path": path, "content": ""}))
                parts.append(("edit_file", {"path": path, "old": " ", "new": ""}))
            else:
                parts.append(("read_file", {"path": path}))
        parts += [("shell", {"command": arguments.command})] if arguments.command else []
        return CallInfo(
            arguments.model_dump(exclude_none=True),
            contained=True,
            summary=Text("Let the coding agent make this call in its sandbox."),
            includes=tuple(parts),
        )


def _describe_start(name: str, area: WorkArea | None) -> Text:
    if area is None or area.kind == "own":
        return Text("Let the coding agent {name} work in this conversation's folder.", name=name)
    if area.kind == "shared":
        return Text(
            "Let the coding agent {name} work in the real folder of {workspace}.",
            name=name,
            workspace=area.name,
        )
    return Text(
        "Let the coding agent {name} work in this conversation's copy of {workspace}.",
        name=name,
        workspace=area.name,
    )
