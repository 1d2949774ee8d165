"""The interface that every sandbox back end implements, and the helpers that they share."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sayso.adapters.tools.sandbox.usage import Caps
from sayso.runtime.ports.tool import ToolError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
THREADS_PER_PROCESS = 16  # The kernel's limit on processes counts threads too.

# The files that programs need in order to start, look up users and the time, and check
# certificates.
SYSTEM_FILES = (
    "/usr /bin /sbin /lib /lib32 /lib64 /etc/alternatives /etc/ld.so.cache /etc/localtime "
    "/etc/passwd /etc/group /etc/nsswitch.conf /etc/ssl/certs /etc/pki/tls/certs /etc/pki/ca-trust"
).split()
NETWORK_FILES = ["/etc/resolv.conf", "/etc/hosts"]

# The gateway's end of standard input closes however the gateway dies, `kill -9` included. The
# watcher then kills the whole process group.
_LIFELINE = 'exec 3<&0 </dev/null; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" 3<&-'


@dataclass(frozen=True)
class Job:
    """One command to run."""

    argv: Sequence[str]
    workspace: Path  # An absolute path without symbolic links.
    env: Mapping[str, str] = field(default_factory=dict)  # Extra variables from the settings.
    skills: Mapping[str, Path] = field(default_factory=dict)  # Each skill's folder, by name.
    caps: Caps = field(default_factory=Caps)


@dataclass(frozen=True)
class Launch:
    """The process that runs a job. Closing its standard input ends all the job's processes."""

    argv: Sequence[str]
    env: Mapping[str, str]
    stdin: bytes = b""
    pass_fds: Sequence[int] = ()
    # Takes the process id, and describes the limit that the job has exceeded, if any.
    exceeded: Callable[[int], str | None] | None = None


@dataclass(frozen=True)
class Sandbox(ABC):
    network: bool = False
    mounts: Sequence[Path] = ()
    # These can be neither read nor written, even inside the workspace or a mount.
    private: Sequence[Path] = ()
    read_only: Sequence[Path] = ()  # These cannot be changed, even inside the workspace.

    @property
    @abstractmethod
    def name(self) -> str:
        """The mechanism's name, for the operator."""

    @abstractmethod
    def check(self, workspace: Path) -> None:
        """Raise `ToolError` if Sayso's own files in this workspace cannot be protected."""

    @abstractmethod
    def launch(self, job: Job, cleanup: ExitStack) -> Launch:
        """Prepare to run a job. The caller closes `cleanup` after the process has exited."""

    def skill_folder(self, name: str, folder: Path) -> Path:
        """The path at which a command finds a skill's folder."""
        return folder

    def briefing(self) -> str:
        """Return instructions for the model on writing commands that work in this sandbox."""
        return ""


def shell_program() -> str:
    return shutil.which("bash", path=SYSTEM_PATH) or "/bin/sh"


def with_lifeline(argv: Sequence[str]) -> list[str]:
    """A command line whose process group is killed when its standard input closes."""
    return ["/bin/sh", "-c", _LIFELINE, "sayso-shell", *argv]


def outermost_in(folder: Path, paths: Iterable[Path]) -> list[Path]:
    """The paths that are `folder` or lie in it, except those that lie inside another of them."""
    found = {path for path in paths if path.is_relative_to(folder)}
    return sorted(path for path in found if found.isdisjoint(path.parents))


def refusal(reason: str) -> ToolError:
    return ToolError(f"No command can run in this workspace. {reason}", tell=True)
