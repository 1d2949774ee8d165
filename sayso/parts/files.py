"""The file tools, and what reads attachments."""

from sayso.adapters.tools import files
from sayso.config import Settings
from sayso.runtime.deps import Workspaces
from sayso.runtime.ports.tool import Tool
from sayso.runtime.ports.unpacker import Unpacker


def tools(settings: Settings) -> list[Tool]:
    return [files.ReadFile(), files.ListFiles(), files.WriteFile(), files.EditFile()]


def unpacker(settings: Settings, workspaces: Workspaces) -> Unpacker | None:
    return None
