"""A command as its handler gets it."""

from dataclasses import dataclass

from sayso.channels.port import Incoming
from sayso.runtime.core.values import Address, Person
from sayso.runtime.runs.submissions import Submission


@dataclass(frozen=True, slots=True)
class Command:
    name: str
    rest: str
    incoming: Incoming
    message: Submission  # What it would have been as a message, for commands that start a run.

    @property
    def by(self) -> Person:
        return self.message.sender

    @property
    def address(self) -> Address:
        return self.incoming.address
