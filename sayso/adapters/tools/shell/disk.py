"""Enforces a workspace's limit on disk while a command runs.

Adding up a large folder is slow, but asking for a file system's free space takes microseconds. So
the folder is added up only after the free space has dropped by enough to matter.
"""

import os
import stat
import time
from dataclasses import dataclass

from sayso.runtime.core import folders
from sayso.runtime.core.workspaces import WorkArea

STEPS = 20  # The folder is added up at least once for each twentieth of its limit that is written.
_SMALLEST_STEP = 64 * 1024
_PAUSE_FACTOR = 4  # After adding up the folder, wait this many times as long as that took.
_CLOCK_SLACK = 0.02  # File times come from a coarser clock.
_MAX_REMEMBERED = 1000


@dataclass
class _Usage:
    size: int | None = None  # In bytes, when the folder was last added up.
    written: int = 0  # How far the free space has dropped since then, during earlier commands.


class DiskUsage:
    """What this node knows about the size of the workspaces that it has recently used."""

    def __init__(self) -> None:
        self._known: dict[str, _Usage] = {}

    def is_over_limit(self, area: WorkArea) -> bool:
        usage = self._known.get(area.key)
        return usage is not None and (usage.size or 0) > area.max_bytes

    def watch(self, area: WorkArea) -> "DiskWatch":
        self._known[area.key] = usage = self._known.pop(area.key, None) or _Usage()
        if len(self._known) > _MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
        return DiskWatch(area, usage)


class DiskWatch:
    """Watches a workspace during one command. Call its methods in a thread."""

    def __init__(self, area: WorkArea, usage: _Usage) -> None:
        self._area, self._usage = area, usage
        self._step = max(area.max_bytes // STEPS, _SMALLEST_STEP)
        self._size_before = usage.size if (usage.size or 0) > area.max_bytes else None
        self._written, self._resume_at = 0, 0.0

    def start(self) -> None:
        self._started_at, self._free = time.time() - _CLOCK_SLACK, self._free_bytes()

    def exceeded(self, *, final: bool = False) -> str | None:
        """Describe the limit if the command has grown the workspace past it."""
        free, usage, limit = self._free_bytes(), self._usage, self._area.max_bytes
        self._written, self._free = self._written + max(0, self._free - free), free
        room = limit - (usage.size or 0)
        is_due = usage.written + self._written > (
            min(room, self._step) if room >= 0 else self._step
        )
        if final and not is_due and room >= 0:
            usage.written += self._written
            return None
        if not final and (not is_due or time.monotonic() < self._resume_at):
            return None
        began = time.monotonic()
        size, changed = self._add_up()
        self._resume_at = time.monotonic() + (time.monotonic() - began) * _PAUSE_FACTOR
        usage.size, usage.written, self._written = size, 0, 0
        if self._size_before is None:
            self._size_before = size - changed
        # In a workspace that was already too large, a clean-up may need to write a little.
        allowed = limit if self._size_before <= limit else self._size_before + self._step
        return self._describe() if size > allowed else None

    def _describe(self) -> str:
        named = self._area.named
        setting = (
            f"[workspaces.{named.name}] max_megabytes" if named else "[files] max_folder_megabytes"
        )
        return f"it grew the workspace to over {self._area.max_bytes // 2**20} MB ({setting})"

    def _free_bytes(self) -> int:
        try:
            disk = os.statvfs(self._area.path)
        except OSError:  # The folder has been deleted.
            return 0
        return disk.f_bfree * disk.f_frsize

    def _add_up(self) -> tuple[int, int]:
        """Return the bytes of all files, and of those that have changed during the command."""
        size, changed, linked = 0, 0, set[int]()
        for _, status in folders.walk(self._area.path, (), lambda _: None):
            if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
                if status.st_ino in linked:
                    continue
                linked.add(status.st_ino)
            size += (used := status.st_blocks * 512)
            changed += used if status.st_ctime >= self._started_at else 0
        return size, changed
