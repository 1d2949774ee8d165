"""Build one message from a chat-completions stream, however a server cuts or labels it.

Every field is optional. What arrived decides what the reply is; the finish reason only explains.
"""

import os
from dataclasses import dataclass, field
from typing import Any

import orjson

from sayso.runtime.ports.model import Completion, Listener, ModelError
from sayso.runtime.values import Json, Message, ToolCall, Usage

MAX_REPLY_CHARACTERS = 4_000_000
MAX_CALLS = 128
MAX_ARGUMENT_DEPTH = 32
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_OPEN, _CLOSE = "<think>", "</think>"


@dataclass
class _Call:
    index: object
    id: object
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extras: Json = field(default_factory=dict)

    def parsed(self) -> Json | None:
        try:
            value = orjson.loads("".join(self.pieces).strip() or "{}")
        except orjson.JSONDecodeError:
            return None
        if value is None:
            return {}
        return value if isinstance(value, dict) and _shallow(value, MAX_ARGUMENT_DEPTH) else None


def _shallow(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_shallow(item, depth - 1) for item in items)


class _ThinkBlock:
    """Parts a leading `<think>…</think>` from the answer. A later one is ordinary text."""

    def __init__(self, listener: Listener) -> None:
        self.answer: list[str] = []
        self._listener = listener
        self._held = ""
        self._state = "start"

    def feed(self, text: str) -> None:
        if self._state != "answer":
            text = self._advance(self._held + text)
        if text:
            self.answer.append(text)
            self._listener.write(text)

    def _advance(self, text: str) -> str:
        """Consume what comes before the answer, and return the rest."""
        self._held = ""
        if self._state == "start":
            text = text.lstrip()
            if _OPEN.startswith(text):
                self._held = text
                return ""
            if text.startswith(_OPEN):
                self._state, text = "thinking", text.removeprefix(_OPEN)
        if self._state == "thinking":
            thought, closed, text = text.partition(_CLOSE)
            if not closed:
                thought, self._held = thought[: -len(_CLOSE)], thought[-len(_CLOSE) :]
            if thought:
                self._listener.think(thought)
            if not closed:
                return ""
            self._state = "closed"
        if text := text.lstrip():
            self._state = "answer"
        return text

    def end(self) -> str:
        if self._state == "start":
            self._state = "answer"
            self.feed(self._held)
        return "".join(self.answer)


class Assembler:
    def __init__(self, model: str, listener: Listener) -> None:
        self.size = 0  # Grows only with real progress; keep-alives leave it as it is.
        self._model, self._listener = model, listener
        self._text = _ThinkBlock(listener)
        self._reasoning: dict[str, list[str]] = {}
        self._calls: list[_Call] = []
        self._usage = Usage()
        self._finish: object = None

    def feed(self, chunk: Json) -> None:
        if usage := chunk.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            self._usage = Usage(
                int(usage.get("prompt_tokens") or 0),
                int(usage.get("completion_tokens") or 0),
                int(details.get("cached_tokens") or 0),
            )
        if not (choices := chunk.get("choices")):
            return
        self._finish = choices[0].get("finish_reason") or self._finish
        delta = choices[0].get("delta") or choices[0].get("message") or {}
        for name in _REASONING_FIELDS:
            if (thought := delta.get(name)) and isinstance(thought, str):
                self.size += len(thought)
                self._reasoning.setdefault(name, []).append(thought)
                self._listener.think(thought)
                break
        if text := delta.get("content") or delta.get("refusal"):
            if isinstance(text, list):
                text = "".join(part.get("text") or "" for part in text)
            self.size += len(text)
            self._text.feed(text)
        for call in delta.get("tool_calls") or ():
            self._feed_call(call)
        if self.size > MAX_REPLY_CHARACTERS or len(self._calls) > MAX_CALLS:
            raise ModelError(
                f"The reply of {self._model} passed the limit of "
                f"{MAX_REPLY_CHARACTERS:,} characters or {MAX_CALLS} tool calls."
            )

    def _feed_call(self, delta: Json) -> None:
        function = delta.get("function") or {}
        name = str(function.get("name") or "")
        piece: Any = function.get("arguments") or ""
        if not isinstance(piece, str):
            piece = orjson.dumps(piece).decode()
        call = self._call_for(delta.get("index"), delta.get("id") or None, name, piece)
        self.size += len(piece) + (0 if call.name else len(name))
        call.name = call.name or name
        call.pieces.append(piece)
        call.extras |= {
            key: value
            for key, value in delta.items()
            if key not in ("index", "id", "type", "function") and value is not None
        }

    def _call_for(self, index: object, id_: object, name: str, piece: str) -> _Call:
        """The call that a delta continues, or a new one. Servers omit and reuse both labels."""
        for call in reversed(self._calls):
            if (
                id_ is not None
                and (call.index, call.id) == (index, id_)
                and name in ("", call.name)
            ):
                return call
        last = next((c for c in reversed(self._calls) if index in (None, c.index)), None)
        if last and name and last.name:
            relabelled = name != last.name or (id_ is not None and last.id is not None)
            reopened = piece.lstrip().startswith("{") and any(last.pieces)
            if (relabelled or reopened) and last.parsed() is not None:
                last = None
        if last is None:
            self._calls.append(last := _Call(index, id_))
        return last

    def result(self) -> Completion:
        calls = tuple(self._finished(call) for call in self._calls if call.name)
        extras = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        message = Message("assistant", self._text.end(), calls, model=self._model, extras=extras)
        return Completion(message, self._usage)

    def _finished(self, call: _Call) -> ToolCall:
        arguments, defect = call.parsed(), None
        cut_short = self._finish == "length" and call is self._calls[-1]
        if cut_short and not arguments:
            defect = "The arguments were cut off by the output limit. Send less at a time."
        elif arguments is None:
            defect = "The arguments were not one complete JSON object."
        own_id = f"call_{os.urandom(10).hex()}"
        return ToolCall(own_id, call.name, arguments or {}, defect, call.extras)
