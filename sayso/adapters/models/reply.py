"""Reply handling that all providers share: size limits, tool calls and truncated replies."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import orjson

from sayso.adapters.models.dialect import wire_name
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.json_checks import deeper_than
from sayso.runtime.core.values import Json, ToolCall, Usage, fix_surrogates
from sayso.runtime.ports.model import Listener, ModelError
from sayso.runtime.ports.tool import ToolSpec

MAX_REPLY_CHARACTERS = 4_000_000
MAX_CALLS = 128
MAX_ARGUMENT_DEPTH = 32
CUT_OFF = "[The reply was cut off by the model's output limit.]"


class NoRoomToAnswer(ModelError):
    """The model reached its output limit before it began to answer."""

    def __init__(self, text: str) -> None:
        super().__init__(text, transient=True)
        self.retries, self.billed = 1, True


@dataclass
class PartialCall:
    """A tool call whose name and arguments are still being streamed."""

    index: object
    id: object
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extras: Json = field(default_factory=dict)

    def parse_arguments(self) -> Json | None:
        try:
            value = orjson.loads(fix_surrogates("".join(self.pieces)).strip() or "{}")
        except orjson.JSONDecodeError:
            return None
        if value is None:
            return {}
        usable = isinstance(value, dict) and not deeper_than(value, MAX_ARGUMENT_DEPTH)
        return value if usable else None

    def to_call(self, tools: Sequence[ToolSpec], *, cut_short: bool) -> ToolCall:
        tool = next((spec.name for spec in tools if wire_name(spec.name) == self.name), self.name)
        arguments, defect = self.parse_arguments(), None
        if cut_short and not arguments:
            defect = "The arguments were cut off by the output limit. Send less at a time."
        elif arguments is None:
            defect = "The arguments were not one complete JSON object."
        own_id = f"call_{os.urandom(10).hex()}"
        return ToolCall(own_id, tool, arguments or {}, defect, self.extras)


@contextmanager
def attach_usage(usage: Usage) -> Iterator[None]:
    """Attach the usage to any `ModelError`, because an unusable reply is billed too."""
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
    """Return the error for a filtered reply. An empty one is retried like any empty reply."""
    text = Text("The provider's content filter stopped the reply of {model}.", model=model)
    error = ModelError(text, transient=empty)
    error.retries = 1
    return error


def mark_truncated(model: str, text: str, listener: Listener) -> str:
    """Append a note to a truncated answer, so that nobody mistakes it for a complete one."""
    if not text.strip():
        raise NoRoomToAnswer(
            Text(
                "{model} reached its output limit before it began to answer. Raise its max_tokens, "
                "or lower its thinking.",
                model=model,
            )
        )
    fences = sum(line.startswith("```") for line in text.splitlines())
    closing_fence = "\n```" if fences % 2 else ""
    note = f"{closing_fence}\n\n{CUT_OFF}"
    listener.write(note)
    return text + note
