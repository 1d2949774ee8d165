"""Open the store and the queue: SQLite or PostgreSQL, and memory, Redis or RocketMQ."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sayso import datadir
from sayso.adapters import stored_secrets
from sayso.adapters.backups import LocalBackups
from sayso.adapters.queue import MemoryQueue
from sayso.adapters.store.sqlite import SqliteStore
from sayso.config import Settings
from sayso.runtime.admin import stored_settings
from sayso.runtime.core import clock, diagnostics
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.node.hub import Hub
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.services import Broker, Queue
from sayso.runtime.ports.store import Above, Store, Tx, get_preference

if TYPE_CHECKING:
    from sayso.adapters.rocketmq import RocketMqQueue


@dataclass(frozen=True, slots=True)
class Backends:
    store: Store
    queue: Queue
    node: LocalNode
    brokers: list[Broker]  # Empty if the queue is in memory.
    stored: stored_settings.Stored  # The entries that were set in the console, as of the start.


@contextlib.asynccontextmanager
async def open_backends(
    settings: Settings, secrets: Secrets, say: Callable[[str], None]
) -> AsyncIterator[Backends]:
    async with contextlib.AsyncExitStack() as stack:
        if rocketmq := rocketmq_queue(settings):
            stack.push_async_callback(rocketmq.close)
            await rocketmq.check()  # The node starts whatever the problem is, and reports it.
        redis = None
        # With RocketMQ as the queue, Redis carries only signals, and one node needs none.
        if settings.redis_url and (settings.postgres or not rocketmq):
            from sayso.adapters.redis import RedisBroker, Unusable

            try:
                redis = RedisBroker(settings.redis_url.get_secret_value())
                stack.push_async_callback(redis.close)
                await redis.check()  # If Redis is merely down, the node starts without it.
            except Unusable as error:
                raise datadir.CannotStart(secrets.mask(str(error))) from None
        brokers: list[Broker] = [broker for broker in (rocketmq, redis) if broker]
        queue, workers = rocketmq or redis or MemoryQueue(), settings.limits.max_concurrent_runs
        if not (url := settings.postgres):
            stack.enter_context(datadir.occupy(settings, say))
            stack.push_async_callback((sqlite := SqliteStore(settings.database)).close)
            stored = await sqlite.read(stored_settings.read)
            yield Backends(sqlite, queue, LocalNode(Hub(secrets), workers), brokers, stored)
            return

        from sayso.adapters.store.postgres import database
        from sayso.adapters.store.postgres.store import PostgresStore
        from sayso.runtime.cluster.node import ClusterNode

        datadir.create(settings)
        await asyncio.to_thread(datadir.require_moved, settings)
        if earlier := await asyncio.to_thread(database.prepare, url):
            say(f"The database was upgraded from format {earlier}.")
        say(f"Database: {database.label(url)}")

        def read_stored() -> stored_settings.Stored:
            # The store works only once the node has joined, and it joins with its channels.
            with database.transaction(url, write=False) as tx:
                return stored_settings.read(tx)

        stored = await asyncio.to_thread(read_stored)
        store = PostgresStore(url, settings.cluster.lease, settings.cluster.connections)
        node = ClusterNode(secrets, workers, store, store.registry, redis)
        # Other nodes can then take over at once, without waiting for the lease.
        stack.callback(node.publish, "look")
        stack.push_async_callback(store.close)
        yield Backends(store, queue, node, brokers, stored)


def rocketmq_queue(settings: Settings) -> "RocketMqQueue | None":
    if (entry := settings.rocketmq) is None:
        return None
    if extra := diagnostics.missing_extra("rocketmq", "rocketmq", "grpc"):
        raise datadir.CannotStart(f"[rocketmq] needs {extra}")
    from sayso.adapters.rocketmq import Access, RocketMqQueue

    access = Access(
        endpoints=tuple(entry.endpoints),
        topic=entry.topic,
        group=entry.group,
        namespace=entry.namespace or "",
        access_key=entry.access_key.get_secret_value() if entry.access_key else "",
        secret_key=entry.secret_key.get_secret_value() if entry.secret_key else "",
        tls=entry.tls,
    )
    return RocketMqQueue(access)


async def check_key(settings: Settings, store: Store, cipher: Cipher, node_id: str | None) -> None:
    """Check that this node's key is the key that the stored secrets are encrypted with.

    Raises `CannotStart` if it is not. The first start also encrypts any secrets stored in clear.
    """
    path = settings.data_dir / datadir.KEY_FILE
    known = await store.read(lambda tx: get_preference(tx, stored_secrets.FINGERPRINT))
    if known == cipher.fingerprint:
        return
    if known is None:  # The fingerprint is stored last, so an interrupted start repeats this step.
        await asyncio.to_thread(LocalBackups(settings.data_dir).encrypt, cipher)
        found = await store.write(
            lambda tx: stored_secrets.encrypt_clear(tx, cipher), in_thread=True
        )
        # The token of a run that has ended may be left in the file's unused space.
        if found or await store.read(lambda tx: bool(tx.runs.pluck("id", limit=1))):
            try:
                await store.purge(rewrite=True)
            except StoreUnavailable as error:
                why = "Secrets that were stored in clear could not be overwritten."
                raise datadir.CannotStart(f"{why} {error}") from None

    def adopt(tx: Tx) -> None:
        tx.lock("start")
        if (stored := get_preference(tx, stored_secrets.FINGERPRINT)) == cipher.fingerprint:
            return
        others = [n.name for n in tx.nodes.find(expires_at=Above(clock.now())) if n.id != node_id]
        if stored and others:
            raise datadir.CannotStart(
                f"The key in {path} is not the one that {', '.join(others)} uses. "
                "Give every node the same data_dir, or a copy of that node's file."
            )
        if lost := stored_secrets.unreadable(tx, cipher):
            raise datadir.CannotStart(
                f"The key in {path} does not decrypt the secrets in the database ({len(lost)}). "
                "Put the right file there. If it is lost, run `sayso reset-key`."
            )
        stored_secrets.adopt(tx, cipher)

    await store.write(adopt, in_thread=True)
