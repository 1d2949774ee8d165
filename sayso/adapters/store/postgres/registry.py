"""This node's lease, timed by the database's clock, and its poll for work that is waiting."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import orjson
import psycopg
import sqlalchemy as sa
from pydantic import TypeAdapter

from sayso.adapters.store.postgres import engines, upgrade
from sayso.adapters.store.postgres.lock_waits import LOCK_TIMEOUT_MS, LockWaits
from sayso.adapters.store.postgres.sql import NOW, READ_WRITE, PostgresSql, with_settings
from sayso.adapters.store.transaction import Tx
from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.records import NodeLease
from sayso.runtime.core.tasks import retrieve_exception
from sayso.runtime.ports.cluster import GRACE_SECONDS, Poll

T = TypeVar("T")
# The node works for this share of its lease. The rest is a margin in which to stop.
USABLE_LEASE_SHARE = 0.8
JOIN_LOCK_TIMEOUT_MS = 4000

_RENEW = f"""UPDATE nodes SET expires_at = {NOW} + $2, channels = $3, problems = $4
    WHERE id = $1 AND expires_at > {NOW} RETURNING {NOW}"""
# End the transactions of a node that is being removed. If it is frozen, they may hold locks.
_TERMINATE_BACKENDS = f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity, nodes
    WHERE starts_with(application_name, 'sayso ' || id || ' ')
      AND (expires_at <= {NOW} OR id = $1)"""
_REMOVE = f"DELETE FROM nodes WHERE expires_at <= {NOW} OR id = $1"
_ADD_MARKS = """INSERT INTO commit_marks (node, slot)
    SELECT $1, slot FROM generate_series(0, $2::int - 1) slot"""
_WORKING = "status IN ('RUNNING', 'PAUSE_REQUESTED')"
_POLL = f"""
WITH me AS (SELECT {NOW} - {GRACE_SECONDS} AS due FROM nodes WHERE id = $1)
SELECT json_build_object(
    'nodes', array(
        SELECT to_jsonb(nodes)
            || jsonb_build_object('channels', channels::jsonb, 'problems', problems::jsonb)
        FROM nodes ORDER BY started_at),
    'channel_leases', array(SELECT to_jsonb(channel_leases) FROM channel_leases ORDER BY channel),
    'working', array(SELECT id FROM runs WHERE {_WORKING} AND node = $1),
    'ready_sessions', array(
        SELECT session_id FROM runs waiting
        WHERE status IN ('QUEUED', 'RUNNING', 'PAUSE_REQUESTED') AND position < due
          AND NOT EXISTS (SELECT FROM channel_leases WHERE channel = waiting.channel AND node <> $1)
          AND NOT EXISTS (SELECT FROM runs JOIN nodes ON nodes.id = node
                          WHERE session_id = waiting.session_id AND {_WORKING})
        GROUP BY session_id ORDER BY min(position) LIMIT $2),
    'unsent', array(
        SELECT DISTINCT ON (lane) address::json FROM outbox JOIN channel_leases USING (channel)
        WHERE status = 'pending' AND created_at < due AND node = $1),
    'last_events', (
        SELECT coalesce(json_object_agg(id, last_event), '{{}}') FROM sessions
        WHERE id = ANY ($3::text[])),
    'decisions_due', least(
        (SELECT min(expires_at) FROM decisions WHERE status = 'pending'),
        (SELECT min(remind_at) FROM decisions WHERE status = 'pending'),
        (SELECT min(escalate_at) FROM decisions WHERE status = 'pending'),
        (SELECT min(expires_at) FROM pairings), 'infinity') < due,
    'schedules_due', least((SELECT min(next_at) FROM schedules), 'infinity') < due,
    'audit_due', EXISTS (SELECT FROM audit_queue),
    'knowledge', concat(
        (SELECT sum(hashtextextended(name, id)) FROM agents), ' ',
        (SELECT sum(hashtextextended(name || value, 0)) FROM preferences
         WHERE tenant = 'default' AND starts_with(name, 'knowledge/'))),
    'settings', (
        SELECT coalesce(json_object_agg(name, value), '{{}}') FROM preferences
        WHERE tenant = 'default' AND starts_with(name, 'settings/')),
    'default_model', (
        SELECT value FROM preferences WHERE tenant = 'default' AND name = 'default_model'))::text
FROM me"""
_parse_poll = TypeAdapter(Poll).validate_json


class PostgresRegistry:
    """Holds this node's lease. It has its own connections, so a busy pool cannot delay it."""

    def __init__(
        self,
        url: str,
        lease: float,
        slots: int,
        lock_waits: LockWaits,
        on_lapse: Callable[[], None],
    ) -> None:
        self.lease, self.id = lease, ""
        self.problem: str | None = None
        # A node that freezes inside a transaction holds its locks no longer than this.
        self.idle_timeout = f"{min(max(lease / 4, 1), 30) * 1000:.0f}ms"
        self._url, self._slots, self._on_lapse = url, slots, on_lapse
        self._lock_waits = lock_waits
        self._until = 0.0
        self._pool = engines.Pool(url, pool_size=1, max_overflow=-1)
        self._lock = asyncio.Lock()
        self._abandoned: set[asyncio.Task[Any]] = set()

    @property
    def seconds_left(self) -> float:
        return self._until - time.monotonic()

    def check(self) -> None:
        """Raise `StoreUnavailable` unless this node has a valid lease."""
        if self.seconds_left <= 0:
            where = engines.label(self._url)
            lapsed = f"This node has lost its lease in {where}, and is joining again."
            raise StoreUnavailable(self.problem or lapsed)

    async def join(self, node: NodeLease) -> None:
        def job(sql: PostgresSql) -> tuple[float, float]:
            upgrade.require_compatible(sql.connection, self._url)
            sent_at, [[now]] = time.monotonic(), sql.fetch(f"SELECT {NOW}")
            Tx(sql).nodes.add(replace(node, started_at=now, expires_at=now + self.lease))
            sql.change(_ADD_MARKS, (node.id, self._slots))
            return sent_at, now

        await self._run(partial(_remove, self.id), is_patient=True)
        self.id = node.id
        self._extend(*await self._run(job, is_patient=True))

    async def renew(self, channels: Sequence[str], problems: Mapping[str, str]) -> None:
        sent_at = time.monotonic()
        published = (orjson.dumps(value).decode() for value in (channels, problems))
        now = await self._scalar(_RENEW, self.id, self.lease, *published)
        if now is None:
            self.give_up()
        elif self.seconds_left > 0:
            self._extend(sent_at, now)

    async def poll(self, limit: int, sessions: Collection[str]) -> Poll:
        if (found := await self._scalar(_POLL, self.id, limit, [*sessions])) is None:
            self.give_up()
        self.check()
        return _parse_poll(found)

    async def reap(self) -> None:
        """Remove the nodes whose leases have expired."""
        await self._run(partial(_remove, ""))

    def give_up(self) -> None:
        self._until = 0
        self._on_lapse()

    async def leave(self) -> None:
        self.give_up()
        try:
            await self._run(partial(_remove, self.id))
        finally:
            clock.stop_following()
            if self._abandoned:
                await asyncio.wait(self._abandoned, timeout=1)
            await self._pool.close()

    def _extend(self, sent_at: float, now: float) -> None:
        self._until = sent_at + self.lease * USABLE_LEASE_SHARE
        clock.follow(now, within=time.monotonic() - sent_at)

    async def _scalar(self, statement: str, *values: object) -> Any:
        rows = await self._run(lambda sql: sql.fetch(statement, values))
        return rows[0][0] if rows else None

    async def _run(self, job: Callable[[PostgresSql], T], *, is_patient: bool = False) -> T:
        """Run a job as one transaction. Only a patient job may use up a large part of the lease."""
        timeout = max(self.lease, 5) if is_patient else max(self.lease / 4, 1)
        begin_sql = with_settings(
            READ_WRITE,
            lock_timeout=JOIN_LOCK_TIMEOUT_MS if is_patient else LOCK_TIMEOUT_MS,
            idle_in_transaction_session_timeout=self.idle_timeout,
        )

        def unless_abandoned(connection: sa.Connection) -> T:
            if task in self._abandoned:  # Connecting took too long.
                raise TimeoutError
            sql = PostgresSql(self._lock_waits.note)
            sql.begin(connection, begin_sql)
            result = job(sql)
            sql.commit()
            return result

        async with self._lock:
            task = asyncio.create_task(self._pool.run(unless_abandoned))
            try:
                async with asyncio.timeout(timeout):
                    result = await asyncio.shield(task)
            except (psycopg.Error, sa.exc.DBAPIError, TimeoutError) as error:
                reason = error if str(error) else TimeoutError("it does not answer")
                self.problem = engines.describe_error(self._url, reason)
                raise StoreUnavailable(self.problem) from None
            finally:
                # Cancelling the task would wait for a server that may not respond.
                if not task.done():
                    self._abandoned.add(task)
                    task.add_done_callback(self._abandoned.discard)
                    task.add_done_callback(retrieve_exception)
                    self._pool.cut_connections()
        self.problem = None
        return result


def _remove(node_id: str, sql: PostgresSql) -> None:
    """Remove the node with this id, and all nodes whose leases have expired."""
    sql.fetch(_TERMINATE_BACKENDS, (node_id,))
    sql.change(_REMOVE, (node_id,))
