"""`shell`: one command, in the workspace, with a clean environment and within limits."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from pydantic import Field

from sayso.adapters.tools import bash, usage
from sayso.adapters.tools.files import SANDBOX_WORKSPACE
from sayso.adapters.tools.sandbox import Sandbox
from sayso.runtime.ports.tool import Reading, ToolContext, ToolError
from sayso.runtime.tasks import within
from sayso.runtime.tools.typed import Arguments, TypedTool

KEPT_BYTES = 64 * 1024  # Of the output's start, and again of its end.
MAX_COMMAND_CHARACTERS = 30_000  # Linux allows one argument 128 KiB.
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Our end of its standard input closes however we die, `kill -9` included, and the watcher then
# kills the whole process group. So no command outlives the gateway that started it.
_LIFELINE = 'exec 3<&0 </dev/null; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" 3<&-'
# For what could happen between two looks at the sandbox: the kernel refuses a flood of processes
# (it counts threads too, and exempts root), and if memory runs out it takes the command, not us.
_BACKSTOP = '{ ulimit -u "$0"; echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null; exec "$@"'
_THREADS_EACH = 16
_LOOK_SECONDS = 0.1


class Command(Arguments):
    command: str = Field(min_length=1, max_length=MAX_COMMAND_CHARACTERS)


class _Output(asyncio.SubprocessProtocol):
    def __init__(self, max_bytes: int) -> None:
        self.ended, self.closed = asyncio.Event(), asyncio.Event()
        self.overflowed, self._max_bytes = False, max_bytes
        self._head, self._tail, self._size = bytearray(), bytearray(), 0

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        self._size += len(data)
        room = KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-KEPT_BYTES]
        if self._size > self._max_bytes:
            self.overflowed = True
            self.ended.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.closed.set()

    def process_exited(self) -> None:
        self.ended.set()

    def text(self) -> str:
        dropped = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{dropped} bytes left out]\n".encode() if dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")


class Shell(TypedTool[Command]):
    def __init__(
        self,
        sandbox: Sandbox | None,
        *,
        env: Mapping[str, str],
        timeout: float,
        unconfined: bool = False,
        caps: usage.Caps | None = None,
        trusted: Collection[str] = ("default",),
        guests: bool = False,
    ) -> None:
        """`unconfined` says that a sandbox was wanted, and this machine has none.

        `sandbox` and `env` are for the `trusted` tenants. With `guests` the others get a bare
        sandbox, and without it no shell.
        """
        description = "Run a shell command in the workspace. Background processes end with it."
        super().__init__("shell", description, Command)
        self._sandbox, self._env, self._unconfined = sandbox, env, unconfined
        self._limit, self._caps, self._trusted = timeout, caps or usage.Caps(), trusted
        self.tenants = None if guests else frozenset(trusted)
        self.shown: Callable[[], Mapping[str, Path]] = dict  # More folders for the sandbox.
        self.timeout = timeout + 5  # Our own limit comes first, and reports the output so far.

    def sandboxed(self, context: ToolContext) -> bool:
        return self._setting(context)[0] is not None

    def inspect(self, arguments: Command, context: ToolContext) -> Reading:
        if "\0" in arguments.command:
            raise ToolError("A command cannot hold a NUL character.")
        parsed = bash.parse(arguments.command)
        sandboxed = self.sandboxed(context)
        return Reading(
            arguments.model_dump(),
            inner=tuple({"command": command} for command in parsed.commands),
            compound=parsed.compound,
            understood=parsed.understood,
            unconfined=self._unconfined and not sandboxed,
            caution=None if sandboxed else "No sandbox: this runs with the gateway's rights",
        )

    async def call(self, arguments: Command, context: ToolContext) -> str:
        transport, output = await self._start(arguments.command, context)
        try:
            limit = await self._watch(transport, output, self.sandboxed(context))
            status = transport.get_returncode()
            _kill_group(transport)
            await within(output.closed, 1)  # One that left the group may hold the pipe.
        finally:
            _kill_group(transport)
            transport.close()
        text = output.text().rstrip()
        if status is None:
            raise ToolError(
                f"{text}\n[Killed: {limit}. Its outcome is unknown: "
                "it may have done some or all of its work.]".lstrip()
            )
        if status:
            raise ToolError(f"{text}\n[exit status {status}]".lstrip())
        return text or "[exit status 0, no output]"

    def _setting(self, context: ToolContext) -> tuple[Sandbox | None, Mapping[str, str]]:
        trusted = context.person.tenant in self._trusted
        return (self._sandbox, self._env) if trusted else (Sandbox(), {})

    async def _watch(
        self, transport: asyncio.SubprocessTransport, output: _Output, sandboxed: bool
    ) -> str | None:
        """Wait for the command's end, or for a limit that it passes."""
        try:
            async with asyncio.timeout(self._limit):
                while not await within(output.ended, _LOOK_SECONDS if sandboxed else None):
                    over = await asyncio.to_thread(usage.exceeded, transport.get_pid(), self._caps)
                    if over:
                        return over
        except TimeoutError:
            return f"it ran over {self._limit:g} s ([shell] timeout)"
        if output.overflowed:
            return f"it wrote over {self._caps.output_megabytes} MB ([shell] max_output_megabytes)"
        return None

    async def _start(
        self, command: str, context: ToolContext
    ) -> tuple[asyncio.SubprocessTransport, _Output]:
        workspace, (sandbox, given) = context.workspace, self._setting(context)
        workspace.mkdir(parents=True, exist_ok=True)
        words = [shutil.which("bash", path=_PATH) or "/bin/sh", "-c", command]
        # The home folder is not the workspace, where a written dotfile could change what an
        # allowed command does.
        env = {"PATH": os.environ.get("PATH", _PATH), "HOME": "/nonexistent", "LANG": "C.UTF-8"}
        if sandbox:
            backstop = [words[0], "-c", _BACKSTOP, str(self._caps.processes * _THREADS_EACH)]
            words = sandbox.prefix(workspace, self.shown()) + backstop + words
            env |= {"PATH": _PATH, "HOME": "/tmp", "PWD": str(SANDBOX_WORKSPACE)}
        return await asyncio.get_running_loop().subprocess_exec(
            lambda: _Output(self._caps.output_megabytes * 2**20),
            *("/bin/sh", "-c", _LIFELINE, "sayso-shell", *words),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=workspace,
            env=env | dict(given),
            start_new_session=True,
        )


def _kill_group(transport: asyncio.SubprocessTransport) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(transport.get_pid(), signal.SIGKILL)
