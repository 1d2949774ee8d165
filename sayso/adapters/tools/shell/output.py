"""Collects a command's output: both ends for the model, and all of a long output in a log file."""

import asyncio
import codecs
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.tasks import wait_for_event

MAX_LOG_BYTES, MAX_LOGS = 256 * 2**20, 200  # For all the logs of one conversation.
_MAX_WAITING_BYTES = 2**20  # The command is held up while this much has not been written.
_READ_BYTES = 256 * 1024
_WIDE_SECRET_CHARACTERS = 16 * 1024  # The room for a secret in UTF-16 or UTF-32.

_open_logs: set[Path] = set()


class StreamMask:
    """Decodes and masks output piece by piece, holding back what may be the start of a secret."""

    def __init__(self, secrets: Secrets, mask: Callable[[str], str]) -> None:
        self._secrets, self._mask, self._held = secrets, mask, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, data: bytes, *, final: bool) -> str:
        text = self._mask(self._held + self._decoder.decode(data, final))
        if final:
            return text
        ready, self._held = self._secrets.split(text)
        if "\0" in text[-4:]:  # `split` does not know the wide spellings that `mask` knows.
            text, cut = ready + self._held, -_WIDE_SECRET_CHARACTERS
            ready, self._held = text[:cut], text[cut:]
        return ready


class Log:
    """One log file. Its methods use the disk, so call them in a thread."""

    def __init__(self, path: Path, shown_as: Path) -> None:
        self.path, self.shown_as = path, shown_as  # `shown_as` is its path for the model.
        self.problem: str | None = None  # Why the file lacks some of the output.
        self._file: BinaryIO | None = None

    def write(self, text: str) -> None:
        if self.problem:
            return
        try:
            if self._file is None:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._file = self.path.open("xb")
                _open_logs.add(self.path)
            self._file.write(text.encode())
            self._file.flush()
        except OSError as error:
            self.problem = error.strerror

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError), self._file:
                prune(self.path.parent)
            _open_logs.discard(self.path)


def prune(folder: Path) -> None:
    """Delete the oldest logs that are over the limits, except those that are still open."""
    logs = []
    for path in folder.glob("*.log"):
        with contextlib.suppress(FileNotFoundError):
            logs.append((path.stat(), path))
    logs.sort(key=lambda log: log[0].st_mtime_ns, reverse=True)
    total = 0
    for count, (status, path) in enumerate(logs, 1):
        total += status.st_size
        if (total > MAX_LOG_BYTES or count > MAX_LOGS) and path not in _open_logs:
            path.unlink(missing_ok=True)


def read_end(path: Path, characters: int) -> str:
    """Return the end of a log. Call this in a thread."""
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 4 * characters))
        return file.read(4 * characters).decode(errors="replace")[-characters:]


class Output:
    """Reads the command's pipe. Call `finish` after the command has ended."""

    def __init__(self, mask: StreamMask, log: Log | None, *, characters: int) -> None:
        """Output of over `characters` is shortened to that length, and goes to the log."""
        self.log, self.is_logged = log, False
        self.received = 0  # In bytes.
        self.on_data: Callable[[], object] = lambda: None
        self._mask, self._limit = mask, characters
        self._waiting, self._arrived, self._closed = bytearray(), asyncio.Event(), asyncio.Event()
        self._paused, self._finishing = True, False
        self._head, self._tail, self._characters = "", "", 0

    @property
    def is_shortened(self) -> bool:
        return self._characters > self._limit

    def open_pipe(self) -> int:
        """Start reading a new pipe, and return its other end, which the caller must close.

        `loop.connect_read_pipe` is not safe here. uvloop closes that pipe's descriptor twice, and
        by the second time the number may belong to another thread's file.
        """
        self._pipe, writing = os.pipe()
        os.set_blocking(self._pipe, False)
        self._resume()
        self._collecting = asyncio.create_task(self._collect(), name="shell output")
        return writing

    async def finish(self) -> None:
        """Store the rest of the output, and close the pipe."""
        self._finishing = True
        self._resume()
        await wait_for_event(self._closed, 1)  # Without a sandbox, a process may have escaped.
        self._close()
        await self._collecting

    def _read(self) -> None:
        try:
            data = os.read(self._pipe, _READ_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._close()
            return
        self._waiting += data
        self.received += len(data)
        if len(self._waiting) > _MAX_WAITING_BYTES and not self._finishing:
            self._pause()
        self._arrived.set()
        self.on_data()

    def _pause(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pipe)
        self._paused = True

    def _resume(self) -> None:
        if self._paused and not self._closed.is_set():
            asyncio.get_running_loop().add_reader(self._pipe, self._read)
            self._paused = False

    def _close(self) -> None:
        if not self._closed.is_set():
            self._pause()
            os.close(self._pipe)
            self._closed.set()
            self._arrived.set()

    async def _collect(self) -> None:
        """Mask and store the output as it arrives, until the pipe has closed."""
        final = False
        while not final:
            await self._arrived.wait()
            self._arrived.clear()
            data, self._waiting, final = bytes(self._waiting), bytearray(), self._closed.is_set()
            self._resume()
            if self.received:
                await asyncio.to_thread(self._keep, data, final)

    def start_log(self) -> None:
        """Write the output to the log from now on, however short it is. Call this in a thread."""
        if self.log and not self.is_logged:
            self.is_logged = True
            self.log.write(self._head + self._tail)

    def text(self) -> str:
        dropped = self._characters - len(self._head) - len(self._tail)
        # `projection.clip` recognises this marker, and adds to its count if it cuts the text
        # further.
        gap = f"\n[{dropped} characters left out]\n" if dropped > 0 else ""
        return (self._head + gap + self._tail).rstrip()

    def _keep(self, data: bytes, final: bool) -> None:
        text = self._mask.feed(data, final=final)
        if self._characters + len(text) > self._limit:
            self.start_log()
        if self.log and self.is_logged:
            self.log.write(text)
        half = self._limit // 2
        room = half - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[half - self._limit :]
        self._characters += len(text)
