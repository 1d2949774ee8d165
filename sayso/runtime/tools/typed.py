"""`TypedTool` is a tool whose arguments are a pydantic model, which gives its schema and checks."""

from abc import abstractmethod
from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from sayso.runtime.core.values import Json
from sayso.runtime.ports.tool import CallInfo, Result, Tool, ToolContext, ToolError, ToolSpec


class Arguments(BaseModel):
    # An argument that the card shows but the tool ignores would mislead the approver.
    model_config = ConfigDict(extra="forbid")


A = TypeVar("A", bound=Arguments)
# A built-in tool's bounds are far from real use, so the model hears of one only if it exceeds it.
_BOUNDS = ("minLength", "maxLength", "minimum", "exclusiveMinimum")
_OBVIOUS_DEFAULTS = (0, False, ".")  # A model assumes these for an argument that it leaves out.


class TypedTool(Tool, Generic[A]):
    def __init__(
        self,
        name: str,
        description: str,
        arguments: type[A],
        *,
        read_only: bool = False,
        repeatable: bool = False,
    ) -> None:
        schema = arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)  # Every request pays for each byte of the schema.
            alternatives = part.get("anyOf", [])
            if part.get("default", "") is None and alternatives[1:] == [{"type": "null"}]:
                del part["default"], part["anyOf"]  # It is enough that the argument is optional.
                part |= alternatives[0]
            if not self.added:
                _shorten(part)
        self.spec = ToolSpec(name, description, schema, read_only, repeatable or read_only)
        self._arguments = arguments

    def describe_call(self, arguments: Json, context: ToolContext) -> CallInfo:
        return self.inspect(self.parse(arguments), context)

    async def run(self, arguments: Json, context: ToolContext) -> str | Result:
        return await self.call(self.parse(arguments), context)

    def inspect(self, arguments: A, context: ToolContext) -> CallInfo:
        """Describe a call with parsed arguments for the guard."""
        return CallInfo(arguments.model_dump())

    @abstractmethod
    async def call(self, arguments: A, context: ToolContext) -> str | Result:
        """Run a call with parsed arguments."""

    def parse(self, arguments: Json) -> A:
        try:
            return self._arguments.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ToolError(f"Invalid arguments. {'; '.join(problems)}.") from None


def _shorten(schema: Json) -> None:
    """Drop what a model need not be told about an argument of a built-in tool."""
    for bound in _BOUNDS:
        schema.pop(bound, None)
        schema.get("items", {}).pop(bound, None)
    if schema.get("default") in _OBVIOUS_DEFAULTS:
        del schema["default"]
