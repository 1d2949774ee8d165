"""The endpoint of an MCP server that Sayso starts, and talks to over stdin and stdout.

The SDK's own launcher is not used. It does not report the exit status, does not limit the size of a
message, and leaves the child processes of a server running if that server exits by itself.
"""

import asyncio
import contextlib
import json
import os
import signal
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from sayso.adapters.mcp.transport import MAX_MESSAGE_BYTES, TOO_LARGE, Endpoint, describe_error
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.tasks import wait_for_event

GRACE_SECONDS = 1  # The time to exit after stdin is closed, and again after SIGTERM.
KEPT_LINES, LINE_LENGTH = 5, 300


class _Child(asyncio.subprocess.SubprocessStreamProtocol):
    """The server's process. When it exits, its whole process group is killed."""

    process: asyncio.SubprocessTransport

    def __init__(self) -> None:
        super().__init__(MAX_MESSAGE_BYTES, asyncio.get_running_loop())
        self.exited = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.process = transport
        super().connection_made(transport)

    def process_exited(self) -> None:
        self.send(signal.SIGKILL)
        self.exited.set()
        super().process_exited()

    def send(self, number: int) -> None:
        if not self.exited.is_set():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.get_pid(), number)

    async def stop(self) -> None:
        assert self.stdin
        self.stdin.close()
        try:
            for number in (signal.SIGTERM, signal.SIGKILL, 0):
                await wait_for_event(self.exited, GRACE_SECONDS)
                self.send(number)
        finally:
            self.send(signal.SIGKILL)
            self.process.close()


class StdioEndpoint(Endpoint):
    # Try the legacy handshake first. Older servers crash on the newer one, or ignore it for ten
    # seconds.
    modes = ("legacy", "auto")

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], cwd: Path, secrets: Secrets
    ) -> None:
        self.about = Path(command[0].partition(" ")[0]).name
        self._command, self._cwd, self._secrets = command, cwd, secrets
        inherited = {k: os.environ[k] for k in ("LANG", "TZ", "TMPDIR") if k in os.environ}
        self._env = {**get_default_environment(), **inherited, **env}
        self._last_lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._end_reason: str | None = None

    @contextlib.asynccontextmanager
    async def open(self, ended: Callable[[], None]) -> AsyncIterator[Any]:
        self._last_lines.clear()
        self._end_reason = None
        _, child = await asyncio.get_running_loop().subprocess_exec(
            _Child, *self._command, env=self._env, cwd=self._cwd, start_new_session=True
        )
        incoming_sender, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, outgoing_receiver = anyio.create_memory_object_stream[SessionMessage]()
        pumps = [
            self._read(child, incoming_sender, ended),
            self._write(child, outgoing_receiver),
            self._read_stderr(child),
        ]
        tasks = [asyncio.create_task(pump) for pump in pumps]
        with incoming_sender, incoming, outgoing, outgoing_receiver:
            try:
                yield incoming, outgoing
            finally:
                tasks[0].cancel()
                try:
                    await child.stop()
                finally:
                    for task in tasks:
                        task.cancel()

    def explain(self, error: BaseException) -> str:
        why = (isinstance(error, ConnectionClosedError) and self._end_reason) or describe_error(
            error
        )
        if isinstance(error, OSError) and error.strerror:
            why = f"{self._command[0]} cannot be started: {error.strerror}"
            if " " in self._command[0]:
                why += ". Put its arguments in args"
        lines = " | ".join(self._last_lines)
        return f"{why}. Its last output: {lines}" if lines else why

    async def _read(
        self,
        child: _Child,
        incoming_sender: ObjectSendStream[SessionMessage],
        ended: Callable[[], None],
    ) -> None:
        assert child.stdout
        async with incoming_sender:
            try:
                async for line in child.stdout:
                    if message := self._parse(line.decode("utf-8-sig", "replace")):
                        await incoming_sender.send(message)
                    # A flood of non-JSON lines must not block the event loop.
                    await asyncio.sleep(0)
                await wait_for_event(child.exited, GRACE_SECONDS)
                status = child.process.get_returncode()
                self._end_reason = (
                    "it closed its output" if status is None else _describe_exit(status)
                )
            except ValueError:
                self._end_reason = TOO_LARGE
            except anyio.BrokenResourceError:
                return
        ended()

    def _parse(self, line: str) -> SessionMessage | None:
        try:
            # Pydantic's JSON parser would reject a message with a lone surrogate.
            parsed = json.loads(line)
            return SessionMessage(jsonrpc_message_adapter.validate_python(parsed, by_name=False))
        except (ValueError, RecursionError):
            self._remember_line(line)  # Many servers print a banner on stdout.
            return None

    async def _write(
        self, child: _Child, outgoing_receiver: ObjectReceiveStream[SessionMessage]
    ) -> None:
        assert child.stdin
        async for item in outgoing_receiver:
            line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
            if not child.stdin.is_closing():  # Otherwise `_read` is about to report the end.
                with contextlib.suppress(ConnectionError):
                    child.stdin.write(f"{line}\n".encode())
                    await child.stdin.drain()

    async def _read_stderr(self, child: _Child) -> None:
        assert child.stderr
        while not child.stderr.at_eof():
            with contextlib.suppress(ValueError):  # A line that is over the size limit is dropped.
                self._remember_line((await child.stderr.readline()).decode(errors="replace"))
            await asyncio.sleep(0)

    def _remember_line(self, line: str) -> None:
        if line := " ".join(self._secrets.mask(line)[:LINE_LENGTH].split()):
            self._last_lines.append(line)


def _describe_exit(status: int) -> str:
    return f"it was ended by signal {-status}" if status < 0 else f"it exited with status {status}"
