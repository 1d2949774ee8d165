"""Builds a command's launch from the settings, the person and the workspace."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sayso.adapters.tools.sandbox.base import (
    SYSTEM_PATH,
    Job,
    Launch,
    Mount,
    Sandbox,
    shell_program,
    with_lifeline,
)
from sayso.adapters.tools.sandbox.loopback import Loopback
from sayso.adapters.tools.sandbox.usage import Caps
from sayso.adapters.tools.shell import cache, git_access, git_isolation
from sayso.adapters.tools.shell.git_access import GitAccess
from sayso.adapters.tools.shell.proxying import (
    CERTIFICATE_VARIABLES,
    SANDBOX_CERTIFICATE,
    CommandProxy,
)
from sayso.runtime.core.hosts import Host
from sayso.runtime.core.workspaces import NamedWorkspace
from sayso.runtime.ports.tool import ToolContext, ToolError

SANDBOX_SKILLS, SANDBOX_LOGS = Path("/skills"), Path("/logs")
_PROXY_VARIABLES = [
    spelling
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
    for spelling in (name, name.upper())
]
# Python would run compiled files that the agent wrote, and that no card lists.
_WITH_RIGHTS = {"PYTHONPYCACHEPREFIX": "/tmp/pycache", **git_isolation.VARIABLES}


@dataclass(frozen=True)
class Access:
    """What the `[shell]` settings give one tenant's commands."""

    sandbox: Sandbox | None  # None means no confinement.
    env: Mapping[str, str]
    hosts: Sequence[Host] = ()  # The hosts from which any command may download.
    may_ask_for_hosts: bool = False

    @property
    def online(self) -> bool:
        return self.sandbox is None or self.sandbox.network

    @property
    def can_mount(self) -> bool:
        return self.sandbox is not None and self.sandbox.can_mount

    def place(self, source: Path, wanted: Path) -> Path:
        return self.sandbox.place(source, wanted) if self.sandbox else source


@dataclass(kw_only=True)
class JobPlan:
    """Everything that decides how one command is launched."""

    command: str
    context: ToolContext
    access: Access
    caps: Caps
    skills: Mapping[str, Path]  # Each skill's folder, by name.
    agent_folders: Sequence[Path]  # All the folders in which any conversation's tools can write.
    writes_git: bool = False  # Whether a shared workspace's git data is writable.
    is_setup: bool = False
    proxy: CommandProxy | None = None
    has_rights: bool = False  # Whether the call named hosts or credentials.
    mounts: Sequence[Mount] = ()  # Further mounts, as for a coding agent.
    nests: bool = False  # Whether the command may start a sandbox of its own.
    git: GitAccess = field(default_factory=GitAccess, init=False)  # `launch` sets it.

    def launch(self, cleanup: ExitStack, loopback: Loopback | None) -> Launch:
        """Prepare to start the command. Call this in a thread."""
        sandbox = self.access.sandbox
        try:
            job = self._job(loopback)
            if sandbox:
                return sandbox.launch(job, cleanup)
        except OSError as error:
            name = sandbox.name if sandbox else "The command"
            raise ToolError(f"{name} could not start: {error}.", tell=True) from None
        # The home folder is not the workspace, where a written dotfile could change what an
        # allowed command does.
        basics = {"PATH": os.environ.get("PATH", SYSTEM_PATH), "HOME": "/nonexistent"}
        return Launch(with_lifeline(job.argv), job.environment(basics))

    def _job(self, loopback: Loopback | None) -> Job:
        access, area, workspace = self.access, self.context.area, self.context.workspace.resolve()
        named, sandbox = area.named if area else None, access.sandbox
        if sandbox:
            sandbox.check(workspace)
        if sandbox and area and area.kind == "shared":
            self.git = git_access.shared_access(
                sandbox, workspace, self.agent_folders, writable=self.writes_git
            )
        placed = [(folder, SANDBOX_SKILLS / name) for name, folder in self.skills.items()]
        placed += [(area.logs, SANDBOX_LOGS)] if area else []
        mounts = [Mount(source, access.place(source, wanted)) for source, wanted in placed]
        env = {"LANG": "C.UTF-8", **git_access.identity(self.context.person)}
        programs: list[Path] = []
        if named:
            mounts += [Mount(folder, folder) for folder in named.toolchains]
            programs += [t / "bin" if (t / "bin").is_dir() else t for t in named.toolchains]
            self._add_cache(named, mounts, programs, env)
        if self.is_setup:
            _add_gateway_network(mounts, env)
        env |= {**access.env, **(named.env if named else {})}
        overlays: dict[Path, bytes | None] = {}
        if self.proxy:
            env |= self.proxy.variables
            overlays[SANDBOX_CERTIFICATE] = self.proxy.certificate
        if self.has_rights:
            env |= _WITH_RIGHTS
            real_folder = named.path if named and area and area.kind == "copy" else None
            protected = {shield.path for shield in self.git.shields}
            overlays |= git_isolation.overlays(workspace, real_folder, protected)
        git_settings = git_isolation.SETTINGS if self.has_rights else {}
        return Job(
            [shell_program(), "-c", self.command],
            workspace,
            git_access.with_settings(env, "*" if sandbox else str(workspace), git_settings),
            programs,
            [*mounts, *self.mounts, *self.git.mounts],
            self.caps,
            self.git.shields,
            loopback,
            overlays,
            self.nests,
        )

    def _add_cache(
        self, named: NamedWorkspace, mounts: list[Mount], programs: list[Path], env: dict[str, str]
    ) -> None:
        if not (named.setup and named.cache):
            return
        folder = named.cache.resolve()
        seen_at = self.access.place(folder, cache.SANDBOX_CACHE)
        if self.is_setup:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            env |= cache.setup_variables(seen_at)
        else:
            online = self.access.online or self.proxy is not None
            env |= cache.command_variables(folder, seen_at, online=online)
        mounts.append(Mount(folder, seen_at, writable=self.is_setup))
        programs += [seen_at / name for name in cache.PROGRAM_FOLDERS]


def _add_gateway_network(mounts: list[Mount], env: dict[str, str]) -> None:
    """Pass on the proxy and the certificates with which the gateway reaches the network."""
    env |= {name: os.environ[name] for name in _PROXY_VARIABLES if name in os.environ}
    for name in ("SSL_CERT_DIR", *CERTIFICATE_VARIABLES):
        if os.environ.get(name) and (path := Path(os.environ[name]).resolve()).exists():
            env[name] = str(path)
            if (mount := Mount(path, path)) not in mounts:
                mounts.append(mount)
