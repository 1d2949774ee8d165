"""The interface that every sandbox back end implements, and the helpers that they share."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from sayso.adapters.tools.sandbox.usage import Caps
from sayso.runtime.ports.tool import ToolError

if TYPE_CHECKING:
    from sayso.adapters.tools.sandbox.loopback import Loopback

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TEMP_PREFIX = "sayso-shell-"  # Starts the name of a command's temporary folder on the host.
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
class Mount:
    """A path outside the workspace that one command may use."""

    source: Path
    target: Path  # Where the command finds it. Only a back end that `can_mount` may change this.
    writable: bool = False


@dataclass(frozen=True)
class Shield:
    """A path in a writable folder that one command can neither change, create nor move."""

    path: Path
    # The content of the file that stands in for the path if it is missing. None means a folder.
    placeholder: bytes | None = b""


@dataclass(frozen=True)
class Job:
    """One command to run."""

    argv: Sequence[str]
    workspace: Path  # An absolute path without symbolic links.
    env: Mapping[str, str] = field(default_factory=dict)  # They replace the back end's defaults.
    programs: Sequence[Path] = ()  # The folders that are put in front of PATH.
    mounts: Sequence[Mount] = ()  # A later mount may lie inside an earlier one.
    caps: Caps = field(default_factory=Caps)
    # Only a back end that `can_mount` uses the last four fields.
    shields: Sequence[Shield] = ()
    loopback: "Loopback | None" = None  # The network to join, instead of getting a new one.
    # Read-only files that hide what is at their paths in the sandbox. None is an empty folder.
    overlays: Mapping[Path, bytes | None] = field(default_factory=dict)
    nests: bool = False  # Whether the command may start a sandbox of its own.

    def environment(self, defaults: Mapping[str, str]) -> dict[str, str]:
        env = {**defaults, **self.env}
        return env | {"PATH": ":".join([*map(str, self.programs), env["PATH"]])}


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
    # Whether it has namespaces. Only then can it show a folder at another path, protect a path
    # inside a writable folder, and give commands a loopback interface of their own.
    can_mount: ClassVar[bool] = False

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

    def place(self, source: Path, wanted: Path) -> Path:
        """The path at which a command finds `source`, which is `wanted` where that is possible."""
        return wanted if self.can_mount else source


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
