"""Find the processes that a test's own commands started."""

import contextlib
from pathlib import Path


def running(command_line, folder=None):
    """The ids of processes with exactly this command line, at work under `folder` if given."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It may end while we look.
            words = (process / "cmdline").read_bytes().split(b"\0")[:-1]
            if b" ".join(words) == command_line.encode() and (
                folder is None or (process / "cwd").readlink().is_relative_to(folder)
            ):
                found.append(int(process.name))
    return found
