"""The gateway as a real process that can be killed, at a chosen commit too.

It is forked from a server that has already imported the SDKs, so a restart takes a moment.
"""

import contextlib
import gc
import io
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import time

from tests.support.api import eventually

_numbers = itertools.count(1)
_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(
    [
        "sayso.app",
        "sayso.cli",
        "sayso.web.app",
        "sayso.web.server",
        "sayso.adapters.models.openai.model",
        "sayso.adapters.redis",
        "sayso.adapters.store.postgres.store",
        "sayso.channels.telegram.channel",
        "sayso.channels.slack.channel",
        "sayso.channels.discord.channel",
        "sayso.channels.matrix.channel",
        "alembic.command",
        "tests.support.process",
    ]
)
_STEP = """
SELECT status, json_extract(checkpoint, '$.node', '$.journal[0].attempts'),
       (SELECT count(*) FROM events WHERE run_id = runs.id),
       (SELECT group_concat(status || json_array_length(shown)) FROM outbox)
FROM runs WHERE content = ?
"""
_STEP_ON_POSTGRES = """
SELECT status, checkpoint::json ->> 'node', checkpoint::json #>> '{journal,0,attempts}',
       (SELECT count(*) FROM events WHERE run_id = runs.id),
       (SELECT string_agg(status || json_array_length(shown::json), ',' ORDER BY id) FROM outbox)
FROM runs WHERE content = $1
"""


def _main(arguments, folder, log, doom, typed, variables, skew):
    from sayso.cli import main

    gc.freeze()  # A collection would walk, and so copy, all that the fork server has imported.
    os.setsid()
    os.chdir(folder)
    for name in os.environ.keys() - {"PATH", "LANG"}:
        del os.environ[name]
    os.environ["HOME"] = str(folder)
    os.environ.update(variables)
    if typed is not None:
        sys.stdin = io.StringIO(typed)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if skew is not None:
        true_time = time.time
        time.time = lambda: true_time() + skew.value
    if doom and doom[1] == "rename":
        _die_at_a_rename(doom[0])
    elif doom:
        _die_at_a_new_step(*doom, record=folder / "steps")
    sys.argv = ["sayso", *arguments]
    main()


def _die_at_a_rename(number):
    """`kill -9` just after this many files have been moved into or out of a workspace."""
    rename, count = os.rename, itertools.count(1)

    def dying(*paths, **folders):
        rename(*paths, **folders)
        if folders and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    os.rename = dying


def _die_at_a_new_step(message, side, record):
    """`kill -9` just before or after a commit that takes this message's turn somewhere new.

    `record` lists the steps at which earlier processes died.
    """
    from sayso.adapters.store.postgres.sql import PostgresSql
    from sayso.adapters.store.sqlite import SqliteStore

    sqlite_commit, postgres_commit = SqliteStore._make_durable, PostgresSql.commit
    record.touch()

    @contextlib.contextmanager
    def dying(step):
        def die(now):
            if now == side and step and repr(step) not in record.read_text().splitlines():
                record.write_text(f"{record.read_text()}{step!r}\n")
                os.kill(os.getpid(), signal.SIGKILL)

        die("before")
        yield
        die("after")

    def on_sqlite(store):
        with dying(store._raw.execute(_STEP, (message,)).fetchone()):
            sqlite_commit(store)

    def on_postgres(sql):
        wrote = sql.fetch("SELECT pg_current_xact_id_if_assigned()")[0][0]
        with dying(wrote and sql.fetch(_STEP_ON_POSTGRES, (message,))):
            postgres_commit(sql)

    SqliteStore._make_durable, PostgresSql.commit = on_sqlite, on_postgres


class Process:
    def __init__(self, folder, *arguments, doom=None, typed=None, variables=(), skew=None):
        """`skew` is a shared number: by how many seconds its clock is ahead."""
        self._log = folder / f"output-{next(_numbers)}.log"
        self._log.touch()
        given = (arguments, folder, self._log, doom, typed, variables, skew)
        self._process = _forking.Process(target=_main, args=given)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text()

    @property
    def alive(self):
        return self._process.is_alive()

    async def exited(self):
        await eventually(lambda: not self.alive)
        return self._process.exitcode

    async def kill(self):
        self._process.kill()
        await self.exited()

    async def terminate(self):
        self._process.terminate()
        return await self.exited()

    def limit_file_size(self, size):
        """As a full disk would, refuse writes beyond this size. None lifts the limit."""
        soft = resource.RLIM_INFINITY if size is None else size
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (soft, resource.RLIM_INFINITY))
