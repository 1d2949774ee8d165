"""Sayso: an agent with real tools in your chats, acting only on someone's say-so.

Public: all that a tool written in Python needs. `docs/tools.md` shows how they are used.
"""

from typing import TYPE_CHECKING, Any

from sayso.runtime.tools.declared import tool

if TYPE_CHECKING:
    from sayso.runtime.ports.tool import Result, ToolContext, ToolError

__all__ = ["Result", "ToolContext", "ToolError", "tool"]


def __getattr__(name: str) -> Any:
    """Every command and child process imports this package, so the rest waits to be asked for."""
    if name not in __all__:
        raise AttributeError(f"module 'sayso' has no attribute {name!r}")
    from sayso.runtime.ports import tool as port

    return getattr(port, name)
