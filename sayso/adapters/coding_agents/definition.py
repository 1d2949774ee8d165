"""All that the settings say about how one coding agent is run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.coding_agents.inference import ModelRoute
from sayso.adapters.coding_agents.presets import Preset
from sayso.adapters.tools.sandbox.usage import Caps
from sayso.adapters.tools.shell.jobs import Access


@dataclass(frozen=True, kw_only=True)
class Definition:
    name: str
    command: Sequence[str]
    preset: Preset
    mode: str | None
    route: ModelRoute
    access: Access  # Its sandbox is None if bubblewrap does not work here.
    host_tenants: Sequence[str]  # The tenants that may download from `access.hosts`.
    mounts: Sequence[Path]
    env: Mapping[str, str]
    caps: Caps
    timeout: float  # For one process.
    silence: float
    agent_folders: Sequence[Path]  # All the folders in which any conversation can write.

    def access_for(self, tenant: str) -> Access:
        return self.access if tenant in self.host_tenants else Access(self.access.sandbox, {})
