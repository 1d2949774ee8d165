"""`sayso.secret`, with which a Python tool or an embedding program gets a secret."""

import threading
import weakref
from pathlib import Path

from sayso.config import loader
from sayso.config.schema import Settings
from sayso.runtime.core.secrets import Secrets

# This state is global because a tool's module may call `secret` before any gateway exists.
_lock = threading.Lock()
_returned: set[str] = set()
_maskers: weakref.WeakSet[Secrets] = weakref.WeakSet()
_env_files = [Path(".env")]


def secret(name: str) -> str:
    """Public. Return a variable's value, from the environment or `.env`, and mask it from now on.

    Raises `SettingsError` if the variable is not set.
    """
    value = loader.variables_in(_env_files).get(name)
    if value is None:
        raise loader.SettingsError(f"{name} is not set. Set it in the environment or in .env.")
    with _lock:
        if value not in _returned:
            _returned.add(value)
            for masker in _maskers:
                masker.add(value)
    return value


def secrets_for(settings: Settings) -> Secrets:
    """Create a gateway's masker, for the settings' secrets and every value that `secret` returns.

    From now on, `secret` reads the `.env` files of these settings.
    """
    with _lock:
        _env_files[:] = settings.sources.env_files
        _maskers.add(masker := Secrets([*settings.secrets, *_returned]))
    return masker
