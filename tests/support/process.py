"""The gateway as a real process that can be killed, at a chosen commit too.

It is forked from a server that has already imported the SDKs, so a restart takes a moment.
"""

import itertools
import multiprocessing
import os
import resource
import signal
import sys

from tests.support.api import eventually

_numbers = itertools.count(1)
_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(
    [
        "sayso.app",
        "sayso.cli",
        "sayso.adapters.models.openai",
        "sayso.channels.telegram",
        "sayso.channels.slack",
        "sayso.channels.discord",
        "alembic.command",
        "tests.support.process",
    ]
)


def _main(arguments, folder, log, doom):
    from sayso.cli import main

    os.setsid()
    os.chdir(folder)
    for name in os.environ.keys() - {"PATH", "LANG"}:
        del os.environ[name]
    os.environ["HOME"] = str(folder)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if doom:
        _die_at(*doom, armed=folder / "armed")
    sys.argv = ["sayso", *arguments]
    main()


def _die_at(number, side, armed):
    """`kill -9` just before or after the store's nth commit, counted once the file exists."""
    from sayso.adapters.store.sqlite import SqliteStore

    commit, count = SqliteStore._make_durable, 0

    def doomed(store):
        nonlocal count
        count += armed.exists()
        if (count, side) == (number, "before"):
            os.kill(os.getpid(), signal.SIGKILL)
        commit(store)
        if count == number:
            os.kill(os.getpid(), signal.SIGKILL)

    SqliteStore._make_durable = doomed


class Process:
    def __init__(self, folder, *arguments, doom=None):
        self._log = folder / f"output-{next(_numbers)}.log"
        self._log.touch()
        self._process = _forking.Process(target=_main, args=(arguments, folder, self._log, doom))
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
