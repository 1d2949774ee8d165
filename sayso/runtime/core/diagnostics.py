"""What a check of the set-up found.

Heavy parts are extras. This says how to get one that is needed and absent.
"""

import shlex
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    """Public, for `Channel.check`. With a `warning` Sayso works, but less well than it could."""

    status: Literal["ok", "warning", "problem"]
    text: str
    fix: str | None = None
    key: str | None = None  # The setting that holds a refused token, so that `init` asks again.


def missing_extra(extra: str, *modules: str) -> str | None:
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
