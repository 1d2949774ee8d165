"""This node's lease, on the database's clock, and what it sees of the others."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

import orjson
import psycopg
from pydantic import TypeAdapter
from sqlalchemy.util import greenlet_spawn

from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.postgres.database import NOW, SHARED, label, newer, trouble
from sayso.adapters.store.postgres.sql import PostgresSql
from sayso.adapters.store.postgres.wire import Wire
from sayso.adapters.store.rows import Tx
from sayso.runtime import clock
from sayso.runtime.errors import StoreUnavailable
from sayso.runtime.ports.cluster import GRACE_SECONDS, Survey
from sayso.runtime.records import Node

T = TypeVar("T")
TRUSTED = 0.8  # Of the lease. The rest is time in which to stop.

_RENEW = f"""UPDATE nodes SET expires_at = {NOW} + $2, problems = $3
    WHERE id = $1 AND expires_at > {NOW} RETURNING {NOW}"""
# A frozen node's connections may hold locks.
_CUT_OFF = f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity, nodes
    WHERE application_name = 'sayso ' || id AND (expires_at <= {NOW} OR id = $1)"""
_REMOVE = f"DELETE FROM nodes WHERE expires_at <= {NOW} OR id = $1"
_WORKING = "status IN ('RUNNING', 'PAUSE_REQUESTED')"
_CHANNEL = """substring(address FROM '"channel":"([^"]*)"')"""
_SURVEY = f"""
WITH me AS (SELECT holds::jsonb, {NOW} - {GRACE_SECONDS} AS due FROM nodes WHERE id = $1),
     others AS (SELECT json_array_elements_text(holds::json) FROM nodes WHERE id <> $1)
SELECT json_build_object(
    'nodes', array(
        SELECT to_jsonb(nodes) || jsonb_build_object(
            'channels', channels::jsonb, 'holds', holds::jsonb, 'problems', problems::jsonb)
        FROM nodes ORDER BY started_at),
    'working', array(SELECT id FROM runs WHERE {_WORKING} AND node = $1),
    'lanes', array(
        SELECT session_id FROM runs waiting
        WHERE status IN ('QUEUED', 'RUNNING', 'PAUSE_REQUESTED') AND position < due
          AND (address IS NULL OR {_CHANNEL} NOT IN (TABLE others))
          AND NOT EXISTS (SELECT FROM runs JOIN nodes ON nodes.id = node
                          WHERE session_id = waiting.session_id AND {_WORKING})
        GROUP BY session_id ORDER BY min(position) LIMIT $2),
    'unsent', array(
        SELECT DISTINCT ON (lane) address::json FROM outbox
        WHERE status = 'pending' AND created_at < due AND holds ? {_CHANNEL}),
    'last_events', (
        SELECT coalesce(json_object_agg(id, last_event), '{{}}') FROM sessions
        WHERE id = ANY (array(SELECT json_array_elements_text($3)))),
    'decisions_due', least(
        (SELECT min(expires_at) FROM decisions WHERE status = 'pending'),
        (SELECT min(remind_at) FROM decisions WHERE status = 'pending'),
        (SELECT min(expires_at) FROM pairings), 'infinity') < due,
    'schedules_due', least((SELECT min(next_at) FROM schedules), 'infinity') < due,
    'knowledge', concat(
        (SELECT sum(hashtextextended(name, id)) FROM agents), ' ',
        (SELECT sum(split_part(value, ' ', 1)::int8) FROM preferences
         WHERE name LIKE 'knowledge/%')),
    'default_model', (SELECT value FROM preferences WHERE name = 'default_model'))
FROM me"""
_READ_SURVEY = TypeAdapter(Survey).validate_json


class PostgresRegistry:
    def __init__(self, url: str, lease: float, on_lapse: Callable[[], None]) -> None:
        self.lease, self.id = lease, ""
        self.problem: str | None = None
        # A node that freezes inside a transaction holds the others up no longer than this.
        self.settings = {"idle_in_transaction_session_timeout": f"{max(lease / 4, 1):.3f}s"}
        self._url, self._on_lapse = url, on_lapse
        self._until = 0.0
        self._wire: Wire | None = None
        self._lock = asyncio.Lock()

    @property
    def seconds_left(self) -> float:
        return self._until - time.monotonic()

    def check(self) -> None:
        if self.seconds_left <= 0:
            lapsed = f"This node has lost its lease in {label(self._url)}, and is joining again."
            raise StoreUnavailable(self.problem or lapsed)

    async def join(self, node: Node) -> None:
        def job(wire: Wire) -> None:
            self._remove(wire, self.id)
            self.id = node.id
            (sql := PostgresSql()).begin(wire)
            wire.send(f"SELECT {SHARED}")  # No migration is under way.
            [[found]] = wire.fetch("SELECT max(version_num) FROM alembic_version")
            if found != database.REVISIONS[-1]:
                raise UnusableDatabase(newer(self._url, found))
            asked, [[now]] = time.monotonic(), wire.fetch(f"SELECT {NOW}")
            Tx(sql).nodes.add(replace(node, started_at=now, expires_at=now + self.lease))
            wire.fetch("COMMIT")
            self._extend(asked, now)

        await self._do(job, max(self.lease, 5))

    async def renew(self, problems: Mapping[str, str]) -> None:
        def job(wire: Wire) -> None:
            asked = time.monotonic()
            found = wire.fetch(_RENEW, (self.id, self.lease, orjson.dumps(problems).decode()))
            if not found:
                self.give_up()
            elif self.seconds_left > 0:
                self._extend(asked, found[0][0])

        await self._do(job)

    async def survey(self, lanes: int, sessions: Collection[str]) -> Survey:
        values = (self.id, lanes, orjson.dumps([*sessions]).decode())
        if not (found := await self._do(lambda wire: wire.fetch(_SURVEY, values))):
            self.give_up()
        self.check()
        return _READ_SURVEY(found[0][0])

    async def reap(self) -> None:
        await self._do(lambda wire: self._remove(wire, ""))

    def give_up(self) -> None:
        self._until = 0
        self._on_lapse()

    async def leave(self) -> None:
        self.give_up()
        try:
            await self._do(lambda wire: self._remove(wire, self.id))
        finally:
            clock.stop_following()
            if self._wire:
                self._wire.close()

    def _remove(self, wire: Wire, own: str) -> None:
        wire.send(_CUT_OFF, (own,))
        wire.change(_REMOVE, (own,))

    def _extend(self, asked: float, now: float) -> None:
        self._until = asked + self.lease * TRUSTED
        clock.follow(now, within=time.monotonic() - asked)

    async def _do(self, job: Callable[[Wire], T], patience: float = 0) -> T:
        async with self._lock:
            try:
                async with asyncio.timeout(patience or max(self.lease / 4, 1)):
                    if not (self._wire and self._wire.open):
                        self._wire = await Wire.on_loop(self._url, "sayso lease", self.settings)
                    result = await greenlet_spawn(job, self._wire)
            except (psycopg.Error, TimeoutError) as error:
                if self._wire:
                    self._wire.close()
                reason = error if str(error) else TimeoutError("it does not answer")
                self.problem = trouble(self._url, reason)
                raise StoreUnavailable(self.problem) from None
        self.problem = None
        return result
