"""The bubblewrap back end: each command gets its own mounts, processes and network."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sayso.adapters.tools.confinement import SANDBOX_WORKSPACE
from sayso.adapters.tools.sandbox import placeholders, usage
from sayso.adapters.tools.sandbox.base import (
    NETWORK_FILES,
    SYSTEM_FILES,
    SYSTEM_PATH,
    THREADS_PER_PROCESS,
    Job,
    Launch,
    Mount,
    Sandbox,
    outermost_in,
    refusal,
    with_lifeline,
)

_HOSTS = Path(__file__).with_name("hosts")  # It names only localhost.
_NOBODY = "65534"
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


class Bubblewrap(Sandbox):
    name = "bubblewrap"
    can_mount = True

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
        pass_fds: list[int] = []
        if job.loopback:
            argv[:0] = job.loopback.prefix
            pass_fds += job.loopback.namespaces.values()
            # Root without capabilities cannot nest user namespaces, but any other user can.
            if job.nests and os.getuid() == 0 and "user" in job.loopback.namespaces:
                argv += ["--unshare-user", "--uid", _NOBODY, "--gid", _NOBODY]
        if self.network or job.loopback:
            argv.append("--share-net")
        if not self.network:
            argv += ["--ro-bind-try", str(_HOSTS), "/etc/hosts"]
        system_files = SYSTEM_FILES + (NETWORK_FILES if self.network else [])
        for path in (*map(Path, system_files), *self.mounts):
            argv += self._read_only_mount(path, path)

        mounts = [*job.mounts, Mount(job.workspace, SANDBOX_WORKSPACE, writable=True)]
        protected = {mount: self._protected_in(mount, job) for mount in mounts if mount.writable}
        if any(protected.values()):
            info = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            pass_fds.append(info.fileno())
            argv += ["--info-fd", str(info.fileno())]
            for path, content in _placeholders(protected, job):
                placeholders.hold(path, content, cleanup, info)
        for mount in mounts:
            if mount.writable:
                argv += self._writable_mount(mount, protected[mount])
            else:
                argv += self._read_only_mount(mount.source, mount.target)
        for target, content in job.overlays.items():
            if content is None:
                argv += ["--tmpfs", str(target), "--remount-ro", str(target)]
            else:
                pass_fds.append(_in_memory(content, cleanup))
                argv += ["--ro-bind-data", str(pass_fds[-1]), str(target)]

        threads = str(job.caps.processes * THREADS_PER_PROCESS)
        argv += ["--chdir", str(SANDBOX_WORKSPACE), "--", job.argv[0], "-c", _PREPARE, threads]
        # The command gets its own session here, and not by --new-session. That option would take
        # the sandbox's first process out of our group, so that an early stop could miss it.
        argv += filter(None, [shutil.which("setsid", path=SYSTEM_PATH)])
        env = {"PATH": SYSTEM_PATH, "HOME": "/tmp", "PWD": str(SANDBOX_WORKSPACE)}
        return Launch(
            with_lifeline([*argv, *job.argv]),
            job.environment(env),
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

    def _protected_in(self, mount: Mount, job: Job) -> list[Path]:
        # A package cache is listed as read-only, but the job that fills it gets it as a mount.
        read_only = (p for p in self.read_only if p != mount.source or p == job.workspace)
        shielded = (shield.path for shield in job.shields)
        return outermost_in(mount.source, [*self.private, *read_only, *shielded])

    def _writable_mount(self, mount: Mount, protected: list[Path]) -> Iterator[str]:
        """Mount a folder and cover its protected paths.

        Each parent of a protected path becomes a mount point, so that it cannot be renamed or
        removed.
        """
        root = mount.source

        def inside(path: Path) -> Path:
            return mount.target / path.relative_to(root)

        parents = {step for path in protected for step in _path_steps(root, path)[:-1]}
        for folder in (root, *sorted(filter(Path.is_dir, parents))):
            yield from ("--bind", str(folder), str(inside(folder)))
        for path in protected:
            last = next((step for step in _path_steps(root, path) if not step.is_dir()), path)
            if path not in self.private:
                yield from self._read_only_mount(last, inside(last))
            elif last.exists():
                yield from _cover(last, inside(last))


def _placeholders(
    protected: dict[Mount, list[Path]], job: Job
) -> Iterator[tuple[Path, bytes | None]]:
    """Yield each path that must exist for the protected paths to be mounted, and its content."""
    contents = {shield.path: shield.placeholder for shield in job.shields}
    for mount, paths in protected.items():
        for path in paths:
            for step in _path_steps(mount.source, path):
                yield step, contents.get(path, b"") if step == path else None
                if not step.is_dir():
                    break


def _in_memory(content: bytes, cleanup: ExitStack) -> int:
    descriptor = os.memfd_create("overlay")
    cleanup.callback(os.close, descriptor)
    os.pwrite(descriptor, content, 0)
    return descriptor


def _path_steps(workspace: Path, path: Path) -> list[Path]:
    """List each path from just below the workspace down to `path` itself."""
    parts = path.relative_to(workspace).parts
    return [workspace.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]


def _cover(path: Path, target: Path) -> list[str]:
    """Mount something over a private path, so that opening it gives "Permission denied"."""
    if path.is_dir():
        return ["--perms", "0000", "--tmpfs", str(target), "--remount-ro", str(target)]
    return ["--ro-bind", os.devnull, str(target)]
