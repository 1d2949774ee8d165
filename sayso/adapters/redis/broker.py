"""The queue and the bus on Redis. Neither holds anything that the store does not."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

from pydantic_core import from_json, to_json
from redis.exceptions import ReadOnlyError, RedisError, ResponseError

from sayso.adapters.redis.server import Server
from sayso.runtime.ports.cluster import Signal

log = logging.getLogger(__name__)

STREAM, GROUP = "sayso:submit", "nodes"
MAX_OFFERS = 100_000  # Kept in the stream.
MAX_UNSENT = 10_000
WAIT_SECONDS, RETRY_SECONDS = 2, 0.5


class RedisBroker:
    """The `Queue`, as a stream with one consumer group, and the `Bus`, as publish and subscribe."""

    def __init__(self, url: str) -> None:
        self.problem: str | None = None
        self._server = Server(url)
        self._redis, self._label = self._server.client, self._server.label
        self._topic = f"sayso:{self._server.database}:"  # Topics are common to all databases.
        self._unsent: list[tuple[str, Any]] = []
        self._sender: asyncio.Task[None] | None = None

    async def check(self) -> str | None:
        """Why it cannot be reached just now. Raises `Unusable` if waiting will not help."""
        try:
            await self._server.examine()
            await self._create_group()
            await self._redis.publish(self._topic + "all", "[]")
        except ResponseError as error:  # Such as a user who lacks a permission.
            raise self._server.unusable(error) from error
        except (RedisError, OSError) as error:
            self._report(self._trouble(error))
        return self.problem

    def offer(self, session_id: str) -> None:
        self._post(STREAM, session_id)

    async def take(self) -> str:
        while True:
            async with self._riding_out():
                try:
                    # The store says what was taken and left undone, so nothing is acknowledged.
                    found: Any = await self._redis.xreadgroup(
                        GROUP, "node", {STREAM: ">"}, 1, WAIT_SECONDS * 1000, noack=True
                    )
                except ResponseError:  # There is no such group: Redis is new, or was emptied.
                    await self._create_group()
                    continue
                self._report(None)
                for _, [(_, fields)] in found or ():
                    return str(fields[b"session"].decode())

    def send(self, signal: Signal, to: str | None) -> None:
        self._post(self._topic + (to or "all"), signal)

    async def listen(self, name: str, receive: Callable[[Signal], None]) -> NoReturn:
        while True:
            async with self._riding_out(), self._redis.pubsub() as topics:
                await topics.subscribe(self._topic + "all", self._topic + name)
                pinged = False
                while (heard := await topics.get_message(timeout=WAIT_SECONDS)) or not pinged:
                    if pinged := heard is None:  # A dead connection is silent too.
                        await topics.ping()
                    elif heard["type"] == "message":
                        for signal in _signals(heard["data"]):
                            receive(signal)

    async def close(self) -> None:
        if sender := self._sender:
            await asyncio.wait([sender], timeout=RETRY_SECONDS)
            sender.cancel()
        await self._server.close()

    def _post(self, where: str, what: object) -> None:
        if len(self._unsent) < MAX_UNSENT:
            self._unsent.append((where, what))
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_all(), name="redis")

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                unsent, self._unsent = self._unsent, []
                pipeline, topics = self._redis.pipeline(transaction=False), dict[str, list[Any]]()
                for where, what in unsent:
                    if where == STREAM:
                        pipeline.xadd(STREAM, {"session": what}, maxlen=MAX_OFFERS)
                    else:
                        topics.setdefault(where, []).append(what)
                async with self._riding_out():
                    for topic, signals in topics.items():
                        pipeline.publish(topic, to_json(signals))
                    await pipeline.execute()
        finally:
            self._sender = None

    async def _create_group(self) -> None:
        try:
            await self._redis.xgroup_create(STREAM, GROUP, "0", mkstream=True)
        except ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise
            await asyncio.sleep(0.05)  # Another node was first.

    @contextlib.asynccontextmanager
    async def _riding_out(self) -> AsyncIterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, RedisError | OSError):
                log.exception("Using %s failed in an unforeseen way", self._label)
            self._report(self._trouble(error))
            if isinstance(error, ReadOnlyError):  # After a failover, its name leads elsewhere.
                await self._redis.connection_pool.disconnect()
            await asyncio.sleep(RETRY_SECONDS)

    def _trouble(self, error: Exception) -> str:
        # For a missing master, the library goes on to list all of its clients.
        return str(self._server.unusable(str(error).partition(" : <")[0]))

    def _report(self, problem: str | None) -> None:
        if bool(problem) != bool(self.problem):
            slower = f"{problem} Work goes on, more slowly."
            log.warning(slower if problem else f"{self._label} works again.")
        self.problem = problem


def _signals(data: bytes) -> list[Signal]:
    try:
        return list(from_json(data))
    except (ValueError, TypeError):
        log.warning("Something other than Sayso publishes on its topics in Redis.")
        return []
