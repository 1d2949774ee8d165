"""Runs one command: starts its process, holds it to its limits, and ends all that it started."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from sayso.adapters.tools.sandbox import pausing
from sayso.adapters.tools.sandbox.base import Launch
from sayso.adapters.tools.sandbox.loopback import Loopback
from sayso.adapters.tools.shell.disk import DiskWatch
from sayso.adapters.tools.shell.networks import Network
from sayso.adapters.tools.shell.output import Output
from sayso.adapters.tools.shell.proxying import CommandProxy
from sayso.runtime.core.processes import Ending
from sayso.runtime.core.tasks import wait_for_event

_MEASURE_SECONDS, _BACKGROUND_MEASURE_SECONDS = 0.1, 0.5
_EXIT_SECONDS = 4  # For a sandbox to kill its processes and clean up.


@dataclass(frozen=True)
class TimeLimit:
    seconds: float
    source: str  # The setting or the argument that gave it.


@dataclass(kw_only=True, eq=False)
class Command:
    """One command. Call `start` once, and never cancel its task: call `stop` instead."""

    prepare: Callable[[ExitStack, Loopback | None], Launch]  # It is called in a thread.
    workspace: Path
    output: Output
    max_output_megabytes: int
    time_limit: TimeLimit | None
    disk: DiskWatch | None
    join_network: AbstractAsyncContextManager[Network | None]
    proxy: CommandProxy | None = None
    background: bool = False

    network: Network | None = field(default=None, init=False)
    succeeded: bool = field(default=False, init=False)
    was_killed: bool = field(default=False, init=False)
    timed_out: bool = field(default=False, init=False)
    launched: asyncio.Event = field(default_factory=asyncio.Event, init=False)  # Or failed to.
    _exited: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _ended: asyncio.Event = field(default_factory=asyncio.Event, init=False)  # Or is to be killed.
    _process: int | None = field(default=None, init=False)  # Its id, while it runs.
    _why_killed: str | None = field(default=None, init=False)
    _pauses: int = field(default=0, init=False)  # How many callers are inside `paused`.
    _signalling: threading.Lock = field(default_factory=threading.Lock, init=False)

    def start(self) -> asyncio.Task[Ending]:
        task = asyncio.create_task(self._run(), name="shell")
        task.add_done_callback(lambda _: self.launched.set())
        return task

    def stop(self, why: str) -> None:
        self._why_killed = self._why_killed or why
        self._ended.set()

    @property
    def network_problems(self) -> list[str]:
        return self.proxy.problems if self.proxy else []

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Keep a command under bubblewrap from running. It is killed if it will not stop.

        It runs again when the last of several callers has left.
        """
        await self.launched.wait()
        self._pauses += 1
        try:
            if not await asyncio.to_thread(self._pause_or_resume):
                self.stop("it could not be paused for a command with hosts or credentials")
                await self._exited.wait()
            yield
        finally:
            self._pauses -= 1
            await asyncio.shield(asyncio.to_thread(self._pause_or_resume))

    def _pause_or_resume(self) -> bool:
        """Bring the processes into the state that is wanted now, and return whether that worked.

        A cancelled caller's thread keeps running, so the threads can get here in any order.
        """
        with self._signalling:
            if process := self._process:
                if self._pauses:
                    return pausing.pause(process)
                pausing.resume(process)
            return True

    async def _run(self) -> Ending:
        async with AsyncExitStack() as outer:
            self.network = await outer.enter_async_context(self.join_network)
            if self.proxy and self.network:
                await outer.enter_async_context(self.proxy.running(self.network))
            cleanup = ExitStack()
            try:
                launch = await asyncio.to_thread(self._prepare, cleanup)
                async with AsyncExitStack() as stack:
                    transport = await self._spawn(launch, stack)
                    self._process = transport.get_pid()
                    stack.callback(setattr, self, "_process", None)
                    self.launched.set()
                    await self._watch(launch, transport.get_pid())
                    code = transport.get_returncode()
            except BaseException:
                await asyncio.to_thread(cleanup.close)
                raise
            status = await asyncio.to_thread(self._finish, code, cleanup)
        return Ending(status, self.output.text())

    def _prepare(self, cleanup: ExitStack) -> Launch:
        self.workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.output.log:
            cleanup.callback(self.output.log.close)
        if self.background:
            self.output.start_log()
        if self.disk:
            self.disk.start()
        return self.prepare(cleanup, self.network.loopback if self.network else None)

    def _finish(self, code: int | None, cleanup: ExitStack) -> str:
        """Clean up after the command, and say how it ended."""
        with cleanup:
            too_large = self.disk.exceeded(final=True) if self.disk else None
            if code is None:
                self.was_killed = True
                status = f"Killed: {self._why_killed}. Its outcome is unknown: "
                status += "it may have done some or all of its work."
            elif too_large:
                status = f"exit status {code}, but {too_large}. Delete what is not needed."
            else:
                status, self.succeeded = f"exit status {code}", code == 0
            if self.background and self.output.log:
                notes = [*self.network_problems, status]
                self.output.log.write("".join(f"\n[{note}]" for note in notes) + "\n")
            return status

    async def _spawn(self, launch: Launch, stack: AsyncExitStack) -> asyncio.SubprocessTransport:
        """Start the process. Leaving `stack` ends it.

        This must happen on the event loop's thread, because bubblewrap kills its sandbox when the
        thread that started it ends.
        """
        loop, self.output.on_data = asyncio.get_running_loop(), self._check_output
        # Create the pipe here, because uvloop would use a socket, on which `>/dev/stderr` fails.
        writing = self.output.open_pipe()
        stack.push_async_callback(self.output.finish)
        try:
            transport, _ = await loop.subprocess_exec(
                lambda: _Exit(self._exited, self._ended),
                *launch.argv,
                stdin=subprocess.PIPE,
                stdout=writing,
                stderr=writing,
                cwd=self.workspace,
                env=launch.env,
                pass_fds=launch.pass_fds,
                start_new_session=True,
            )
        finally:
            os.close(writing)
        stack.push_async_callback(_end, transport, self._exited)
        if launch.stdin:
            cast(asyncio.WriteTransport, transport.get_pipe_transport(0)).write(launch.stdin)
        return transport

    def _check_output(self) -> None:
        if self.output.received > (megabytes := self.max_output_megabytes) * 2**20:
            self.stop(f"it wrote over {megabytes} MB ([shell] max_output_megabytes)")

    async def _watch(self, launch: Launch, process: int) -> None:
        """Wait until the command ends, is stopped or exceeds a limit."""

        def exceeded() -> str | None:
            over = launch.exceeded(process) if launch.exceeded else None
            return over or (self.disk.exceeded() if self.disk else None)

        loop, limit = asyncio.get_running_loop(), self.time_limit
        pause = _BACKGROUND_MEASURE_SECONDS if self.background else _MEASURE_SECONDS
        with ExitStack() as stack:
            if limit:
                stack.callback(loop.call_later(limit.seconds, self._time_out, limit).cancel)
            while not await wait_for_event(self._ended, pause):
                if over := await asyncio.to_thread(exceeded):
                    self.stop(over)

    def _time_out(self, limit: TimeLimit) -> None:
        self.timed_out = not self._ended.is_set()
        self.stop(f"it ran over {limit.seconds:g} s ({limit.source})")


class _Exit(asyncio.SubprocessProtocol):
    def __init__(self, *events: asyncio.Event) -> None:
        self._events = events

    def process_exited(self) -> None:
        for event in self._events:
            event.set()


async def _end(transport: asyncio.SubprocessTransport, exited: asyncio.Event) -> None:
    """Close standard input, which makes the process kill everything that the command started."""
    if lifeline := transport.get_pipe_transport(0):
        lifeline.close()
    await wait_for_event(exited, _EXIT_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(transport.get_pid(), signal.SIGKILL)
    transport.close()
