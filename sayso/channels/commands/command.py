"""A chat command as its handler receives it. This is a separate module to avoid an import cycle."""

from dataclasses import dataclass

from sayso.channels.port import Incoming
from sayso.runtime.core.values import Address, Person
from sayso.runtime.runs.submissions import Submission


@dataclass(frozen=True, slots=True)
class Command:
    name: str
    arguments: str  # The text after the name.
    incoming: Incoming
    submission: Submission  # The command as an ordinary message, for handlers that start a run.

    @property
    def sender(self) -> Person:
        return self.submission.sender

    @property
    def address(self) -> Address:
        return self.incoming.address
