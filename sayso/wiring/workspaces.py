"""Build the workspaces from the settings, with their snapshots and the tools for copies."""

from collections.abc import Mapping

from sayso.adapters.tools.confinement import Protected
from sayso.adapters.workspaces.service import Commands, LocalSnapshots
from sayso.adapters.workspaces.tools import ApplyChanges, UpdateCopy
from sayso.config import Settings
from sayso.runtime.core.values import digest
from sayso.runtime.core.workspaces import NamedWorkspace, Workspaces
from sayso.runtime.ports.snapshots import APPLY_TOOL, Snapshots
from sayso.runtime.ports.tool import Tool

CACHES = "caches"  # The folder, in the data folder, for the package caches that no setting names.


def build_workspaces(settings: Settings) -> Workspaces:
    named = {name: _named(settings, name) for name in settings.workspaces}
    max_bytes = settings.files.max_folder_megabytes * 2**20
    return Workspaces(settings.data_dir / "workspaces", named, max_bytes)


def copy_tools(settings: Settings, protected: Protected, commands: Commands) -> list[Tool]:
    snapshots = LocalSnapshots(build_workspaces(settings), protected, commands)
    return [ApplyChanges(snapshots), UpdateCopy(snapshots)]


def snapshots_of(tools: Mapping[str, Tool]) -> Snapshots:
    """Return the snapshots that `copy_tools` built, so that the engine uses the same ones."""
    tool = tools[APPLY_TOOL]
    assert isinstance(tool, ApplyChanges)
    return tool.snapshots


def _named(settings: Settings, name: str) -> NamedWorkspace:
    entry = settings.workspaces[name]
    default_cache = settings.data_dir / CACHES / digest(name)[:16]
    return NamedWorkspace(
        name=name,
        path=entry.path,
        mode=entry.mode,
        tenants=entry.tenants,
        setup=entry.setup,
        toolchains=entry.toolchains,
        cache=(entry.cache or default_cache) if entry.mode == "copy" else None,
        env=entry.env,
        max_bytes=entry.max_megabytes * 2**20,
        keep_idle=entry.keep_idle,
    )
