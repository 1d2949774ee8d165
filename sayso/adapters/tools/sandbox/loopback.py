"""A private network that several bubblewrap sandboxes share. It has only a loopback interface.

Bubblewrap creates a user namespace and a network namespace, and exits. Two open descriptors keep
the namespaces alive, so no process is needed for that. Each command enters them with `nsenter`,
and then starts its own sandbox there, with its own mounts, processes and limits.
"""

import errno
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sayso.adapters.tools.sandbox.base import SYSTEM_PATH

# With --dev, bubblewrap would add a second user namespace, which does not own the network.
_OPTIONS = "--unshare-user-try --unshare-net --dev-bind / / --".split()
# A socket stays in the network in which it was made, whichever process holds it.
_LISTEN = """
import socket, sys
listener = socket.create_server(("127.0.0.1", 0), backlog=512)
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [listener.fileno()])
"""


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

    def listen(self) -> socket.socket:
        """Return a socket that listens inside the network, or raise `OSError`. Use a thread."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                result = subprocess.run(
                    [*self.prefix, sys.executable, "-I", "-S", "-c", _LISTEN, str(theirs.fileno())],
                    pass_fds=[theirs.fileno(), *self.namespaces.values()],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    check=False,
                )
            if not (received := socket.recv_fds(ours, 1, 1)[1]):
                reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise OSError(errno.EPERM, reason)
        listener = socket.socket(fileno=received[0])
        listener.set_inheritable(False)
        return listener

    def close(self) -> None:
        for descriptor in self.namespaces.values():
            os.close(descriptor)
