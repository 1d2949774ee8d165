"""The back end for machines without bubblewrap: Landlock on Linux, and Seatbelt on macOS.

It needs no namespaces, so it also works in a container. It cannot mount anything, so a command
sees real paths. `supervisor` is the process that applies it, through the nono library.
"""

import errno
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from sayso.adapters.tools.sandbox import supervisor, usage
from sayso.adapters.tools.sandbox.base import (
    NETWORK_FILES,
    SYSTEM_FILES,
    SYSTEM_PATH,
    TEMP_PREFIX,
    THREADS_PER_PROCESS,
    Job,
    Launch,
    Sandbox,
    outermost_in,
    refusal,
)

# Programs such as git and node give up when a settings file exists but cannot be read. The rest
# of /proc stays closed, because it shows the command lines of other people's commands.
_MORE_SYSTEM_FILES = (
    "/etc/gitconfig /etc/ssl/openssl.cnf /etc/pki/tls/openssl.cnf /etc/crypto-policies "
    "/etc/mime.types /etc/os-release /etc/pip.conf /dev/random /dev/urandom /proc/cpuinfo "
    "/proc/meminfo /proc/loadavg /proc/filesystems /sys/devices/system/cpu"
).split()
_MACOS_FILES = (
    "/System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Apple "
    "/Library/Developer /Library/Frameworks /Applications/Xcode.app /opt/homebrew /etc/ssl "
    "/var/db/dyld /var/db/timezone /var/select"
).split()
_DEVICES = ["/dev/null", "/dev/zero", "/dev/full"]
# With -I, nothing in the workspace or the environment affects what the supervisor imports.
_START = f"import sys; sys.path += sys.argv[1:]; from {supervisor.__name__} import main; main()"


class Nono(Sandbox):
    name = "Seatbelt" if sys.platform == "darwin" else "Landlock"

    def check(self, workspace: Path) -> None:
        """Refuse a workspace with Sayso's files in it. A folder's rights cover all its content."""
        if held := outermost_in(workspace, [*self.private, *self.read_only]):
            path = next(filter(Path.exists, held), held[0]).relative_to(workspace)
            other_way = ", or get bubblewrap working" if sys.platform == "linux" else ""
            raise refusal(
                f"Sayso keeps files of its own here ({path}), and {self.name} cannot protect "
                f"them from a command. Keep Sayso's folder outside the workspace{other_way}."
            )

    def launch(self, job: Job, cleanup: ExitStack) -> Launch:
        if not ((library := find_spec("nono_py")) and library.origin):
            raise FileNotFoundError(errno.ENOENT, "the package nono-py is not installed")
        import_folders = [Path(library.origin).parents[1], Path(__file__).parents[4]]

        temp = Path(tempfile.mkdtemp(prefix=TEMP_PREFIX)).resolve()
        cleanup.callback(supervisor.remove_folder, str(temp))
        system = SYSTEM_FILES + _MORE_SYSTEM_FILES + (NETWORK_FILES if self.network else [])
        path, devices = SYSTEM_PATH, _DEVICES
        if sys.platform == "darwin":
            system, devices = system + _MACOS_FILES, [*devices, "/dev/fd"]
            path = f"/opt/homebrew/bin:{path}"
        readable = [*map(Path, system), *self.mounts]
        readable += [mount.source for mount in job.mounts if not mount.writable]
        writable = [mount.source for mount in job.mounts if mount.writable]
        env = {"PATH": path, "HOME": str(temp), "TMPDIR": str(temp), "PWD": str(job.workspace)}
        request = supervisor.Request(
            argv=list(job.argv),
            env=job.environment(env),
            workspace=str(job.workspace),
            temp=str(temp),
            readable=[str(part) for whole in readable for part in self._without_private(whole)],
            writable=[str(part) for whole in writable for part in self._without_private(whole)],
            devices=devices,
            network=self.network,
            max_threads=job.caps.processes * THREADS_PER_PROCESS,
        )
        return Launch(
            [sys.executable, "-I", "-c", _START, *map(str, import_folders)],
            env={},
            # The variables may be secret, so they do not go on a command line.
            stdin=json.dumps(request).encode() + b"\n",
            exceeded=partial(usage.exceeded_under_supervisor, temp=temp, caps=job.caps),
        )

    def _without_private(self, path: Path) -> Iterator[Path]:
        """Yield the path itself or, if it contains private paths, everything else in it."""
        real = Path(os.path.realpath(path))
        if not outermost_in(real, self.private):
            yield path
        elif real not in self.private:
            for entry in real.iterdir():
                if not entry.is_symlink():  # A rule for a link would open its target.
                    yield from self._without_private(entry)
