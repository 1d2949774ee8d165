"""Assembles one message from a chat-completions stream, tolerating the differences of servers.

Every field is optional. The content that arrived decides what the reply is, and the finish reason
is used only to detect errors and truncation.
"""

from collections.abc import Sequence
from typing import Any

import orjson

from sayso.adapters.models import reply
from sayso.adapters.models.dialect import PROVIDER_IDS
from sayso.adapters.models.reasoning_tags import ReasoningSplitter
from sayso.adapters.models.reply import MAX_CALLS, MAX_REPLY_CHARACTERS, PartialCall
from sayso.runtime.core.values import Json, Message, Usage
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, Listener
from sayso.runtime.ports.tool import ToolSpec

_REASONING_FIELDS = ("reasoning_content", "reasoning")
STATE_FIELDS = (*_REASONING_FIELDS, "reasoning_details", "extra_content")
_FAILED = ("error", "abort", "insufficient_system_resource", "function_call_filter")


class ChatAssembler:
    thinking = False  # This API does not announce hidden reasoning.

    def __init__(
        self,
        model: str,
        listener: Listener,
        tools: Sequence[ToolSpec] = (),
        adaptations: Adaptations | None = None,
    ) -> None:
        self.size = 0  # The characters received so far. Keep-alive events do not increase it.
        self._model, self._listener, self._tools = model, listener, tools
        self._splitter = ReasoningSplitter(listener, adaptations)
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._extras: Json = {}
        self._calls: list[PartialCall] = []
        self.usage = Usage()
        self._finish: object = None

    def feed(self, chunk: Json) -> None:
        if usage := chunk.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            prompt = int(usage.get("prompt_tokens") or 0)
            # Gemini and xAI count thinking in the total, but not in the completion.
            rest = int(usage.get("total_tokens") or 0) - prompt if prompt else 0
            self.usage = Usage(
                prompt,
                max(int(usage.get("completion_tokens") or 0), rest),
                int(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0),
                cache_write_tokens=int(details.get("cache_write_tokens") or 0),
            )
        if not (choices := chunk.get("choices")):
            return
        self._finish = choices[0].get("finish_reason") or self._finish
        delta = choices[0].get("delta") or choices[0].get("message") or {}
        if len(delta) > 1 or "content" not in delta:  # Most chunks hold nothing but text.
            self._feed_reasoning(delta)
        if text := delta.get("content") or delta.get("refusal"):
            if isinstance(text, list):
                text = self._feed_parts(text)
            self.size += len(text)
            self._splitter.feed(text)
        for call in delta.get("tool_calls") or ():
            self._feed_call(call)
        if self.size > MAX_REPLY_CHARACTERS or len(self._calls) > MAX_CALLS:
            raise reply.too_large(self._model)

    def _feed_parts(self, parts: list[Json]) -> str:
        """Return the text of a list of content parts. Mistral's may also hold its thinking."""
        inner = (piece for part in parts for piece in part.get("thinking") or ())
        if thought := "".join(p if isinstance(p, str) else p.get("text") or "" for p in inner):
            self.size += len(thought)
            self._listener.think(thought)
        return "".join(part.get("text") or "" for part in parts)

    def _feed_reasoning(self, delta: Json) -> None:
        shown = ""
        for name in _REASONING_FIELDS:
            if (thought := delta.get(name)) and isinstance(thought, str):
                self._reasoning.setdefault(name, []).append(shown := thought)
                break
        self.size += len(shown)
        for detail in delta.get("reasoning_details") or ():
            words = detail.get("text") or detail.get("summary") or ""
            self.size += len(words) + len(detail.get("data") or "")
            shown = shown or words
            self._feed_detail(detail)
        if extra := delta.get("extra_content"):
            self._extras["extra_content"] = extra
        if shown:
            self._splitter.note_separate_reasoning()
            self._listener.think(shown)

    def _feed_detail(self, detail: Json) -> None:
        """Merge the pieces of an OpenRouter reasoning block, which is signed as a whole."""
        last = self._details[-1] if self._details else {}
        same = all(last.get(label) == detail.get(label) for label in ("type", "index"))
        if not (last and same) or last.get("signature") or "data" in detail:
            self._details.append(dict(detail))
            return
        for key, value in detail.items():
            if key in ("text", "summary"):
                last[key] = (last.get(key) or "") + (value or "")
            elif value:
                last[key] = value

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

    def _call_for(self, index: object, id_: object, name: str, piece: str) -> PartialCall:
        """Return the call that a delta continues, or a new one.

        Servers omit and reuse indexes and ids.
        """
        for call in reversed(self._calls):
            if (
                id_ is not None
                and (call.index, call.id) == (index, id_)
                and name in ("", call.name)
            ):
                return call
        last = next((c for c in reversed(self._calls) if index in (None, c.index)), None)
        if last and name and last.name:
            has_new_label = name != last.name or (id_ is not None and last.id is not None)
            starts_new_object = piece.lstrip().startswith("{") and any(last.pieces)
            if (has_new_label or starts_new_object) and last.parse_arguments() is not None:
                last = None
        if last is None:
            self._calls.append(last := PartialCall(index, id_))
        return last

    @property
    def ended(self) -> bool:
        """Whether the server has sent a finish reason."""
        return self._finish is not None

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def looks_unfinished(self) -> bool:
        """Guess whether the reply was cut off, for a server that may not mark a reply's end."""
        if self._calls:
            last = self._calls[-1]
            return not any(last.pieces) or last.parse_arguments() is None
        text = self._splitter.end().rstrip()
        return not text or text.count("```") % 2 == 1

    def result(self) -> Completion:
        # Gemini appends its own reason after a colon.
        finish = str(self._finish).partition(":")[0].lower()
        text = self._splitter.end()
        if finish == "content_filter":
            raise reply.filtered(self._model, empty=not (text or self._calls))
        if finish in _FAILED:
            raise reply.broken_off(self._model)
        cut = finish in ("length", "model_length", "max_tokens")
        # The reasoning details may refer to these ids.
        for call in self._calls if self._details else ():
            if isinstance(call.id, str):
                call.extras[PROVIDER_IDS] = {"call": call.id}
        calls = tuple(
            call.to_call(self._tools, cut_short=cut and call is self._calls[-1])
            for call in self._calls
            if call.name
        )
        if cut and not calls:
            text = reply.mark_truncated(self._model, text, self._listener)
        extras = self._extras | {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            extras["reasoning_details"] = self._details
        message = Message("assistant", text, calls, model=self._model, extras=extras)
        return Completion(message, self.usage)
