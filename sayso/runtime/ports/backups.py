"""The port for the copies of the database that lie in the data folder."""

from typing import Protocol

from sayso.runtime.values import Person


class Backups(Protocol):
    """Both methods block, so they run on a thread."""

    def erase(self, by: Person, person_id: str) -> int:
        """Erase a person from each copy. Returns how many copies were changed."""

    def expire(self, before: float) -> None:
        """Delete the copies that Sayso made by itself before this time."""
