"""The bubblewrap back end: each command gets its own mounts, processes and network."""

import errno
import fcntl
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO

from sayso.adapters.tools.confinement import SANDBOX_WORKSPACE
from sayso.adapters.tools.sandbox import usage
from sayso.adapters.tools.sandbox.base import (
    NETWORK_FILES,
    SYSTEM_FILES,
    SYSTEM_PATH,
    THREADS_PER_PROCESS,
    Job,
    Launch,
    Sandbox,
    outermost_in,
    refusal,
    with_lifeline,
)

SANDBOX_SKILLS = Path("/skills")
# These limits apply between two usage measurements. The kernel refuses a flood of processes (except
# from root), and if memory runs out it kills the command rather than the gateway. The loop closes
# the descriptors that the gateway itself inherited, which uvloop would pass on.
_PREPARE = """
{ ulimit -u "$0"; echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null
for fd in /proc/self/fd/*; do
    fd=${fd##*/}
    [ "$fd" -gt 2 ] && { [ "$BASH" ] || [ "$fd" -lt 10 ]; } && eval "exec $fd>&-"
done
exec "$@"
"""
_EXIT_SECONDS = 5


class Bubblewrap(Sandbox):
    name = "bubblewrap"

    def skill_folder(self, name: str, folder: Path) -> Path:
        return SANDBOX_SKILLS / name

    def check(self, workspace: Path) -> None:
        if workspace in self.private:
            raise refusal("It is one of Sayso's own folders. Give the workspace another path.")
        for path in outermost_in(workspace, [*self.private, *self.read_only]):
            if links := [step for step in _path_steps(workspace, path) if step.is_symlink()]:
                raise refusal(
                    f"{links[0].relative_to(workspace)} is a symbolic link to Sayso's own files, "
                    "and a command could replace it. Move the link out of the workspace."
                )

    def launch(self, job: Job, cleanup: ExitStack) -> Launch:
        if not (program := shutil.which("bwrap")):
            raise FileNotFoundError(errno.ENOENT, "it is not installed")
        argv = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
        argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        if self.network:
            argv.append("--share-net")
        system_files = SYSTEM_FILES + (NETWORK_FILES if self.network else [])
        for path in (*map(Path, system_files), *self.mounts):
            argv += self._read_only_mount(path, path)
        for name, folder in job.skills.items():
            argv += self._read_only_mount(folder, self.skill_folder(name, folder))

        pass_fds = []
        protected = outermost_in(job.workspace, [*self.private, *self.read_only])
        if protected:
            info = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            pass_fds.append(info.fileno())
            argv += ["--info-fd", str(info.fileno())]
            for path in protected:
                _hold_placeholder(job.workspace, path, cleanup, info)
        argv += self._workspace_mounts(job.workspace, protected)

        threads = str(job.caps.processes * THREADS_PER_PROCESS)
        argv += ["--chdir", str(SANDBOX_WORKSPACE), "--", job.argv[0], "-c", _PREPARE, threads]
        # The command gets its own session here, and not by --new-session. That option would take
        # the sandbox's first process out of our group, so that an early stop could miss it.
        argv += filter(None, [shutil.which("setsid", path=SYSTEM_PATH)])
        env = {"PATH": SYSTEM_PATH, "HOME": "/tmp", "PWD": str(SANDBOX_WORKSPACE)}
        return Launch(
            with_lifeline([*argv, *job.argv]),
            {**env, **job.env},
            pass_fds=pass_fds,
            exceeded=partial(usage.exceeded_in_bubblewrap, caps=job.caps),
        )

    def _read_only_mount(self, source: Path, target: Path) -> list[str]:
        source = Path(os.path.realpath(source))
        argv = ["--ro-bind-try", str(source), str(target)]
        for path in outermost_in(source, self.private):
            if path.exists() and not path.is_symlink():
                argv += _cover(path, target / path.relative_to(source))
        return argv

    def _workspace_mounts(self, workspace: Path, protected: list[Path]) -> Iterator[str]:
        """Mount the workspace and cover its protected paths.

        Each parent of a protected path becomes a mount point, so that it cannot be renamed or
        removed.
        """

        def inside(path: Path) -> Path:
            return SANDBOX_WORKSPACE / path.relative_to(workspace)

        parents = {step for path in protected for step in _path_steps(workspace, path)[:-1]}
        for folder in (workspace, *sorted(filter(Path.is_dir, parents))):
            yield from ("--bind", str(folder), str(inside(folder)))
        for path in protected:
            last = next((step for step in _path_steps(workspace, path) if not step.is_dir()), path)
            if path not in self.private:
                yield from self._read_only_mount(last, inside(last))
            elif last.exists():
                yield from _cover(last, inside(last))


def _path_steps(workspace: Path, path: Path) -> list[Path]:
    """List each path from just below the workspace down to `path` itself."""
    parts = path.relative_to(workspace).parts
    return [workspace.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]


def _cover(path: Path, target: Path) -> list[str]:
    """Mount something over a private path, so that opening it gives "Permission denied"."""
    if path.is_dir():
        return ["--perms", "0000", "--tmpfs", str(target), "--remount-ro", str(target)]
    return ["--ro-bind", os.devnull, str(target)]


def _hold_placeholder(workspace: Path, path: Path, cleanup: ExitStack, info: IO[bytes]) -> None:
    """Keep a command from creating a private file, such as a `.env` that does not exist yet.

    Only an existing file can be mounted over, so an empty placeholder is created while commands
    run. Removing it would undo the mount in every sandbox. So each command holds a shared lock on
    it, and the last command to end removes it. A modification time of 1970 marks it as a
    placeholder.
    """
    file = next((step for step in _path_steps(workspace, path) if not step.is_dir()), None)
    if file is None:
        return
    while True:
        try:
            descriptor = os.open(file, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.utime(descriptor, (0, 0))
        except FileExistsError:
            try:
                if file.lstat().st_size:
                    return
                descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except FileNotFoundError:  # Another command has just removed it.
                continue
        except OSError as error:
            not_ours = error.errno == errno.EACCES and file.parent.stat().st_uid != os.getuid()
            if not_ours or error.errno == errno.EROFS:
                return  # The command cannot create the file either.
            raise
        cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.fstat(descriptor).st_nlink:
            cleanup.callback(_release_placeholder, file, descriptor, info)
            return


def _release_placeholder(file: Path, descriptor: int, info: IO[bytes]) -> None:
    if not _has_ended(info):
        return  # A later command removes the placeholder.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        found = file.lstat()
    except (BlockingIOError, FileNotFoundError):
        return
    if os.path.samestat(found, os.fstat(descriptor)) and found.st_size == found.st_mtime == 0:
        file.unlink()


def _has_ended(info: IO[bytes]) -> bool:
    """Wait for the sandbox's first process, which ends last, a moment after bubblewrap itself."""
    if not (first := re.search(rb'"child-pid": *(\d+)', os.pread(info.fileno(), 4096, 0))):
        return False
    deadline = time.monotonic() + _EXIT_SECONDS
    while usage.is_running(int(first[1])):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True
