"""Carries the protocol's messages, one JSON object to a line, and rejects anything else.

The library's own transport skips what it cannot read, and has no limit on a line's length.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import cast

import orjson

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.json_checks import deeper_than
from sayso.runtime.core.values import Json

MAX_LINE_BYTES = 16 * 2**20
_MAX_DEPTH, _QUOTED_CHARACTERS = 64, 200


class Lines:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        has_room: asyncio.Event,
        max_megabytes: int,
        mask: Callable[[str], str],
    ) -> None:
        self.problem: Text | None = None  # What was wrong with the agent's output.
        self.heard_at = time.monotonic()
        self._has_room = has_room
        self._reader, self._writer, self._mask = reader, writer, mask
        self._max_megabytes, self._received = max_megabytes, 0

    async def send(self, message: Json) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(orjson.dumps(message) + b"\n")
        await self._writer.drain()

    async def receive(self) -> Json | None:
        """Return the next message, or None if there will be no more."""
        line = b"\n"
        while line.isspace():
            await asyncio.sleep(0)  # A flood of lines must not hold up the event loop.
            await self._has_room.wait()
            try:
                line = await self._reader.readline()
            except ConnectionError:
                return None
            except ValueError:
                megabytes = MAX_LINE_BYTES // 2**20
                self.problem = Text("It wrote a line of over {size} MB.", size=megabytes)
                return None
            self._received += len(line)
            if self._received > self._max_megabytes * 2**20:
                self.problem = Text(
                    "It wrote over {size} MB ([shell] max_output_megabytes).",
                    size=self._max_megabytes,
                )
                return None
        self.heard_at = time.monotonic()
        with contextlib.suppress(ValueError):
            if _is_message(message := orjson.loads(line)):
                return cast(Json, message)
        if line:
            quoted = self._mask(line[:20_000].decode(errors="replace")).strip()
            self.problem = Text(
                "It wrote something that is not the Agent Client Protocol: “{text}”",
                text=quoted[:_QUOTED_CHARACTERS],
            )
        return None

    async def close(self) -> None:
        self._writer.close()


def _is_message(value: object) -> bool:
    if not (isinstance(value, dict) and value.get("jsonrpc") == "2.0"):
        return False
    is_usable = isinstance(value.get("method", ""), str) and isinstance(
        value.get("error", {}), dict
    )
    return is_usable and not deeper_than(value, _MAX_DEPTH)
