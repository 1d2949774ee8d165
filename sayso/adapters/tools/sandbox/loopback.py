"""A private network that several bubblewrap sandboxes share. It has only a loopback interface.

Bubblewrap creates a user namespace and a network namespace, and exits. Two open descriptors keep
the namespaces alive, so no process is needed for that. Each command enters them with `nsenter`,
and then starts its own sandbox there, with its own mounts, processes and limits.
"""

import errno
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sayso.adapters.tools.sandbox.base import SYSTEM_PATH

# With --dev, bubblewrap would add a second user namespace, which does not own the network.
_OPTIONS = "--unshare-user-try --unshare-net --dev-bind / / --".split()


@dataclass(frozen=True)
class Loopback:
    nsenter: str
    namespaces: Mapping[str, int]  # Each namespace's descriptor, by the name of its kind.

    @classmethod
    def create(cls) -> Self:
        """Create the network, or raise `OSError`. Call this in a thread."""
        bubblewrap, nsenter = shutil.which("bwrap"), shutil.which("nsenter", path=SYSTEM_PATH)
        if not (bubblewrap and nsenter):
            raise FileNotFoundError(errno.ENOENT, "nsenter, from util-linux, is not installed")
        argv, pipe = [bubblewrap, *_OPTIONS, "/bin/sh", "-c", "echo $$; read _"], subprocess.PIPE
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as holder:
            assert holder.stdout
            if not (line := holder.stdout.readline().decode(errors="replace").strip()).isdigit():
                raise OSError(errno.EPERM, line or "bubblewrap could not create a network")
            folder = Path("/proc", line, "ns")
            # Root may be able to create a network where it cannot create a user namespace.
            kinds = [k for k in ("user", "net") if not (folder / k).samefile(f"/proc/self/ns/{k}")]
            return cls(nsenter, {kind: os.open(folder / kind, os.O_RDONLY) for kind in kinds})

    @property
    def prefix(self) -> list[str]:
        """The start of a command line that enters the network. It must inherit the descriptors."""
        options = (f"--{kind}=/proc/self/fd/{number}" for kind, number in self.namespaces.items())
        return [self.nsenter, *options, "--preserve-credentials"]

    def close(self) -> None:
        for descriptor in self.namespaces.values():
            os.close(descriptor)
