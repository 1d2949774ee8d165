"""The channel's stored state: its position, its rooms and its encryption keys."""

import asyncio
from collections.abc import Mapping
from typing import Any

import orjson

from sayso.channels.port import Receiver, StateEntry, Unreachable


class State:
    """JSON values by name. A change shows at once, and is stored by the next `save`."""

    def __init__(self, receiver: Receiver, stored: Mapping[str, str]) -> None:
        self._receiver = receiver
        self._values = {name: orjson.loads(value) for name, value in stored.items()}
        self._changes: dict[str, StateEntry | None] = {}
        self._saving = asyncio.Lock()
        self.is_closed = False  # A later connection may have loaded the state, and now owns it.

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def under(self, prefix: str) -> dict[str, Any]:
        """Return the values whose names have this prefix, by the rest of their names."""
        values = self._values.items()
        return {name[len(prefix) :]: value for name, value in values if name.startswith(prefix)}

    def put(self, name: str, value: object, *, user: str | None = None) -> None:
        if self._values.get(name) != value:
            self._changes[name] = StateEntry(orjson.dumps(value).decode(), user)
            self._values[name] = value

    def delete(self, name: str) -> None:
        if self._values.pop(name, None) is not None:
            self._changes[name] = None

    def clear(self, prefix: str) -> None:
        for name in self.under(prefix):
            self.delete(prefix + name)

    async def save(self) -> None:
        """Return once every change so far is stored."""
        async with self._saving:
            if self.is_closed:
                raise Unreachable("not connected to the homeserver")
            changes, self._changes = self._changes, {}
            try:
                if changes:
                    await self._receiver.save_state(changes)
            except BaseException:
                self._changes = changes | self._changes
                raise
