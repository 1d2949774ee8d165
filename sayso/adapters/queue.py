"""The in-memory queue of sessions that have work, used when there is no broker."""

import asyncio


class MemoryQueue:
    def __init__(self) -> None:
        self._sessions: asyncio.Queue[str] = asyncio.Queue()

    def offer(self, session_id: str) -> None:
        self._sessions.put_nowait(session_id)

    async def take(self) -> str:
        return await self._sessions.get()

    async def close(self) -> None:
        pass
