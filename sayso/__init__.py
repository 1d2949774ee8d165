"""Sayso: an agent with real tools in your chats, acting only on someone's say-so.

The public interface is the names in `__all__`, and `sayso.testing`. `docs/python.md` shows how to
use them. Everything else in this package may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sayso.runtime.tools.decorator import tool

if TYPE_CHECKING:
    from sayso.api import Agent, Approval, Event, Gateway, Run, start
    from sayso.channels.files import attachment
    from sayso.channels.markup import Part
    from sayso.channels.port import (
        Abilities,
        Channel,
        ChannelError,
        Click,
        FilledForm,
        Form,
        FormField,
        FormLimits,
        FormResult,
        Incoming,
        Invitation,
        MarkupRefused,
        MessageGone,
        Misconfigured,
        Moved,
        Quote,
        RateLimited,
        Receiver,
        StateEntry,
        Undeliverable,
        Unreachable,
    )
    from sayso.config import SettingsError
    from sayso.config.registry import ChannelOptions
    from sayso.config.tool_secrets import secret
    from sayso.datadir import CannotStart
    from sayso.runtime.core.diagnostics import Finding
    from sayso.runtime.core.errors import Refused, StoreUnavailable
    from sayso.runtime.core.values import Address, Button, File, Mention
    from sayso.runtime.ports.tool import Result, ToolContext, ToolError

__all__ = [  # noqa: RUF022
    # To embed the engine.
    "start", "Gateway", "Agent", "Run", "Event", "Approval",
    "SettingsError", "CannotStart", "Refused", "StoreUnavailable",
    # To add a tool.
    "tool", "secret", "Result", "ToolContext", "ToolError",
    # To add a channel.
    "Channel", "ChannelOptions", "Abilities", "Receiver", "Finding",
    "Incoming", "Click", "Quote", "attachment", "Address", "Part", "Button", "File", "Mention",
    "ChannelError", "MarkupRefused", "MessageGone", "Misconfigured", "RateLimited", "Undeliverable",
    "Moved", "Unreachable", "Invitation", "StateEntry",
    "Form", "FormField", "FormLimits", "FilledForm", "FormResult",
]  # fmt: skip

_EXPORTS_BY_MODULE = {
    "api": "start Gateway Agent Run Event Approval",
    "channels.files": "attachment",
    "channels.markup": "Part",
    "channels.port": "Abilities Channel ChannelError Click Incoming MarkupRefused MessageGone "
    "Misconfigured Moved Quote RateLimited Receiver Undeliverable Unreachable "
    "FilledForm Form FormField FormLimits FormResult Invitation StateEntry",
    "config": "SettingsError",
    "config.registry": "ChannelOptions",
    "config.tool_secrets": "secret",
    "datadir": "CannotStart",
    "runtime.core.errors": "Refused StoreUnavailable",
    "runtime.core.diagnostics": "Finding",
    "runtime.ports.tool": "Result ToolContext ToolError",
    "runtime.core.values": "Address Button File Mention",
}

if not TYPE_CHECKING:  # If type checkers saw `__getattr__`, they would accept any mistyped name.

    def __getattr__(name: str) -> Any:
        """Import an export on first use, since every command and child process imports `sayso`."""
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"sayso.{module}"), name)
                return value
        raise AttributeError(f"module 'sayso' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
