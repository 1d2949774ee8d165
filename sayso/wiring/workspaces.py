"""Build the description of the workspaces from the settings."""

from sayso.config import Settings
from sayso.runtime.core.values import digest
from sayso.runtime.core.workspaces import NamedWorkspace, Workspaces

CACHES = "caches"  # The folder, in the data folder, for the package caches that no setting names.


def build_workspaces(settings: Settings) -> Workspaces:
    named = {name: _named(settings, name) for name in settings.workspaces}
    max_bytes = settings.files.max_folder_megabytes * 2**20
    return Workspaces(settings.data_dir / "workspaces", named, max_bytes)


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
