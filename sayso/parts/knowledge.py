"""The knowledge bases, and the tool that searches them."""

from sayso.config import Settings
from sayso.runtime.ports.library import Library
from sayso.runtime.ports.store import Store
from sayso.runtime.tools.box import Toolbox


def library(settings: Settings, store: Store, toolbox: Toolbox) -> Library | None:
    return None
