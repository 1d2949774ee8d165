"""The port for the queue that `submit` uses. It carries wake-ups only; the work is in the store."""

from typing import Protocol


class Queue(Protocol):
    def offer(self, session_id: str) -> None:
        """Tell some node that this session has work. Never waits."""

    async def take(self) -> str: ...
