"""The queue of a coding agent's events, from its client and its proxy to the run's worker."""

import asyncio
from collections import deque

from sayso.runtime.ports.coding_process import AgentEvent, ModelRequest, PermissionRequest

MAX_WAITING = 200  # The agent's output is not read while this many events wait.


class Events:
    """It is open only during the agent's turn. At other times, every request is refused."""

    def __init__(self) -> None:
        self.arrived, self.has_room = asyncio.Event(), asyncio.Event()
        self.has_room.set()
        self.is_open = False
        self._waiting: deque[AgentEvent] = deque()
        self._unanswered: set[asyncio.Future[bool]] = set()

    def put(self, event: AgentEvent) -> None:
        if isinstance(event, PermissionRequest | ModelRequest):
            self._unanswered.add(event.allowed)
            event.allowed.add_done_callback(self._unanswered.discard)
        if not self.is_open:
            self._refuse_unanswered()
            return
        self._waiting.append(event)
        self.arrived.set()
        if len(self._waiting) >= MAX_WAITING:
            self.has_room.clear()

    def take(self) -> AgentEvent | None:
        self.arrived.clear()
        if len(self._waiting) <= MAX_WAITING:
            self.has_room.set()
        return self._waiting.popleft() if self._waiting else None

    async def may_call_model(self) -> bool:
        self.put(request := ModelRequest(asyncio.Future()))
        return await request.allowed

    def close(self) -> None:
        self.is_open = False
        self.has_room.set()
        self._refuse_unanswered()

    def _refuse_unanswered(self) -> None:
        for allowed in self._unanswered:
            if not allowed.done():
                allowed.set_result(False)
