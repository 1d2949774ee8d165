"""The port through which the console and the API reload the settings."""

from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.core.values import Person


@dataclass(frozen=True, slots=True)
class Reloaded:
    """The keys that a reload found changed, such as `guard` or `models.spare`."""

    changed: list[str]  # These are now in force.
    needs_restart: list[str]  # These keep their running values.

    def lines(self) -> list[str]:
        """Describe the outcome for a terminal."""
        changed = f"Changed: {', '.join(self.changed)}." if self.changed else "Nothing changed."
        lines = [f"The settings were reloaded. {changed}"]
        if self.needs_restart:
            lines.append(
                f"These take effect only after a restart: {', '.join(self.needs_restart)}."
            )
        return lines


@dataclass(frozen=True, slots=True)
class SettingsStatus:
    """How the settings in force differ from the file as it is now."""

    file: str | None  # None if a program gave the settings as a dict.
    loaded_at: float
    changed: list[str]  # The keys that a reload would change.
    needs_restart: list[str]
    problem: str | None  # Why the file cannot be loaded.


class Reloader(Protocol):
    """Both methods raise `Forbidden` unless the person is an admin of the default tenant."""

    async def status(self, by: Person) -> SettingsStatus:
        """Compare the file with the settings in force. This changes nothing."""

    async def reload(self, by: Person) -> Reloaded:
        """Put the file's settings in force, and ask the other nodes to do so with their files.

        Raises `Invalid`, and changes nothing, if the file has an error.
        """
