"""Assembles one message from the events of an Anthropic Messages stream."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import orjson

from sayso.adapters.models import reply
from sayso.adapters.models.anthropic.transcript import EXTRAS, THINKING, Transcript
from sayso.adapters.models.reasoning_tags import ReasoningSplitter
from sayso.adapters.models.reply import MAX_CALLS, MAX_REPLY_CHARACTERS, PartialCall
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Json, Message, Usage
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, ContextOverflow, Listener, ModelError
from sayso.runtime.ports.tool import ToolSpec

_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


@dataclass
class _Block:
    start: Json
    pieces: dict[str, list[str]] = field(default_factory=dict)

    def whole(self) -> Json:
        return self.start | {name: "".join(pieces) for name, pieces in self.pieces.items()}


class MessagesAssembler:
    thinking = False  # Never set, because this API sends pings while the model thinks.

    def __init__(
        self, model: str, listener: Listener, tools: Sequence[ToolSpec], adaptations: Adaptations
    ) -> None:
        self.size = 0
        # The splitter is dropped once a signed thinking block arrives, because the text beside such
        # a block must be sent back unchanged.
        self._splitter: ReasoningSplitter | None = ReasoningSplitter(listener, adaptations)
        self._model, self._listener, self._tools = model, listener, tools
        self._blocks: dict[int, _Block] = {}
        self._calls = 0
        self._counts: dict[str, int] = {}
        self._stop: Json = {}
        self._ended = False

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                if name := _DELTA_FIELDS.get(delta["type"]):
                    self._append(self._blocks[event["index"]], name, delta[name])
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "message_start":
                self._update_counts(event["message"].get("usage"))
            case "message_delta":
                self._update_counts(event.get("usage"))
                self._stop = event["delta"]
            case "message_stop":
                self._ended = True
        if self.size > MAX_REPLY_CHARACTERS or self._calls > MAX_CALLS:
            raise reply.too_large(self._model)

    def _start(self, index: int, start: Json) -> None:
        block = self._blocks[index] = _Block(start)
        self.size += len(start["type"]) + len(start.get("data") or "")
        self._calls += start["type"] == "tool_use"
        if self._splitter and start["type"] in THINKING:
            self._splitter.end()
            self._splitter = None
        for name in ("text", "thinking"):
            self._append(block, name, start.get(name))

    def _append(self, block: _Block, name: str, piece: str | None) -> None:
        if not piece:
            return
        self.size += len(piece)
        block.pieces.setdefault(name, []).append(piece)
        if name == "text" and self._splitter:
            self._splitter.feed(piece)
        elif name == "text":
            self._listener.write(piece)
        elif name == "thinking":
            self._listener.think(piece)

    def _update_counts(self, usage: Json | None) -> None:
        """Merge usage counts. They are running totals, and a later event may omit some."""
        self._counts |= {name: n for name, n in (usage or {}).items() if isinstance(n, int) and n}

    def result(self, transcript: Transcript) -> Completion:
        cut = self._check_stop_reason() == "max_tokens"
        blocks = [block.whole() for block in self._blocks.values()]
        text = "".join(block.get("text") or "" for block in blocks if block["type"] == "text")
        if self._splitter:
            text = self._splitter.end()
        calls = tuple(
            _draft(block).to_call(self._tools, cut_short=cut and block is blocks[-1])
            for block in blocks
            if block["type"] == "tool_use"
        )
        if cut and not calls:
            text = reply.mark_truncated(self._model, text, self._listener)
        message = Message("assistant", text, calls, model=self._model)
        if any(block["type"] in THINKING for block in blocks):
            kept = {"seal": transcript.seal(message), "blocks": _layout(blocks)}
            message = replace(message, extras={EXTRAS: kept})
        return Completion(message, self.usage)

    def _check_stop_reason(self) -> object:
        reason = self._stop.get("stop_reason")
        if reason is None and not self._ended:
            raise reply.broken_off(self._model)
        if reason == "refusal":
            why = (self._stop.get("stop_details") or {}).get("explanation") or ""
            raise ModelError(f"{self._model} declined to answer. {why}".strip())
        if reason == "model_context_window_exceeded":
            raise ContextOverflow(f"{self._model} ran out of context in mid-reply.")
        if reason == "schema_enforcement_failed":
            raise ModelError(
                Text("{model} could not keep to the reply's schema.", model=self._model),
                transient=True,
            )
        return reason

    @property
    def usage(self) -> Usage:
        """Anthropic reports cached tokens separately from input tokens. `Usage` includes them."""
        count = self._counts.get
        cached = count("cache_read_input_tokens", 0)
        written = count("cache_creation_input_tokens", 0)
        prompt = count("input_tokens", 0) + written + cached
        return Usage(prompt, count("output_tokens", 0), cached, cache_write_tokens=written)


def _draft(block: Json) -> PartialCall:
    arguments = block.get("partial_json") or orjson.dumps(block.get("input")).decode()
    return PartialCall(None, None, str(block.get("name")), [arguments])


def _layout(blocks: list[Json]) -> list[Json]:
    """Keep the thinking blocks themselves, and only the positions of the text and tool calls."""
    layout = []
    for block in blocks:
        if block["type"] in THINKING:
            layout.append(block)
        elif block["type"] == "text":
            layout.append({"type": "text", "length": len(block.get("text") or "")})
        elif block["type"] == "tool_use":
            layout.append({"type": "tool_use"})
    return layout
