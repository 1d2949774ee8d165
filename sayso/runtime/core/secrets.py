"""Masks known secrets in text before it is stored, logged or sent. It matches exact values."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar, cast
from urllib.parse import quote

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Message, ToolCall

MASK = "[secret]"
MIN_LENGTH = 8  # Shorter values are placeholders such as "ollama", and masking them garbles text.
# Go programs, such as Alertmanager and Grafana, escape these characters in JSON.
_GO_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "&<>"}

T = TypeVar("T")


class Secrets:
    """The secret values to mask, in their plain, URL-encoded and JSON-escaped spellings."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._set_values(set())
        for value in values:
            self.add(value)

    def add(self, value: str) -> None:
        if len(value) >= MIN_LENGTH:
            self._set_values({*self._values, *spellings(value)})

    def discard(self, value: str) -> None:
        """Stop masking a value, such as a token that was replaced long ago."""
        self._set_values({*self._values} - spellings(value))

    def _set_values(self, values: set[str]) -> None:
        self._values = sorted(values, key=len, reverse=True)
        self._initials = {value[0] for value in values}

    def mask(self, text: str) -> str:
        if type(text) is Text:
            return self._mask_text(text)
        for value in self._values:
            text = text.replace(value, MASK)
        if "\0" in text:  # This may be UTF-16 or UTF-32 that was decoded as one byte per character.
            for value, gap in itertools.product(self._values, ("\0", "\0\0\0")):
                text = text.replace(gap.join(value), gap.join(MASK))
        return text

    def _mask_text(self, text: Text) -> str:
        """Mask the values too, so that the message can still be translated."""
        english = self.mask("".join(text))  # A plain copy.
        if english == text:
            return text
        values = {name: self.mask(value) for name, value in text.values.items()}
        masked = Text(self.mask(text.template), **values)
        # The two differ if a secret extends past the edge of a value. Then only the English is
        # safe.
        return masked if masked == english else english

    def mask_json(self, value: T) -> T:
        masked: Any = value
        if isinstance(value, str):
            masked = self.mask(value)
        elif isinstance(value, dict):
            masked = {self.mask(key): self.mask_json(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            masked = [self.mask_json(item) for item in value]
        return cast(T, masked)

    def mask_call(self, call: ToolCall) -> ToolCall:
        return replace(call, tool=self.mask(call.tool), arguments=self.mask_json(call.arguments))

    def mask_message(self, message: Message) -> Message:
        content = self.mask(message.content)
        if content == message.content and not (message.calls or message.extras):
            return message
        calls = tuple(map(self.mask_call, message.calls))
        return replace(message, content=content, calls=calls, extras=self.mask_json(message.extras))

    def split(self, text: str) -> tuple[str, str]:
        """Split streamed text into a masked part to show, and a tail that may start a secret."""
        if self._initials.isdisjoint(text):
            return text, ""
        text = self.mask(text)
        cut = len(text)
        for value in self._values:
            start = text.find(value[0], max(0, len(text) - len(value)))
            while start >= 0 and not value.startswith(text[start:]):
                start = text.find(value[0], start + 1)
            if 0 <= start < cut:
                cut = start
        return text[:cut], text[cut:]


def spellings(value: str) -> set[str]:
    escaped = json.dumps(value)[1:-1]
    # PHP also escapes a slash in JSON, and .NET a plus sign. Base64 tokens have both.
    in_json = {escaped, escaped.replace("/", "\\/"), escaped.replace("+", "\\u002B")}
    in_json.add(json.dumps(value, ensure_ascii=False)[1:-1].translate(_GO_ESCAPES))
    return {value, quote(value, safe=""), quote(value), *in_json}
