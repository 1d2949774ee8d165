"""Compares two versions of the settings, and knows which keys a reload cannot change."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from sayso.config.schema import Settings

M = TypeVar("M", bound=BaseModel)

# Each stands for the whole table, if it is one. `docs/settings.md` lists them too.
RESTART_KEYS = (
    "data_dir",
    "database_url",
    "redis_url",
    "rocketmq",
    "timezone",
    "log_level",
    "log_format",
    "python_tools",
    "server.host",
    "server.port",
    "server.admin_token",
    "server.public_url",
    "files.max_megabytes",
    "voice",
    "knowledge",
    "telemetry",
    "cluster",
)


def differences(old: Settings, new: Settings) -> list[str]:
    """Return the keys that differ, such as `guard`, `limits.retention` and `models.spare`."""
    return list(_differences(old, new))


def needs_restart(key: str) -> bool:
    return key in RESTART_KEYS or key.partition(".")[0] in RESTART_KEYS


def reloadable_part(running: Settings, wanted: Settings) -> Settings:
    """Return the wanted settings, with the running value of each key that needs a restart.

    Raises `ValueError` if the rest cannot be used without a restart.
    """
    settings = wanted
    for key in RESTART_KEYS:
        settings = _with_value_from(running, settings, key)
    try:
        settings.check_across_tables()
    except ValueError as error:
        keys = ", ".join(filter(needs_restart, differences(running, wanted)))
        raise ValueError(f"{error}. The change to {keys} needs a restart") from None
    # A tool file can import the files beside it only if it was loaded from outside all workspaces.
    known = {workspace.path for workspace in running.workspaces.values()}
    for name, workspace in settings.workspaces.items():
        inside = [path for path in running.python_tools if path.is_relative_to(workspace.path)]
        if inside and workspace.path not in known:
            raise ValueError(f"workspaces.{name} holds the tools in {inside[0]}, so restart for it")
    return settings


def _with_value_from(source: M, target: M, key: str) -> M:
    name, _, inner = key.partition(".")
    value = getattr(source, name)
    if inner:
        value = _with_value_from(value, getattr(target, name), inner)
    return target if value == getattr(target, name) else target.model_copy(update={name: value})


def _differences(old: Settings, new: Settings) -> Iterator[str]:
    for name in Settings.model_fields:
        before, after = getattr(old, name), getattr(new, name)
        if isinstance(before, BaseModel | Mapping) and isinstance(after, BaseModel | Mapping):
            first: dict[str, Any] = dict(before)
            second: dict[str, Any] = dict(after)
            yield from (f"{name}.{k}" for k in first | second if first.get(k) != second.get(k))
        elif before != after:
            yield name
