"""The `processes` tool: lists, reads and stops a conversation's background commands."""

import asyncio
import re
from typing import Literal

from sayso.adapters.tools.shell import output
from sayso.adapters.tools.shell.tool import Shell
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

_DESCRIPTION = "List background commands, or read or stop one by id."
_LIST_FIRST = "Give the id of a background command. The action `list` shows them."


class ProcessesArguments(Arguments):
    action: Literal["list", "read", "stop"] | None = None
    id: str | None = None


class Processes(TypedTool[ProcessesArguments]):
    def __init__(self, shell: Shell) -> None:
        super().__init__("processes", _DESCRIPTION, ProcessesArguments, repeatable=True)
        self._shell, self.tenants = shell, shell.tenants

    def inspect(self, arguments: ProcessesArguments, context: ToolContext) -> CallInfo:
        given = arguments.model_dump(exclude_none=True) | {"action": _action(arguments)}
        return CallInfo(given, harmless=True)

    async def call(self, arguments: ProcessesArguments, context: ToolContext) -> str:
        background, area, action = self._shell.background, context.area, _action(arguments)
        if not (background and area):
            raise ToolError("There are background commands only in a conversation.")
        background.keep_alive(area)
        if action == "list":
            states = await background.states(context)
            return "\n".join(f"{name}: {state}" for name, state in states.items()) or (
                "No background command is running."
            )
        if not re.fullmatch("[0-9a-f]{8}", name := (arguments.id or "").strip()):
            raise ToolError(_LIST_FIRST)
        if action == "stop" and await background.stop(context, name):
            return f"{name} has been stopped."
        state = (await background.states(context)).get(name, "not running")
        log, characters = self._shell.log(name, area, context), self._shell.limits.output_characters
        try:
            text = await asyncio.to_thread(output.read_end, log.path, characters)
        except FileNotFoundError:
            raise ToolError(f"{name} has no log. {_LIST_FIRST}") from None
        return (
            f"{text.strip()}\n[{name}: {state}]\n[The whole output is in {log.shown_as}]".lstrip()
        )


def _action(arguments: ProcessesArguments) -> str:
    return arguments.action or ("read" if arguments.id else "list")
