"""The MCP servers."""

from collections.abc import Coroutine
from typing import Any

from sayso.config import Settings
from sayso.runtime.secrets import Secrets
from sayso.runtime.tools.box import Toolbox


def servers(
    settings: Settings, toolbox: Toolbox, secrets: Secrets
) -> list[Coroutine[Any, Any, None]]:
    """Each server's standing work."""
    return []


def prefixes(settings: Settings) -> list[str]:
    """How the names of each server's tools begin."""
    return []
