"""What the engine stands on: SQLite and memory, or PostgreSQL and Redis."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sayso import datadir
from sayso.adapters.queue import MemoryQueue
from sayso.adapters.store.sqlite import SqliteStore
from sayso.config import Settings
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.node.hub import Hub
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.services import Queue
from sayso.runtime.ports.store import Store

if TYPE_CHECKING:
    from sayso.adapters.redis import RedisBroker


@dataclass(frozen=True, slots=True)
class Backends:
    store: Store
    queue: Queue
    node: LocalNode
    redis: "RedisBroker | None"


@contextlib.asynccontextmanager
async def opened(
    settings: Settings, secrets: Secrets, say: Callable[[str], None]
) -> AsyncIterator[Backends]:
    async with contextlib.AsyncExitStack() as stack:
        redis = None
        if settings.redis_url:
            from sayso.adapters.redis import RedisBroker, Unusable

            try:
                redis = RedisBroker(settings.redis_url.get_secret_value())
                stack.push_async_callback(redis.close)
                await redis.check()  # If it is merely down, the node starts without it.
            except Unusable as error:
                raise datadir.CannotStart(secrets.mask(str(error))) from None
        queue, workers = redis or MemoryQueue(), settings.limits.max_concurrent_runs
        if not (url := settings.postgres):
            stack.enter_context(datadir.occupy(settings, say))
            stack.push_async_callback((sqlite := SqliteStore(settings.database)).close)
            yield Backends(sqlite, queue, LocalNode(Hub(secrets), workers), redis)
            return

        from sayso.adapters.store.postgres import database
        from sayso.adapters.store.postgres.store import PostgresStore
        from sayso.runtime.cluster.node import ClusterNode

        datadir.create(settings)
        await asyncio.to_thread(datadir.require_moved, settings)
        if earlier := await asyncio.to_thread(database.prepare, url):
            say(f"The database was upgraded from format {earlier}.")
        say(f"Database: {database.label(url)}")
        store = PostgresStore(url, settings.cluster.lease, settings.cluster.connections)
        member = ClusterNode(secrets, workers, store, store.registry, redis)
        stack.callback(member.publish, "look")  # What it held is free, with no lease to wait out.
        stack.push_async_callback(store.close)
        yield Backends(store, queue, member, redis)
