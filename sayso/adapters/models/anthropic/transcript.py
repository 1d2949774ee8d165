"""Our messages as Anthropic's turns of content blocks.

A signed thinking block is valid only after the very system prompt, tools and messages that it was
made after. So a reply is stored with a seal, a hash of all that and of the reply itself, and its
thinking goes back only while the seal still fits. The API takes a history with thinking left out.
"""

import hashlib
from pathlib import Path

import orjson

from sayso.adapters.models.dialect import EMPTY, wire_name
from sayso.adapters.models.vision import encoded
from sayso.runtime.core.values import Json, Message

EXTRAS = "anthropic"
THINKING = ("thinking", "redacted_thinking")
CACHE_MARK = {"type": "ephemeral"}
_CONTINUE = "[Continue.]"


class Transcript:
    def __init__(self, head: object, files: Path) -> None:
        self._files = files
        self.turns: list[Json] = []
        self._hash = hashlib.sha256(orjson.dumps(head))

    def add(self, message: Message, *, may_replay: bool) -> None:
        if message.role != "assistant":
            self._append("user", _from_user(message, self._files))
            return
        if not (blocks := _spoken(message)):
            return
        self.hand_over()
        kept = message.extras.get(EXTRAS) if may_replay else None
        if kept and kept["seal"] == self.seal(message):
            blocks = _as_it_came(message, kept["blocks"])
        self._append("assistant", blocks)

    def hand_over(self) -> None:
        """Let the assistant speak next. Current models refuse to go on from their own words."""
        if not self.turns or self.turns[-1]["role"] == "assistant":
            self._append("user", [_text(_CONTINUE)])

    def seal(self, reply: Message) -> str:
        with_reply = self._hash.copy()
        with_reply.update(orjson.dumps(_spoken(reply)))
        return with_reply.hexdigest()[:32]

    def mark_for_cache(self) -> None:
        """Mark the end, and that of the request before, which may be too far back to be found."""
        for turn in self.turns[-1:-4:-2]:
            turn["content"][-1]["cache_control"] = CACHE_MARK

    def began_with_thinking(self) -> bool:
        """Whether the round of calls under way, if there is one, opened with a thinking block."""
        opening = None
        for turn in reversed(self.turns):
            first = turn["content"][0]["type"]
            if turn["role"] == "assistant":
                opening = first
            elif first != "tool_result":
                break
        return opening is None or opening in THINKING

    def _append(self, role: str, blocks: list[Json]) -> None:
        self._hash.update(orjson.dumps((role, blocks)))
        if self.turns and self.turns[-1]["role"] == role:
            self.turns[-1]["content"] += blocks
        else:
            self.turns.append({"role": role, "content": blocks})


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _from_user(message: Message, files: Path) -> list[Json]:
    text = message.content if message.content.strip() else EMPTY
    pictures = [
        {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
        for kind, data in encoded(message, files)
    ]
    if message.call_id is None:
        return [*pictures, _text(text)]
    content = [_text(text), *pictures] if pictures else text
    result: Json = {"type": "tool_result", "tool_use_id": message.call_id, "content": content}
    return [result if message.ok else result | {"is_error": True}]


def _uses(message: Message) -> list[Json]:
    return [
        {"type": "tool_use", "id": call.id, "name": wire_name(call.tool), "input": call.arguments}
        for call in message.calls
    ]


def _spoken(message: Message) -> list[Json]:
    words = [_text(message.content)] if message.content.strip() else []
    return words + _uses(message)


def _as_it_came(message: Message, layout: list[Json]) -> list[Json]:
    """`layout` holds the thinking blocks themselves, and only the places of the text and calls."""
    blocks, uses, rest = [], iter(_uses(message)), message.content
    for block in layout:
        if block["type"] == "tool_use":
            blocks.append(next(uses))
        elif block["type"] == "text":
            text, rest = rest[: block["length"]], rest[block["length"] :]
            if text.strip():
                blocks.append(_text(text))
        else:
            blocks.append(block)
    return blocks
