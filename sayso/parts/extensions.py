"""Skills, and tools written in Python."""

from sayso.config import Settings
from sayso.runtime.tools.box import Toolbox


def install(settings: Settings, toolbox: Toolbox) -> None:
    pass
