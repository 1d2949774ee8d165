"""The port for reading a workspace's instructions file."""

from collections.abc import Callable
from pathlib import Path

FILE_NAME = "AGENTS.md"

# Takes a workspace's real folder. Returns the file's path in it, with links resolved, and its text,
# or None if there is no such file. It blocks, and raises `UnusableInstructions`.
ReadInstructions = Callable[[Path], tuple[str, str] | None]


class UnusableInstructions(Exception):
    """The file exists but cannot be used. The message is for a person, and calls the file "it"."""
