"""The bubblewrap command line that confines `shell`."""

import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.tools.files import SANDBOX_WORKSPACE

# What programs need in order to start, find users and the time, and check certificates.
_SYSTEM = (
    "/usr /bin /sbin /lib /lib32 /lib64 /etc/alternatives /etc/ld.so.cache /etc/localtime "
    "/etc/passwd /etc/group /etc/nsswitch.conf /etc/ssl/certs /etc/pki/tls/certs /etc/pki/ca-trust"
).split()
_NETWORK = ["/etc/resolv.conf", "/etc/hosts"]


@dataclass(frozen=True)
class Sandbox:
    network: bool = False
    mounts: Sequence[Path] = ()

    def prefix(self, workspace: Path | None, shown: Mapping[str, Path]) -> list[str]:
        """`shown` are more read-only folders, by their places inside."""
        words = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent"]
        words += ["--new-session", "--cap-drop", "ALL"]
        words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        if self.network:
            words.append("--share-net")
        for path in _SYSTEM + _NETWORK * self.network:
            words += ["--ro-bind-try", path, path]
        for mount in self.mounts:
            words += ["--ro-bind", str(mount), str(mount)]
        for place, folder in shown.items():
            words += ["--ro-bind-try", str(folder), place]
        if workspace:
            inside = str(SANDBOX_WORKSPACE)
            words += ["--bind", str(workspace), inside, "--chdir", inside]
        return [*words, "--"]

    def obstacle(self) -> str | None:
        """Why this machine cannot run the sandbox, if it cannot."""
        try:
            trial = subprocess.run(
                [*self.prefix(None, {}), "/bin/sh", "-c", ":"],
                capture_output=True,
                env={},
                timeout=10,
            )
        except FileNotFoundError:
            return "bubblewrap is not installed"
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap does not start: {error}"
        if trial.returncode:
            return f"bubblewrap fails here: {trial.stderr.decode(errors='replace').strip()}"
        return None
