"""`ask_user`: the run rests on a decision whose answer is the call's result."""

from typing import Annotated

from pydantic import Field, StringConstraints

from sayso.runtime.approval.cards import MAX_CHOICES
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class Asked(Arguments):
    question: Words
    choices: list[Words] | None = Field(None, max_length=MAX_CHOICES)


class AskUser(TypedTool[Asked]):
    outside = False

    def __init__(self) -> None:
        about = "Ask the user for what you need to go on. They pick a choice or type an answer."
        super().__init__("ask_user", about, Asked, read_only=True)

    async def call(self, arguments: Asked, context: ToolContext) -> str:
        raise ToolError("Only the engine can ask.")  # `calls` puts it as a question instead.
