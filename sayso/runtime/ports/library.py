"""The port for the agents' knowledge bases."""

from typing import Protocol


class Library(Protocol):
    async def run(self) -> None:
        """Its standing work, until cancelled."""

    async def drop(self, tenant: str, agent_id: int) -> None:
        """Remove all that a deleted agent knew."""
