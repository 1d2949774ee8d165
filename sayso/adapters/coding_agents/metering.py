"""Reads the usage and the error of one model request from its answer, as that passes the proxy."""

import contextlib
from collections import Counter

import orjson

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Json, Usage

_BYTES_PER_TOKEN = 4
_MAX_HELD_BYTES = 16 * 2**20
_QUOTED_CHARACTERS = 300


class Meter:
    """An answer is a stream of events, or one JSON object."""

    def __init__(self, request_bytes: int) -> None:
        self.failure: str | None = None  # Why the answer did not arrive, or not whole.
        self._request_bytes, self._status, self._is_stream = request_bytes, 0, False
        self._held, self._events, self._counts = bytearray(), 0, dict[str, int]()
        self._has_totals = False  # An agent may hang up as soon as these have arrived.
        self._compaction = Counter[str]()  # Anthropic's totals leave out these tokens.

    def begin(self, status: int, *, is_stream: bool) -> None:
        self._status, self._is_stream = status, is_stream

    def feed(self, chunk: bytes) -> None:
        if len(self._held) < _MAX_HELD_BYTES:
            self._held += chunk
        if self._is_stream and b"\n" in chunk:
            *lines, self._held = self._held.split(b"\n")
            for line in (line for line in lines if line.startswith(b"data:")):
                self._events += 1
                self._read(line.removeprefix(b"data:"))

    @property
    def error(self) -> str | None:
        if self._status < 300:
            return None if self._has_totals else self.failure
        text = self._held.decode(errors="replace")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            text = str(orjson.loads(text)["error"]["message"])
        return Text(
            "Its model answered {status}: “{text}”",
            status=self._status,
            text=text[:_QUOTED_CHARACTERS],
        )

    def usage(self) -> Usage:
        """What the provider did not report is estimated, as when the run was stopped."""
        if self._status >= 300 or (self.failure and not self._status):
            return Usage()
        self._read(self._held.removeprefix(b"data:"))
        count = (Counter(self._counts) + self._compaction).get
        written, read = count("cache_creation_input_tokens", 0), count("cache_read_input_tokens", 0)
        prompt = count("input_tokens", count("prompt_tokens", 0)) + written + read
        reply = count("output_tokens", count("completion_tokens", 0))
        if not (self._has_totals and reply):
            reply = max(reply, self._events, len(self._held) // _BYTES_PER_TOKEN)
        return Usage(
            prompt or self._request_bytes // _BYTES_PER_TOKEN,
            reply,
            read or count("cached_tokens", 0),
            cache_write_tokens=written or count("cache_write_tokens", 0),
        )

    def _read(self, data: bytearray) -> None:
        if b'"usage"' not in data:
            return
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            event = orjson.loads(data)
            usage = (event.get("message") or event.get("response") or event).get("usage")
            usage |= usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
            # The counts are running totals, and a later event may omit some.
            self._counts |= _counts_in(usage)
            self._has_totals = event.get("type") != "message_start"
            if steps := usage.get("iterations"):
                compactions = (step for step in steps if step.get("type") == "compaction")
                self._compaction = sum(map(Counter, map(_counts_in, compactions)), Counter[str]())


def _counts_in(usage: Json) -> dict[str, int]:
    return {name: count for name, count in usage.items() if isinstance(count, int) and count > 0}
