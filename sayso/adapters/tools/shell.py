"""The `shell` tool: runs one command in the workspace, with a clean environment and limits."""

import asyncio
import codecs
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import cast

from pydantic import Field

from sayso.adapters.tools import bash, scripts
from sayso.adapters.tools.confinement import Protected
from sayso.adapters.tools.sandbox.base import (
    SYSTEM_PATH,
    Job,
    Launch,
    Sandbox,
    shell_program,
    with_lifeline,
)
from sayso.adapters.tools.sandbox.usage import Caps
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.core.values import Json, Pin
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

KEPT_CHARACTERS = 64 * 1024  # This much of the output's start is kept, and as much of its end.
MAX_COMMAND_CHARACTERS = 30_000  # Linux allows one argument 128 KiB.
_MEASURE_SECONDS = 0.1
_EXIT_SECONDS = 4  # For a sandbox to kill its processes and clean up.


class ShellArguments(Arguments):
    command: str = Field(min_length=1, max_length=MAX_COMMAND_CHARACTERS)


class _Output(asyncio.Protocol):
    """Keeps the start and the end of a command's output, and counts the characters between."""

    def __init__(self, max_bytes: int) -> None:
        self.ended = asyncio.Event()  # The process has exited, or is to be killed.
        self.exited, self.closed = asyncio.Event(), asyncio.Event()
        self.overflowed, self._bytes_left = False, max_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._head, self._tail, self._characters = "", "", 0

    def data_received(self, data: bytes) -> None:
        self._keep(self._decoder.decode(data))
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            self.overflowed = True
            self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._keep(self._decoder.decode(b"", final=True))
        self.closed.set()

    def text(self) -> str:
        dropped = self._characters - len(self._head) - len(self._tail)
        # `projection.clip` recognises this marker, and adds to its count if it cuts the text
        # further.
        gap = f"\n[{dropped} characters left out]\n" if dropped else ""
        return self._head + gap + self._tail

    def _keep(self, text: str) -> None:
        self._characters += len(text)
        room = KEPT_CHARACTERS - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-KEPT_CHARACTERS:]


class _Exit(asyncio.SubprocessProtocol):
    def __init__(self, output: _Output) -> None:
        self._output = output

    def process_exited(self) -> None:
        self._output.exited.set()
        self._output.ended.set()


class Shell(TypedTool[ShellArguments]):
    protected = Protected()  # A card never shows these files, even if a command names them.

    def __init__(
        self,
        sandbox: Sandbox | None,
        *,
        env: Mapping[str, str],
        timeout: float,
        caps: Caps | None = None,
        trusted: Collection[str] = ("default",),
        guest_sandbox: Sandbox | None = None,
    ) -> None:
        """The `trusted` tenants get `env` and `sandbox`, where None means no confinement.

        Other tenants get `guest_sandbox`, or no shell if that is None.
        """
        description = "Run a shell command in the workspace. Background processes end with it."
        super().__init__("shell", description, ShellArguments)
        self._sandbox, self._guest_sandbox, self._env = sandbox, guest_sandbox, env
        self._limit, self._caps, self._trusted = timeout, caps or Caps(), trusted
        self.tenants = None if guest_sandbox else frozenset(trusted)
        self.skills: Callable[[], Mapping[str, Path]] = dict  # Each skill's folder, by name.
        # The tool's own timeout must fire first, so that it can report the output so far.
        self.timeout = timeout + 10

    def skill_folder(self, name: str, folder: Path, context: ToolContext) -> Path:
        """The path at which this person's commands find a skill's folder."""
        sandbox = self._sandbox_for(context)
        return sandbox.skill_folder(name, folder) if sandbox else folder

    def briefing(self, context: ToolContext) -> str:
        sandbox = self._sandbox_for(context)
        return sandbox.briefing() if sandbox else ""

    def inspect(self, arguments: ShellArguments, context: ToolContext) -> CallInfo:
        if "\0" in arguments.command:
            raise ToolError("A command cannot hold a NUL character.")
        if sandbox := self._sandbox_for(context):
            sandbox.check(context.workspace.resolve())
        parsed = bash.parse(arguments.command)
        return CallInfo(
            arguments.model_dump(),
            inner=tuple({"command": command} for command in parsed.commands),
            compound=parsed.compound,
            understood=parsed.understood,
            caution=None if sandbox else "No sandbox: this runs with the gateway's rights",
        )

    def patterns(self, argument: str, pattern: str) -> list[str]:
        return bash.command_patterns(pattern)

    async def pins(self, arguments: Json, context: ToolContext) -> tuple[Pin, ...]:
        command = self.parse(arguments).command
        return await asyncio.to_thread(scripts.pins, command, context, self.protected)

    async def call(self, arguments: ShellArguments, context: ToolContext) -> str:
        output = _Output(self._caps.output_megabytes * 2**20)
        # The command runs in its own task, so that cancellation cannot interrupt its clean-up.
        task = asyncio.create_task(self._run(arguments.command, context, output), name="shell")
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            output.ended.set()
            await asyncio.shield(asyncio.gather(task, return_exceptions=True))
            raise

    def _sandbox_for(self, context: ToolContext) -> Sandbox | None:
        return self._sandbox if context.person.tenant in self._trusted else self._guest_sandbox

    async def _run(self, command: str, context: ToolContext, output: _Output) -> str:
        async with contextlib.AsyncExitStack() as stack:
            cleanup = contextlib.ExitStack()
            stack.push_async_callback(asyncio.to_thread, cleanup.close)
            launch = self._prepare(command, context, cleanup)
            transport = await _start(launch, context.workspace, output, stack)
            limit = await self._watch(launch, transport.get_pid(), output)
            status = transport.get_returncode()
        text = output.text().rstrip()
        if status is None:
            raise ToolError(
                f"{text}\n[Killed: {limit}. Its outcome is unknown: "
                "it may have done some or all of its work.]".lstrip()
            )
        if status:
            raise ToolError(f"{text}\n[exit status {status}]".lstrip())
        return text or "[exit status 0, no output]"

    def _prepare(self, command: str, context: ToolContext, cleanup: contextlib.ExitStack) -> Launch:
        trusted, sandbox = context.person.tenant in self._trusted, self._sandbox_for(context)
        if not (trusted or sandbox):
            raise ToolError("There is no working sandbox, so commands cannot run.", tell=True)
        context.workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
        argv, env = [shell_program(), "-c", command], {"LANG": "C.UTF-8"}
        if trusted:
            env |= self._env
        if sandbox is None:
            # The home folder is not the workspace, where a written dotfile could change what an
            # allowed command does.
            basics = {"PATH": os.environ.get("PATH", SYSTEM_PATH), "HOME": "/nonexistent"}
            return Launch(with_lifeline(argv), basics | env)
        job = Job(argv, context.workspace.resolve(), env, self.skills(), self._caps)
        sandbox.check(job.workspace)
        try:
            return sandbox.launch(job, cleanup)
        except OSError as error:
            raise ToolError(f"{sandbox.name} could not start: {error}.", tell=True) from None

    async def _watch(self, launch: Launch, process: int, output: _Output) -> str | None:
        """Wait until the command ends or exceeds a limit. Return a description of that limit."""
        try:
            async with asyncio.timeout(self._limit):
                while launch.exceeded and not await wait_for_event(output.ended, _MEASURE_SECONDS):
                    if over := await asyncio.to_thread(launch.exceeded, process):
                        return over
                await output.ended.wait()
        except TimeoutError:
            return f"it ran over {self._limit:g} s ([shell] timeout)"
        if output.overflowed:
            return f"it wrote over {self._caps.output_megabytes} MB ([shell] max_output_megabytes)"
        return None


async def _start(
    launch: Launch, workspace: Path, output: _Output, stack: contextlib.AsyncExitStack
) -> asyncio.SubprocessTransport:
    """Start the process. Leaving `stack` ends it."""
    loop = asyncio.get_running_loop()
    # Create the pipe here, because uvloop would use a socket, on which `>/dev/stderr` fails.
    reading, writing = os.pipe()
    try:
        pipe, _ = await loop.connect_read_pipe(lambda: output, os.fdopen(reading, "rb", 0))
        stack.callback(pipe.close)
        transport, _ = await loop.subprocess_exec(
            lambda: _Exit(output),
            *launch.argv,
            stdin=subprocess.PIPE,
            stdout=writing,
            stderr=writing,
            cwd=workspace,
            env=launch.env,
            pass_fds=launch.pass_fds,
            start_new_session=True,
        )
    finally:
        os.close(writing)
    stack.push_async_callback(_end, transport, output)
    if launch.stdin:
        cast(asyncio.WriteTransport, transport.get_pipe_transport(0)).write(launch.stdin)
    return transport


async def _end(transport: asyncio.SubprocessTransport, output: _Output) -> None:
    """Close standard input, which makes the process kill everything that the command started."""
    if lifeline := transport.get_pipe_transport(0):
        lifeline.close()
    await wait_for_event(output.exited, _EXIT_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(transport.get_pid(), signal.SIGKILL)
    await wait_for_event(output.closed, 1)  # Without a sandbox, a process may have left the group.
    transport.close()
