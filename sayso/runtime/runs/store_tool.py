"""The base class of tools whose only effect is one transaction, such as `remember`."""

from abc import abstractmethod

from sayso.runtime.core.records import Run, Step
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.tools.typed import A, TypedTool
from sayso.runtime.unit_of_work import UnitOfWork


class StoreTool(TypedTool[A]):
    """A tool that the worker runs by calling `apply` inside a transaction, rather than `call`."""

    @abstractmethod
    def apply(self, arguments: A, work: UnitOfWork, run: Run, step: Step) -> str:
        """Make the change, and return the call's result.

        This may run again after a crash, so it must be idempotent: derive any new id from the call.
        """

    async def call(self, arguments: A, context: ToolContext) -> str:
        raise ToolError("Only the engine can make this call.")
