"""What holds for a reply from any provider: its limits, its calls, and how a cut one is shown."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import orjson

from sayso.adapters.models.dialect import wire_name
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.json_checks import deeper_than
from sayso.runtime.core.values import Json, ToolCall, Usage, well_formed
from sayso.runtime.ports.model import Listener, ModelError
from sayso.runtime.ports.tool import ToolSpec

MAX_REPLY_CHARACTERS = 4_000_000
MAX_CALLS = 128
MAX_ARGUMENT_DEPTH = 32
CUT_OFF = "[The reply was cut off by the model's output limit.]"


class NoRoomToAnswer(ModelError):
    """The output limit came before the first word of an answer."""

    def __init__(self, text: str) -> None:
        super().__init__(text, transient=True)
        self.retries, self.billed = 1, True


@dataclass
class Draft:
    """A call that is still arriving."""

    index: object
    id: object
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extras: Json = field(default_factory=dict)

    def parsed(self) -> Json | None:
        try:
            value = orjson.loads(well_formed("".join(self.pieces)).strip() or "{}")
        except orjson.JSONDecodeError:
            return None
        if value is None:
            return {}
        usable = isinstance(value, dict) and not deeper_than(value, MAX_ARGUMENT_DEPTH)
        return value if usable else None

    def finished(self, tools: Sequence[ToolSpec], *, cut_short: bool) -> ToolCall:
        tool = next((spec.name for spec in tools if wire_name(spec.name) == self.name), self.name)
        arguments, defect = self.parsed(), None
        if cut_short and not arguments:
            defect = "The arguments were cut off by the output limit. Send less at a time."
        elif arguments is None:
            defect = "The arguments were not one complete JSON object."
        own_id = f"call_{os.urandom(10).hex()}"
        return ToolCall(own_id, tool, arguments or {}, defect, self.extras)


@contextmanager
def charged(usage: Usage) -> Iterator[None]:
    """A reply that turns out to be useless is paid for all the same."""
    try:
        yield
    except ModelError as error:
        error.usage = usage
        raise


def too_large(model: str) -> ModelError:
    return ModelError(
        Text(
            "The reply of {model} passed the limit of {characters} characters or {calls} tool "
            "calls.",
            model=model,
            characters=f"{MAX_REPLY_CHARACTERS:,}",
            calls=MAX_CALLS,
        )
    )


def broken_off(model: str) -> ModelError:
    return ModelError(
        Text("The reply of {model} broke off before its end.", model=model), transient=True
    )


def filtered(model: str, *, empty: bool) -> ModelError:
    """Like any other empty reply, an empty one is worth one more try."""
    text = Text("The provider's content filter stopped the reply of {model}.", model=model)
    error = ModelError(text, transient=empty)
    error.retries = 1
    return error


def marked_as_cut(model: str, text: str, listener: Listener) -> str:
    """Most of a long answer is worth having, as long as nobody takes it for the whole."""
    if not text.strip():
        raise NoRoomToAnswer(
            Text(
                "{model} reached its output limit before it began to answer. Raise its max_tokens, "
                "or lower its thinking.",
                model=model,
            )
        )
    fences = sum(line.startswith("```") for line in text.splitlines())
    note = "\n```" * (fences % 2) + f"\n\n{CUT_OFF}"
    listener.write(note)
    return text + note
