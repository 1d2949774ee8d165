"""The open MCP sessions of the people who use one personal server. They are few and short-lived."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable, Hashable

from mcp import Client

from sayso.adapters.mcp.tool_list import ToolLister
from sayso.adapters.mcp.transport import Endpoint, root_cause
from sayso.runtime.ports.tool import NotRun

MAX_OPEN = 64  # For one server, on one node.
IDLE_SECONDS = 300


class PooledSession:
    """One person's session. A task of its own holds it open, as the SDK's task groups require."""

    def __init__(self, endpoint: Endpoint, start_timeout: float) -> None:
        self.endpoint, self.lister = endpoint, ToolLister()
        self.listing = asyncio.Lock()  # The lister collects one list at a time.
        self.listed_at: float | None = None
        self.users = 0
        self.idle_timer: asyncio.TimerHandle | None = None
        self.is_broken = False
        self._client: Client | None = None
        self._error: BaseException = ConnectionError("the connection was closed")
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        # An empty context keeps the first caller's forwarded token out of later requests.
        self.task = asyncio.create_task(self._hold(start_timeout), context=contextvars.Context())

    async def client(self) -> Client:
        """Wait until the session is open. Raises the error that kept it from opening."""
        await self._settled.wait()
        if self._client is None:
            raise self._error
        return self._client

    def close(self) -> None:
        self._closing.set()
        if not self._settled.is_set():
            self.task.cancel()

    async def _hold(self, start_timeout: float) -> None:
        try:
            async with (
                asyncio.timeout(start_timeout) as deadline,
                self.endpoint.connect(middleware=[self.lister]) as client,
            ):
                deadline.reschedule(None)
                self._client = client
                self._settled.set()
                await self._closing.wait()
        except Exception as errors:
            self._error = root_cause(errors)
        finally:
            self._client, self.is_broken = None, True
            self._settled.set()


class SessionPool:
    """Opens sessions on demand. It closes idle ones, and the least recently used to make room."""

    def __init__(self, start_timeout: float) -> None:
        self._start_timeout = start_timeout
        self._open: dict[Hashable, PooledSession] = {}  # The most recently used is last.
        self._tasks: set[asyncio.Task[None]] = set()  # This includes sessions that are closing.

    def __len__(self) -> int:
        return len(self._tasks)

    @property
    def is_busy(self) -> bool:
        return any(session.users for session in self._open.values())

    @contextlib.asynccontextmanager
    async def use(
        self, key: Hashable, endpoint: Callable[[], Endpoint]
    ) -> AsyncIterator[PooledSession]:
        """Lend the session with this key. Set its `is_broken` to have it replaced."""
        if (session := self._open.get(key)) and session.is_broken:
            self._drop(key, session)
        session = self._open.pop(key, None) or self._start(endpoint())
        self._open[key] = session
        session.users += 1
        if session.idle_timer:
            session.idle_timer.cancel()
        try:
            yield session
        finally:
            session.users -= 1
            if session.is_broken:
                self._drop(key, session)
            elif not session.users:
                loop = asyncio.get_running_loop()
                session.idle_timer = loop.call_later(IDLE_SECONDS, self._drop, key, session)

    async def close(self) -> None:
        for key, session in list(self._open.items()):
            self._drop(key, session)
            session.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, endpoint: Endpoint) -> PooledSession:
        if len(self._open) >= MAX_OPEN:
            idle = next((item for item in self._open.items() if not item[1].users), None)
            if idle is None:
                text = f"{MAX_OPEN} people are using this server right now. The call did not run."
                raise NotRun(text, transient=True)
            self._drop(*idle)
        session = PooledSession(endpoint, self._start_timeout)
        self._tasks.add(session.task)
        session.task.add_done_callback(self._tasks.discard)
        return session

    def _drop(self, key: Hashable, session: PooledSession) -> None:
        """Lend a session no more. It closes when its last user has finished."""
        if self._open.get(key) is session:
            del self._open[key]
        if session.idle_timer:
            session.idle_timer.cancel()
        if not session.users:
            session.close()
