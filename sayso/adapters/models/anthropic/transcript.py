"""Converts Sayso's messages into Anthropic's turns of content blocks.

A signed thinking block is valid only after exactly the same system prompt, tools and messages that
preceded it. So a reply is stored with a seal, which is a hash of all of those and of the reply
itself. Its thinking blocks are sent back only while the seal still matches. The API accepts a
history without them.
"""

import hashlib
from pathlib import Path

import orjson

from sayso.adapters.models.dialect import EMPTY, wire_name
from sayso.adapters.models.vision import encode_pictures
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
            self._append("user", _user_blocks(message, self._files))
            return
        if not (blocks := _reply_blocks(message)):
            return
        self.ensure_user_turn()
        kept = message.extras.get(EXTRAS) if may_replay else None
        if kept and kept["seal"] == self.seal(message):
            blocks = _original_blocks(message, kept["blocks"])
        self._append("assistant", blocks)

    def ensure_user_turn(self) -> None:
        """End the transcript with a user turn. Current models refuse to continue their own turn."""
        if not self.turns or self.turns[-1]["role"] == "assistant":
            self._append("user", [_text(_CONTINUE)])

    def seal(self, reply: Message) -> str:
        with_reply = self._hash.copy()
        with_reply.update(orjson.dumps(_reply_blocks(reply)))
        return with_reply.hexdigest()[:32]

    def mark_for_cache(self) -> None:
        """Mark the ends of this request and the previous one as cache breakpoints.

        The previous end may be too far back for the API to find by itself.
        """
        for turn in self.turns[-1:-4:-2]:
            turn["content"][-1]["cache_control"] = CACHE_MARK

    def began_with_thinking(self) -> bool:
        """Whether the current round of tool calls, if there is one, began with a thinking block."""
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


def _user_blocks(message: Message, files: Path) -> list[Json]:
    text = message.content if message.content.strip() else EMPTY
    pictures = [
        {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
        for kind, data in encode_pictures(message, files)
    ]
    if message.call_id is None:
        return [*pictures, _text(text)]
    content = [_text(text), *pictures] if pictures else text
    result: Json = {"type": "tool_result", "tool_use_id": message.call_id, "content": content}
    return [result if message.ok else result | {"is_error": True}]


def _tool_use_blocks(message: Message) -> list[Json]:
    return [
        {"type": "tool_use", "id": call.id, "name": wire_name(call.tool), "input": call.arguments}
        for call in message.calls
    ]


def _reply_blocks(message: Message) -> list[Json]:
    words = [_text(message.content)] if message.content.strip() else []
    return words + _tool_use_blocks(message)


def _original_blocks(message: Message, layout: list[Json]) -> list[Json]:
    """Rebuild a reply's blocks from its thinking blocks and the positions of its text and calls."""
    blocks, uses, rest = [], iter(_tool_use_blocks(message)), message.content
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
