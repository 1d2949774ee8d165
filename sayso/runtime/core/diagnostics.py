"""Results of checking a set-up, and instructions for installing a missing optional extra."""

import shlex
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one check, as returned by `Channel.check`. This class is public.

    With a `warning`, Sayso works, but less well than it could.
    """

    status: Literal["ok", "warning", "problem"]
    text: str
    fix: str | None = None  # How to solve the problem.
    key: str | None = None  # The setting with a rejected token, so that `init` asks for it again.


def missing_extra(extra: str, *modules: str) -> str | None:
    """Return installation instructions if one of the modules is missing, and otherwise None.

    The text completes a sentence that starts with "It needs". Its command names the running Python,
    so that the installer finds Sayso there and adds only the extra.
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
