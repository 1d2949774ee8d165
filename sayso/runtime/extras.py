"""Heavy parts are extras. This says how to get one that is needed and absent."""

import shlex
import sys
from importlib.util import find_spec


def missing(extra: str, *modules: str) -> str | None:
    """If one of the modules is absent, words that follow "It needs", with the command.

    The command names this very Python, where the installer finds Sayso and adds only the extra.
    """
    if all(map(_installed, modules)):
        return None
    python = shlex.quote(sys.executable)
    install = f"{python} -m pip install" if _installed("pip") else f"uv pip install -p {python}"
    return f"Sayso's {extra} extra. Run {install} 'sayso[{extra}]' and try again."


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is absent.
        return False
