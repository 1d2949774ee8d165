"""A coding agent from the settings. The code that runs it is imported at its first use."""

import asyncio
import contextlib
import importlib
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.coding_agents import programs
from sayso.adapters.coding_agents.definition import Definition
from sayso.runtime.core import diagnostics
from sayso.runtime.core.i18n import Text, as_text, sentences
from sayso.runtime.core.values import Person
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.ports.coding_agents import CodingAgentFailed
from sayso.runtime.ports.coding_process import AgentProcess, ModelUse
from sayso.runtime.ports.tool import Tool, ToolContext


@dataclass
class AcpAgent:
    name: str
    model: str
    agents: Sequence[str]
    tenants: Sequence[str]
    shell: Tool
    definition: Definition

    def check(self) -> None:
        self.find_program()

    def find_program(self) -> programs.Program:
        """Raises `CodingAgentFailed` with the reason if the agent cannot run on this machine."""
        if extra := diagnostics.missing_extra("acp", "acp"):
            raise CodingAgentFailed(Text("It needs {extra}", extra=extra))
        if self.definition.access.sandbox is None:
            raise CodingAgentFailed(
                Text("It needs the bubblewrap sandbox, which does not work on this machine.")
            )
        return programs.find(self.definition.command, self.definition.preset)

    @contextlib.asynccontextmanager
    async def running(
        self, context: ToolContext, uses: list[ModelUse]
    ) -> AsyncIterator[AgentProcess]:
        try:
            program = await asyncio.to_thread(self.find_program)
        except CodingAgentFailed as error:
            cannot = Text("The coding agent {name} cannot start.", name=self.name)
            raise CodingAgentFailed(sentences(cannot, as_text(error))) from None
        # The library builds hundreds of classes, which would hold up the event loop.
        await asyncio.to_thread(importlib.import_module, "sayso.adapters.coding_agents.launch")
        from sayso.adapters.coding_agents import launch

        async with launch.running(self.definition, program, context, uses) as process:
            yield process

    async def try_out(self) -> None:
        """Start it in an empty folder and open a session. It is not prompted, and has no model."""
        with tempfile.TemporaryDirectory() as folder:
            area = Workspaces(Path(folder).resolve()).area("trial", None)
            person = Person("web", "doctor", "doctor", tenant=self.tenants[0])
            async with self.running(
                ToolContext("trial", 0, person, area.path, area=area), []
            ) as it:
                await it.open_session(resume=False)
