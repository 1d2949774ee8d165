"""`shell`: one command, in the workspace, with a clean environment and bounded output."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping

from pydantic import Field

from sayso.adapters.tools import bash
from sayso.adapters.tools.files import SANDBOX_WORKSPACE
from sayso.adapters.tools.sandbox import Sandbox
from sayso.runtime.ports.tool import Reading, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

KEPT_BYTES = 64 * 1024  # Of the output's start, and again of its end.
MAX_COMMAND_CHARACTERS = 30_000  # Linux allows one argument 128 KiB.
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Our end of its standard input closes however we die, `kill -9` included, and the watcher then
# kills the whole process group. So no command outlives the gateway that started it.
_LIFELINE = 'exec 3<&0 </dev/null; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" 3<&-'


class Command(Arguments):
    command: str = Field(min_length=1, max_length=MAX_COMMAND_CHARACTERS)


class _Output(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.exited, self.closed = asyncio.Event(), asyncio.Event()
        self._head, self._tail, self._size = bytearray(), bytearray(), 0

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        self._size += len(data)
        room = KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-KEPT_BYTES]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.closed.set()

    def process_exited(self) -> None:
        self.exited.set()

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
    ) -> None:
        """`unconfined` says that a sandbox was wanted, and this machine has none."""
        description = "Run a shell command in the workspace. Background processes end with it."
        super().__init__("shell", description, Command)
        self._sandbox, self._env, self._unconfined = sandbox, env, unconfined
        self._limit = timeout
        self.timeout = timeout + 5  # Our own limit comes first, and reports the output so far.

    def inspect(self, arguments: Command, context: ToolContext) -> Reading:
        if "\0" in arguments.command:
            raise ToolError("A command cannot hold a NUL character.")
        parsed = bash.parse(arguments.command)
        return Reading(
            arguments.model_dump(),
            inner=tuple({"command": command} for command in parsed.commands),
            compound=parsed.compound,
            understood=parsed.understood,
            unconfined=self._unconfined,
            caution=None if self._sandbox else "No sandbox: this runs with the gateway's rights",
        )

    async def call(self, arguments: Command, context: ToolContext) -> str:
        transport, output = await self._start(arguments.command, context)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(output.exited.wait(), self._limit)
            status = transport.get_returncode()
            _kill_group(transport)
            with contextlib.suppress(TimeoutError):  # One that left the group may hold the pipe.
                await asyncio.wait_for(output.closed.wait(), 1)
        finally:
            _kill_group(transport)
            transport.close()
        text = output.text().rstrip()
        if status is None:
            raise ToolError(
                f"{text}\n[Killed after {self._limit:g} s. Its outcome is unknown: "
                "it may have done some or all of its work.]".lstrip()
            )
        if status:
            raise ToolError(f"{text}\n[exit status {status}]".lstrip())
        return text or "[exit status 0, no output]"

    async def _start(
        self, command: str, context: ToolContext
    ) -> tuple[asyncio.SubprocessTransport, _Output]:
        workspace = context.workspace
        workspace.mkdir(parents=True, exist_ok=True)
        words = [shutil.which("bash", path=_PATH) or "/bin/sh", "-c", command]
        # The home folder is not the workspace, where a written dotfile could change what an
        # allowed command does.
        env = {"PATH": os.environ.get("PATH", _PATH), "HOME": "/nonexistent", "LANG": "C.UTF-8"}
        if self._sandbox:
            words = self._sandbox.prefix(workspace) + words
            env |= {"PATH": _PATH, "HOME": "/tmp", "PWD": str(SANDBOX_WORKSPACE)}
        return await asyncio.get_running_loop().subprocess_exec(
            _Output,
            *("/bin/sh", "-c", _LIFELINE, "sayso-shell", *words),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=workspace,
            env=env | dict(self._env),
            start_new_session=True,
        )


def _kill_group(transport: asyncio.SubprocessTransport) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(transport.get_pid(), signal.SIGKILL)
