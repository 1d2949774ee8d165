"""The web tools."""

from sayso.config import Settings
from sayso.runtime.ports.tool import Tool


def tools(settings: Settings) -> list[Tool]:
    return []
