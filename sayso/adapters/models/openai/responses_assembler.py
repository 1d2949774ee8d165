"""Assembles one message from the events of an OpenAI Responses stream."""

from collections.abc import Sequence

from sayso.adapters.models import reply
from sayso.adapters.models.dialect import PROVIDER_IDS
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.reasoning_tags import ReasoningSplitter
from sayso.adapters.models.reply import MAX_CALLS, MAX_REPLY_CHARACTERS, PartialCall
from sayso.runtime.core.values import Json, Message, Usage
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, Listener
from sayso.runtime.ports.tool import ToolSpec

EXTRAS = "responses"
BETWEEN_MESSAGES = "\n\n"
_TEXT = ("response.output_text.delta", "response.refusal.delta")
_THOUGHT = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ENDS = ("response.completed", "response.incomplete")
# An error inside a stream has HTTP status 200, so map its code to a status. Other codes mean 400.
_STATUSES = {"server_error": 500, "server_is_overloaded": 503, "rate_limit_exceeded": 429}


class ResponsesAssembler:
    def __init__(
        self, model: str, listener: Listener, tools: Sequence[ToolSpec], adaptations: Adaptations
    ) -> None:
        self.size = 0
        self.thinking = False
        self._model, self._listener, self._tools = model, listener, tools
        self._splitter = ReasoningSplitter(listener, adaptations)
        self._items: dict[object, Json] = {}  # The output items, by their index.
        self._pieces: dict[object, list[str]] = {}  # The pieces of each item's text or arguments.
        self._last_text_index: object = None  # The index of the message that last received text.
        self._response: Json | None = None

    def feed(self, event: Json) -> None:
        kind, index = event.get("type"), event.get("output_index", 0)
        if kind in _TEXT:
            self._items.setdefault(index, {"type": "message"})
            self._add_text(index, event["delta"])
        elif kind in _THOUGHT:
            self.size += len(event["delta"])
            self._listener.think(event["delta"])
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._listener.think("\n\n")
        elif kind == "response.function_call_arguments.delta":
            self.size += len(event["delta"])
            self._pieces.setdefault(index, []).append(event["delta"])
        elif kind == "response.output_item.added":
            self.size += 1
            # Encrypted reasoning is incomplete until its item is done.
            self._items[index] = event["item"] | {"encrypted_content": None}
            if (thinking := event["item"].get("type") == "reasoning") and not self.thinking:
                self._splitter.note_separate_reasoning()
            self.thinking = thinking
        elif kind == "response.output_item.done":
            self._finish_item(index, event["item"])
        elif kind in _ENDS:
            self._response = event["response"]
            if not self._items:  # Some servers send the whole reply in this one event.
                for index, item in enumerate(event["response"].get("output") or ()):
                    self._finish_item(index, item)
        elif kind in ("response.failed", "error"):
            error = event.get("response", {}).get("error") or event
            status = _STATUSES.get(error.get("code") or "server_error", 400)
            raise Failure.read(status, error, {}, midway=self.size > 0)
        if self.size > MAX_REPLY_CHARACTERS or len(self._items) > 3 * MAX_CALLS:
            raise reply.too_large(self._model)

    def _add_text(self, index: object, text: str) -> None:
        if self._last_text_index not in (None, index):
            self._splitter.feed(BETWEEN_MESSAGES)
        self._last_text_index = index
        self.size += len(text)
        self._pieces.setdefault(index, []).append(text)
        self._splitter.feed(text)

    def _finish_item(self, index: object, item: Json) -> None:
        self._items[index], self.thinking = item, False
        self.size += len(item.get("encrypted_content") or "")
        if item.get("type") == "message" and index not in self._pieces:
            for part in item.get("content") or ():
                self._add_text(index, part.get("text") or part.get("refusal") or "")
        elif item.get("type") == "function_call" and item.get("arguments"):
            self._pieces[index] = [item["arguments"]]

    def result(self) -> Completion:
        if self._response is None:
            raise reply.broken_off(self._model)
        text = self._splitter.end()
        reason = (self._response.get("incomplete_details") or {}).get("reason")
        drafts = [
            self._draft(index, item)
            for index, item in self._items.items()
            if item.get("type") == "function_call"
        ]
        if reason == "content_filter":
            raise reply.filtered(self._model, empty=not (text or drafts))
        if len(drafts) > MAX_CALLS:
            raise reply.too_large(self._model)
        if reason and reason != "max_output_tokens":
            raise reply.broken_off(self._model)
        calls = tuple(
            draft.to_call(self._tools, cut_short=bool(reason) and draft is drafts[-1])
            for draft in drafts
        )
        if reason and not calls:
            text = reply.mark_truncated(self._model, text, self._listener)
        extras = {} if reason else {EXTRAS: self._layout()}
        message = Message("assistant", text, calls, model=self._model, extras=extras)
        return Completion(message, self.usage)

    @property
    def usage(self) -> Usage:
        return _usage((self._response or {}).get("usage") or {})

    def _draft(self, index: object, item: Json) -> PartialCall:
        ids = {PROVIDER_IDS: {"call": item.get("call_id"), "item": item.get("id")}}
        return PartialCall(index, None, str(item.get("name")), self._pieces.get(index, []), ids)

    def _layout(self) -> list[Json]:
        """Keep the reasoning items themselves, and only the positions of the text and calls."""
        layout: list[Json] = []
        for index, item in self._items.items():
            kind = item.get("type")
            if kind == "reasoning" and item.get("encrypted_content"):
                kept = _fields(item, "type", "id", "encrypted_content")
                layout.append(kept | {"summary": item.get("summary") or []})
            elif kind == "message" and index in self._pieces:
                length = sum(map(len, self._pieces[index]))
                layout.append(_fields(item, "type", "id", "phase") | {"length": length})
            elif kind == "function_call":
                layout.append({"type": kind})
        return layout


def _fields(item: Json, *names: str) -> Json:
    return {name: item[name] for name in names if item.get(name)}


def _usage(counts: Json) -> Usage:
    details = counts.get("input_tokens_details") or {}
    return Usage(
        int(counts.get("input_tokens") or 0),
        int(counts.get("output_tokens") or 0),
        int(details.get("cached_tokens") or 0),
        cache_write_tokens=int(details.get("cache_write_tokens") or 0),
    )
