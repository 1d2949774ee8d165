"""Settings, read from `sayso.toml`, `.env` and the environment into one typed value."""

from sayso.config.loader import SettingsError, load
from sayso.config.schema import Settings

__all__ = ["Settings", "SettingsError", "load"]
