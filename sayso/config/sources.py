"""A record of the files that settings were read from, so that tools can be kept away from them."""

from dataclasses import dataclass, field
from pathlib import Path

DOTENV_DRAFT = ".env.draft"  # Holds the answers of an unfinished `sayso init`.
COPY_SUFFIX = ".old"  # `sayso init` adds it to the name of a settings file that it replaces.


@dataclass
class Sources:
    """The paths are absolute and keep their symbolic links. They need not exist."""

    settings_file: Path | None = None  # None when a program gave the settings as a dict.
    env_files: list[Path] = field(default_factory=list)
    mcp_env_files: list[Path] = field(default_factory=list)  # Each is for one server only.
    named_paths: list[Path] = field(default_factory=list)  # Every path that a setting names.
