"""One connection, on which statements queue up until one's answer is needed, then go together.

A round trip costs more than most statements do, so this drives libpq's pipeline mode through
psycopg. Its methods are plain functions, as jobs are. On the event loop they are called in a
greenlet, which yields to the loop while it waits; anywhere else they block.
"""

import asyncio
import os
import selectors
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import error_from_result
from sqlalchemy.util import await_

from sayso.adapters.store.rows import Values

MAX_PREPARED = 1000
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,  # Else what is sent to a host that has gone waits 15 minutes.
}
# Every statement has an index to use. Planning each anew would cost more than running it.
_SETTINGS = {"plan_cache_mode": "force_generic_plan", "enable_seqscan": "off", "jit": "off"}
_DURABLE = """SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'"""
_ESCAPE = "\uffff"  # Text in PostgreSQL cannot hold NUL, which people and tools do send.


class Missed(psycopg.Error):
    """A statement that had to change a row changed none."""


class Statement(NamedTuple):
    text: str
    values: list[bytes | None]
    must: bool = False


def statement(text: str, values: Values = (), must: bool = False) -> Statement:
    return Statement(text, [_encoded(value) for value in values], must)


def connect(url: str, name: str = "sayso") -> psycopg.Connection[Any]:
    options: Any = _DEFAULTS | conninfo_to_dict(url)
    options |= {"application_name": name, "client_encoding": "utf8"}
    return psycopg.connect(**options)


class Wire:
    """After an error, the transaction is lost. If the wire is not `open`, so is the connection."""

    def __init__(self, url: str, name: str = "sayso", settings: Mapping[str, str] = {}) -> None:
        self.queue: list[Statement] = []
        self._connection = connect(url, name)
        self._pg = self._connection.pgconn
        self._pg.enter_pipeline_mode()
        # libpq closes its own socket without warning, which an event loop must not be watching.
        self._socket: int | None = os.dup(self._pg.socket)
        self._prepared: dict[str, bytes] = {}
        self._names = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._lost = "the connection is closed"
        for setting in {**_SETTINGS, **settings}.items():
            self.send("SELECT set_config($1, $2, false)", setting)
        self.fetch(_DURABLE)

    @classmethod
    async def on_loop(cls, url: str, name: str, settings: Mapping[str, str] = {}) -> "Wire":
        opening = asyncio.get_running_loop().run_in_executor(None, cls, url, name, settings)
        try:
            wire = await asyncio.shield(opening)
        except asyncio.CancelledError:  # The thread goes on, and may yet succeed.
            opening.add_done_callback(_close_late)
            raise
        assert wire._socket is not None
        wire._loop = asyncio.get_running_loop()
        wire._loop.add_reader(wire._socket, wire._readable)
        return wire

    @property
    def open(self) -> bool:
        return self._socket is not None

    def send(self, text: str, values: Values = ()) -> None:
        self.queue.append(statement(text, values))

    def fetch(self, text: str, values: Values = ()) -> list[Any]:
        self.send(text, values)
        return _rows(self.exchange())

    def fetch_all(self, questions: list[Statement]) -> list[list[Any]]:
        self.queue += questions
        return [_rows(result) for result in self._exchange_all()[-len(questions) :]]

    def change(self, text: str, values: Values = ()) -> int:
        self.send(text, values)
        return self.exchange().command_tuples or 0

    def exchange(self) -> pq.abc.PGresult:
        """Send what is queued, and return the last statement's result."""
        return self._exchange_all()[-1]

    def _exchange_all(self) -> list[pq.abc.PGresult]:
        queue, self.queue = self.queue, []
        if not self.open:
            raise psycopg.OperationalError(self._lost)
        try:
            expected = self._transmit(queue)
            results = self._receive()
        except BaseException:  # Cancellation too: the answers could no longer be told apart.
            self.close()
            raise
        answers = []
        for one, result in zip(expected, results, strict=True):
            if result.status == pq.ExecStatus.FATAL_ERROR:
                self._prepared.clear()  # Some that followed it were skipped.
                if self._names > MAX_PREPARED:
                    self.close()
                raise error_from_result(result)
            if one:
                if one.must and not result.command_tuples:
                    raise Missed(one.text)
                answers.append(result)
        return answers

    def close(self, why: str = "") -> None:
        if (socket := self._socket) is not None:
            self._socket, self._lost = None, why or self._lost
            if self._loop:
                self._loop.remove_reader(socket)
                self._loop.remove_writer(socket)
            os.close(socket)
            self._connection.close()
            self._rouse()

    def _transmit(self, queue: list[Statement]) -> list[Statement | None]:
        """Returns what each result will answer. None is the preparing of the next."""
        pg, expected = self._pg, list[Statement | None]()
        for one in queue:
            if (name := self._prepared.get(one.text)) is None and self._names <= MAX_PREPARED:
                self._names += 1
                name = self._prepared[one.text] = b"s%d" % self._names
                pg.send_prepare(name, one.text.encode())
                expected.append(None)
            if name:
                pg.send_query_prepared(name, one.values)
            else:
                pg.send_query_params(one.text.encode(), one.values)
            expected.append(one)
        pg.pipeline_sync()
        while pg.flush():
            self._wait(writing=True)
        return expected

    def _receive(self) -> list[pq.abc.PGresult]:
        pg, results = self._pg, list[pq.abc.PGresult]()
        while True:
            while pg.is_busy():
                self._wait()
            if (result := pg.get_result()) is None:
                if pg.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError(pg.get_error_message())
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            else:
                results.append(result)

    def _wait(self, *, writing: bool = False) -> None:
        assert self._socket is not None
        if self._loop is None:
            with selectors.DefaultSelector() as selector:
                also = selectors.EVENT_WRITE if writing else 0
                selector.register(self._socket, selectors.EVENT_READ | also)
                selector.select()
            self._pg.consume_input()
            return
        self._waiter = self._loop.create_future()
        if writing:
            self._loop.add_writer(self._socket, self._rouse)
        await_(self._waiter)
        if not self.open:
            raise psycopg.OperationalError(self._lost)
        if writing:
            self._loop.remove_writer(self._socket)

    def _readable(self) -> None:
        try:
            self._pg.consume_input()
        except psycopg.OperationalError as error:
            self.close(str(error))
        self._rouse()

    def _rouse(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _rows(result: pq.abc.PGresult) -> list[Any]:
    if not result.ntuples:
        return []
    decode = [_DECODERS.get(result.ftype(column), _text) for column in range(result.nfields)]
    get, columns = result.get_value, list(enumerate(decode))
    return [
        [None if (value := get(row, at)) is None else read(value) for at, read in columns]
        for row in range(result.ntuples)
    ]


def _close_late(opening: asyncio.Future[Wire]) -> None:
    if not opening.exception():
        opening.result().close()


def _encoded(value: object) -> bytes | None:
    if isinstance(value, str):
        if "\0" in value or _ESCAPE in value:
            value = value.replace(_ESCAPE, f"{_ESCAPE}1").replace("\0", f"{_ESCAPE}0")
        return value.encode()
    if isinstance(value, bytes):
        return b"\\x" + value.hex().encode()
    if isinstance(value, bool):
        return b"1" if value else b"0"
    return None if value is None else repr(value).encode()


def _text(value: bytes) -> str:
    if _ESCAPE in (text := value.decode()):
        return text.replace(f"{_ESCAPE}0", "\0").replace(f"{_ESCAPE}1", _ESCAPE)
    return text


_KINDS: dict[str, Callable[[bytes], object]] = {
    "int2 int4 int8": int,
    "float4 float8 numeric": float,
    "bool": b"t".__eq__,
    "bytea": pq.Escaping().unescape_bytea,
}
_DECODERS = {
    psycopg.postgres.types[name].oid: decode
    for names, decode in _KINDS.items()
    for name in names.split()
}
