"""A tool whose whole effect is one transaction of the engine."""

from abc import abstractmethod

from sayso.runtime.core.records import Run, Step
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.tools.typed import A, TypedTool
from sayso.runtime.unit_of_work import UnitOfWork


class StoreTool(TypedTool[A]):
    @abstractmethod
    def apply(self, arguments: A, work: UnitOfWork, run: Run, step: Step) -> str:
        """Runs under the fence, and again after a crash: key what it adds by the call's id."""

    async def call(self, arguments: A, context: ToolContext) -> str:
        raise ToolError("Only the engine can make this call.")
