"""What the processes in a sandbox use together, from `/proc`.

A cgroup would count it exactly, but an ordinary user or a container can seldom make one. Limits
on single processes would add nothing up, would not hold for root, and could not say which was hit.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

_IN_MEMORY = ("", "/tmp", "/dev")  # The sandbox's own file systems.


@dataclass(frozen=True, slots=True)
class Caps:
    memory_megabytes: int = 2048
    processes: int = 256
    output_megabytes: int = 64


def exceeded(bubblewrap: int, caps: Caps) -> str | None:
    """The limit that the sandbox under this process is over, if any."""
    # Bubblewrap's child is the sandbox's first process, which adopts every orphan in it.
    for first in _children(bubblewrap):
        if not (inside := _children(first)):
            continue  # It is another child, or the sandbox is not yet set up.
        for process in inside:  # It grows as children are found.
            if len(inside) > caps.processes:
                return f"it ran over {caps.processes} processes ([shell] max_processes)"
            inside += _children(process)
        room = caps.memory_megabytes * 1024 - _file_kilobytes(first)
        # The quick count takes what forked processes share once for each; the slow one does not.
        quick = _kilobytes(inside, "status", "RssAnon|RssShmem|VmSwap")
        if quick > room and _kilobytes(inside, "smaps_rollup", "Pss|SwapPss") > room:
            return (
                f"it used over {caps.memory_megabytes} MB of memory ([shell] max_memory_megabytes)"
            )
    return None


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # The process has ended meanwhile.
        return b""


def _children(process: int) -> list[int]:
    try:
        threads = list(Path(f"/proc/{process}/task").iterdir())
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(thread / "children").split()]


def _kilobytes(processes: list[int], file: str, fields: str) -> int:
    text = b"".join(_read(Path(f"/proc/{process}/{file}")) for process in processes)
    return sum(map(int, re.findall(rf"(?m)^(?:{fields}):\s+(\d+)".encode(), text)))


def _file_kilobytes(process: int) -> int:
    used = 0
    for place in _IN_MEMORY:
        with contextlib.suppress(OSError):
            disk = os.statvfs(f"/proc/{process}/root{place}")
            used += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return used // 1024
