"""SQLAlchemy engines for PostgreSQL, and error messages that name the server."""

import asyncio
import contextlib
import os
import socket
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import create_async_engine

from sayso.adapters.store.database import UnusableDatabase

T = TypeVar("T")
Progress = Callable[[], int]  # Returns the number of statements that a job has sent.

# A placeholder. The real URL goes to libpq, so that all of libpq's options work.
_URL = "postgresql+psycopg://"
_ENGINE_OPTIONS: Any = {
    "paramstyle": "numeric_dollar",
    "isolation_level": "AUTOCOMMIT",  # Each transaction sends its own BEGIN, with its settings.
    "hide_parameters": True,
    "use_native_hstore": False,
}
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,  # Otherwise a send to a dead host would wait for 15 minutes.
}
_MAX_PREPARED = 300
# A connection is cut if a statement gets no answer for between this long and twice as long. TCP's
# own checks do not help when a proxy keeps the connection open but forwards nothing.
SILENCE_SECONDS = 10
# PostgreSQL text cannot hold NUL, which people and tools do send, so it is escaped.
_ESCAPE = "\uffff"


class _TextDumper(Dumper):
    def dump(self, obj: str) -> bytes:
        if "\0" in obj or _ESCAPE in obj:
            obj = obj.replace(_ESCAPE, f"{_ESCAPE}1").replace("\0", f"{_ESCAPE}0")
        return obj.encode()


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        if _ESCAPE in (text := str(data, "utf-8")):
            return text.replace(f"{_ESCAPE}0", "\0").replace(f"{_ESCAPE}1", _ESCAPE)
        return text


_ADAPTERS = AdaptersMap(psycopg.adapters)
_ADAPTERS.register_dumper(str, _TextDumper)
_ADAPTERS.register_loader("text", _TextLoader)


def label(url: str) -> str:
    """Return a name for the database to use in messages, without its password."""
    try:
        options = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # The error's text may quote the password.
        raise UnusableDatabase(
            "database_url has an option that PostgreSQL does not know, or a % not written as %25."
        ) from None
    address = f"{options.get('host', 'this machine')}:{options.get('port', 5432)}"
    return f"PostgreSQL at {address}/{options.get('dbname', '')}".rstrip("/")


def describe_error(url: str, error: BaseException) -> str:
    text = str(driver_error(error))
    reason = text.strip().partition("\n")[0].rpartition("failed: ")[2].rstrip(".")
    return f"{label(url)} cannot be used: {' '.join(reason.split())}."


def driver_error(error: BaseException) -> BaseException:
    """Return psycopg's own error. SQLAlchemy wraps connect and commit errors, not a cursor's."""
    return error.orig or error if isinstance(error, sa.exc.DBAPIError) else error


def _connection_options(url: str) -> Any:
    own = {"application_name": "sayso", "client_encoding": "utf8"}
    return _CONNECTION_DEFAULTS | conninfo_to_dict(url) | own | {"context": _ADAPTERS}


def blocking_engine(url: str, **options: Any) -> sa.Engine:
    """Create a synchronous engine. It prepares no statements, so it works through any pooler."""
    label(url)  # This raises if the URL cannot be parsed.

    def connect() -> psycopg.Connection[Any]:
        return psycopg.connect(
            **_connection_options(url), cursor_factory=psycopg.RawCursor, prepare_threshold=None
        )

    return sa.create_engine(_URL, creator=connect, **_ENGINE_OPTIONS | options)


class Pool:
    """Runs synchronous functions on an async engine's connections, without blocking the loop."""

    def __init__(self, url: str, **options: Any) -> None:
        self._url = url
        self.synchronous_commit = "off"  # The server's setting, as read by the newest connection.
        self._engine = create_async_engine(
            _URL, async_creator=self._connect, pool_use_lifo=True, **_ENGINE_OPTIONS | options
        )
        self._in_use: set[psycopg.AsyncConnection[Any]] = set()
        # A job may still finish after its connection was cut, and the driver then does not notice.
        self._was_cut: weakref.WeakSet[psycopg.AsyncConnection[Any]] = weakref.WeakSet()

    async def run(self, job: Callable[[sa.Connection], T], progress: Progress | None = None) -> T:
        """Run a job. With `progress`, cut its connection if that number stops changing."""
        async with self._engine.connect() as connection:
            return await connection.run_sync(self._run_tracked, job, progress)

    def cut_connections(self) -> None:
        """Make every running statement fail at once, even if the server has stopped responding."""
        for driver in self._in_use:
            self._cut(driver)

    async def close(self) -> None:
        await self._engine.dispose()

    def _run_tracked(
        self,
        connection: sa.Connection,
        job: Callable[[sa.Connection], T],
        progress: Progress | None,
    ) -> T:
        driver: Any = connection.connection.driver_connection
        self._in_use.add(driver)
        try:
            with self._cut_if_silent(driver, progress) if progress else contextlib.nullcontext():
                return job(connection)
        except Exception:
            if not (driver.closed or connection.invalidated):
                # Otherwise the pool would log the failed rollback as an error.
                with contextlib.suppress(psycopg.Error):
                    connection.connection.rollback()
            raise
        finally:
            self._in_use.discard(driver)
            if driver.closed or driver in self._was_cut:
                connection.invalidate()

    async def _connect(self) -> psycopg.AsyncConnection[Any]:
        driver = await psycopg.AsyncConnection.connect(
            **_connection_options(self._url), cursor_factory=psycopg.AsyncRawCursor, autocommit=True
        )
        self._in_use.add(driver)
        try:
            with self._cut_if_silent(driver, lambda: 0):  # A pooler may have no free connection.
                cursor = await driver.execute(
                    "SELECT pg_backend_pid(), current_setting('synchronous_commit')"
                )
            [[backend, self.synchronous_commit]] = await cursor.fetchall()
        except BaseException:
            await driver.close()
            raise
        finally:
            self._in_use.discard(driver)
        driver.prepared_max = _MAX_PREPARED
        # Detect a pooler, which announces a process id of its own. A pooler may send each
        # transaction to a different server process, which would not have our prepared statements.
        if backend != driver.info.backend_pid:
            driver.prepare_threshold = None
        return driver

    @contextlib.contextmanager
    def _cut_if_silent(
        self, driver: psycopg.AsyncConnection[Any], progress: Progress
    ) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check(earlier: int) -> None:
            nonlocal timer
            if progress() == earlier:
                self._cut(driver)
            else:
                timer = loop.call_later(SILENCE_SECONDS, check, progress())

        timer = loop.call_later(SILENCE_SECONDS, check, progress())
        try:
            yield
        finally:
            timer.cancel()

    def _cut(self, driver: psycopg.AsyncConnection[Any]) -> None:
        """Shut a connection's socket down, so that the statement that waits on it fails."""
        self._was_cut.add(driver)
        with (
            contextlib.suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(driver.fileno())) as duplicate,
        ):
            duplicate.shutdown(socket.SHUT_RDWR)
