"""`sayso.secret`, with which a Python tool or an embedding program gets a secret."""

import threading
import weakref
from pathlib import Path

from sayso.config import loader
from sayso.config.schema import Settings
from sayso.runtime.core.secrets import Secrets

# A tool's module may ask as it is imported, before any gateway exists, so this state is global.
_lock = threading.Lock()
_given_out: set[str] = set()
_maskers: weakref.WeakSet[Secrets] = weakref.WeakSet()
_env_files = [Path(".env")]


def secret(name: str) -> str:
    """Public. A variable's value, from the environment or `.env`. Sayso masks it from now on.

    Raises `SettingsError` if the variable is not set.
    """
    value = loader.variables_in(_env_files).get(name)
    if value is None:
        raise loader.SettingsError(f"{name} is not set. Set it in the environment or in .env.")
    with _lock:
        if value not in _given_out:
            _given_out.add(value)
            for masker in _maskers:
                masker.add(value)
    return value


def secrets_for(settings: Settings) -> Secrets:
    """Mask the settings' secrets and all that `secret` gives out, which now reads their `.env`."""
    with _lock:
        _env_files[:] = settings.sources.env_files
        _maskers.add(masker := Secrets([*settings.secrets, *_given_out]))
    return masker
