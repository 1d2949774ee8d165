"""Measures the processes and the memory that a sandboxed command uses.

A cgroup would count them exactly, but an ordinary user or a container can seldom create one.
Per-process limits would not cap the total, would not apply to root, and could not report which
limit was hit.
"""

import contextlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

_IN_MEMORY = ("", "/tmp", "/dev")  # The in-memory file systems that bubblewrap creates.


@dataclass(frozen=True, slots=True)
class Caps:
    """The limits for one command, including all its processes."""

    memory_megabytes: int = 2048
    processes: int = 256
    output_megabytes: int = 64

    @property
    def too_many_processes(self) -> str:
        return f"it ran over {self.processes} processes ([shell] max_processes)"

    @property
    def too_much_memory(self) -> str:
        return f"it used over {self.memory_megabytes} MB of memory ([shell] max_memory_megabytes)"


def exceeded_in_bubblewrap(bubblewrap: int, caps: Caps) -> str | None:
    """Describe the limit that the sandbox under this process has exceeded, if any."""
    # Bubblewrap's child is the sandbox's first process, which adopts every orphan in it.
    for first in children(bubblewrap):
        if children(first):  # Otherwise it is another child, or the sandbox is not yet set up.
            return _exceeded(first, _file_system_kilobytes(first), caps)
    return None


def exceeded_under_supervisor(supervisor: int, temp: Path, caps: Caps) -> str | None:
    """Describe the limit that a command has exceeded, if any. Files in `temp` count as memory."""
    measure = _exceeded if sys.platform == "linux" else exceeded_without_proc
    return measure(supervisor, _folder_kilobytes(temp), caps)


def exceeded_without_proc(ancestor: int, file_kilobytes: int, caps: Caps) -> str | None:
    """Measure with psutil, for macOS, which has no `/proc`."""
    import psutil

    used = file_kilobytes * 1024
    with contextlib.suppress(psutil.Error):
        processes = psutil.Process(ancestor).children(recursive=True)
        if len(processes) > caps.processes:
            return caps.too_many_processes
        for process in processes:
            with contextlib.suppress(psutil.Error):
                used += process.memory_info().rss
    return caps.too_much_memory if used > caps.memory_megabytes * 2**20 else None


def state(process: int) -> str:
    """Return the kernel's letter for a process's state. It is X if the process is gone."""
    fields = _read(Path(f"/proc/{process}/stat")).rpartition(b")")[2].split()
    return fields[0].decode() if fields else "X"


def is_running(process: int) -> bool:
    return state(process) not in "ZX"


def children(process: int) -> list[int]:
    try:
        threads = list(Path(f"/proc/{process}/task").iterdir())
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(thread / "children").split()]


def _exceeded(ancestor: int, file_kilobytes: int, caps: Caps) -> str | None:
    processes = children(ancestor)
    for process in processes:  # The list grows as children are found.
        if len(processes) > caps.processes:
            return caps.too_many_processes
        processes += children(process)
    allowed = caps.memory_megabytes * 1024 - file_kilobytes
    # The quick count includes shared memory once per process. The slow one confirms it exactly.
    quick = _kilobytes(processes, "status", "RssAnon|RssShmem|VmSwap")
    if quick > allowed and _kilobytes(processes, "smaps_rollup", "Pss|SwapPss") > allowed:
        return caps.too_much_memory
    return None


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # The process has ended meanwhile.
        return b""


def _kilobytes(processes: list[int], file: str, fields: str) -> int:
    text = b"".join(_read(Path(f"/proc/{process}/{file}")) for process in processes)
    return sum(map(int, re.findall(rf"(?m)^(?:{fields}):\s+(\d+)".encode(), text)))


def _file_system_kilobytes(process: int) -> int:
    used = 0
    for place in _IN_MEMORY:
        with contextlib.suppress(OSError):
            disk = os.statvfs(f"/proc/{process}/root{place}")
            used += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return used // 1024


def _folder_kilobytes(folder: Path) -> int:
    blocks = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                blocks += os.lstat(f"{parent}/{name}").st_blocks
    return blocks // 2
