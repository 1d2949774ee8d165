"""The port for the queue that `submit` uses. It carries wake-ups only; the work is in the store."""

from typing import Protocol


class Queue(Protocol):
    """An offer may be lost or repeated, as the engine also sweeps the store for waiting work."""

    def offer(self, session_id: str) -> None:
        """Tell some node that this session has work. Never waits, and never raises."""

    async def take(self) -> str:
        """The oldest offer that no node has taken. It waits for one, through any outage."""

    async def close(self) -> None: ...
