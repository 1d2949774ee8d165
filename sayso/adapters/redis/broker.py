"""The queue and the signal bus on Redis. Losing their data loses no work, which is in the store."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

from pydantic_core import from_json, to_json
from redis.exceptions import ReadOnlyError, RedisError, ResponseError

from sayso.adapters.redis.server import RedisServer
from sayso.runtime.ports.cluster import Signal

log = logging.getLogger(__name__)

STREAM, GROUP = "sayso:submit", "nodes"
MAX_OFFERS = 100_000  # The most entries that the stream keeps.
MAX_UNSENT = 10_000
WAIT_SECONDS, RETRY_SECONDS = 2, 0.5


class RedisBroker:
    """Implements `Queue` as a stream with one consumer group, and `Bus` as publish/subscribe."""

    name = "Redis"

    def __init__(self, url: str) -> None:
        self.problem: str | None = None
        self._is_queue = False  # If it is, `take` finds out when a problem has ended.
        self._server = RedisServer(url)
        self._redis, self._label = self._server.client, self._server.label
        # All of a server's databases share the same topics.
        self._topic = f"sayso:{self._server.database}:"
        self._unsent: list[tuple[str, Any]] = []
        self._sender: asyncio.Task[None] | None = None

    async def check(self) -> str | None:
        """Return the reason why Redis is unreachable, if it is. Raises if waiting will not help."""
        try:
            await self._server.check_usable()
            await self._create_group()
            await self._redis.publish(self._topic + "all", "[]")
        except ResponseError as error:  # For example, the Redis user lacks a permission.
            raise self._server.unusable(error) from error
        except (RedisError, OSError) as error:
            self._report(self._describe(error))
        return self.problem

    def offer(self, session_id: str) -> None:
        self._enqueue(STREAM, session_id)

    async def take(self) -> str:
        self._is_queue = True
        while True:
            _stop_if_cancelled()
            async with self._survive_errors():
                try:
                    # Entries are not acknowledged, because the store shows which work is
                    # unfinished.
                    found: Any = await self._redis.xreadgroup(
                        GROUP, "node", {STREAM: ">"}, 1, WAIT_SECONDS * 1000, noack=True
                    )
                except ResponseError:
                    # The group does not exist, because Redis is new or was flushed.
                    await self._create_group()
                    continue
                self._report(None)
                for _, [(_, fields)] in found or ():
                    return str(fields[b"session"].decode())

    def send(self, signal: Signal, to: str | None) -> None:
        self._enqueue(self._topic + (to or "all"), signal)

    async def listen(self, name: str, receive: Callable[[Signal], None]) -> NoReturn:
        while True:
            _stop_if_cancelled()
            async with self._survive_errors(), self._redis.pubsub() as topics:
                await topics.subscribe(self._topic + "all", self._topic + name)
                pinged = False
                while True:
                    message = await topics.get_message(timeout=WAIT_SECONDS)
                    _stop_if_cancelled()
                    if message is None and pinged:
                        break  # The ping got no answer, so reconnect.
                    pinged = message is None
                    if message and not self._is_queue:
                        self._report(None)
                    if message is None:
                        await topics.ping()
                    elif message["type"] == "message":
                        for signal in _parse_signals(message["data"]):
                            receive(signal)

    async def close(self) -> None:
        if sender := self._sender:
            await asyncio.wait([sender], timeout=RETRY_SECONDS)
            sender.cancel()
        await self._server.close()

    def _enqueue(self, destination: str, payload: object) -> None:
        if len(self._unsent) < MAX_UNSENT:
            self._unsent.append((destination, payload))
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_all(), name="redis")

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                unsent, self._unsent = self._unsent, []
                pipeline, topics = self._redis.pipeline(transaction=False), dict[str, list[Any]]()
                for destination, payload in unsent:
                    if destination == STREAM:
                        pipeline.xadd(STREAM, {"session": payload}, maxlen=MAX_OFFERS)
                    else:
                        topics.setdefault(destination, []).append(payload)
                async with self._survive_errors():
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
            await asyncio.sleep(0.05)  # Another node has already created the group.

    @contextlib.asynccontextmanager
    async def _survive_errors(self) -> AsyncIterator[None]:
        """Report and suppress an error, and pause so that the caller's loop can try again."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, RedisError | OSError):
                log.exception("Using %s failed in an unforeseen way", self._label)
            self._report(self._describe(error))
            # After a failover, reconnect to reach the new master.
            if isinstance(error, ReadOnlyError):
                await self._redis.connection_pool.disconnect()
            await asyncio.sleep(RETRY_SECONDS)

    def _describe(self, error: Exception) -> str:
        # If no master is found, the library's message goes on to list all its clients.
        return str(self._server.unusable(str(error).partition(" : <")[0]))

    def _report(self, problem: str | None) -> None:
        if bool(problem) != bool(self.problem):
            slower = f"{problem} Work goes on, more slowly."
            log.warning(slower if problem else f"{self._label} works again.")
        self.problem = problem


def _stop_if_cancelled() -> None:
    """redis-py sends through `asyncio.wait_for`, which in Python 3.11 can lose a cancellation."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def _parse_signals(data: bytes) -> list[Signal]:
    try:
        return list(from_json(data))
    except (ValueError, TypeError):
        log.warning("Something other than Sayso publishes on its topics in Redis.")
        return []
