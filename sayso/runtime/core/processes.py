"""The values that describe background commands."""

from dataclasses import dataclass

WAKE_UP = "wake-up-"  # Starts the `client_message_id` of a run that a command's end has started.


@dataclass(frozen=True, slots=True)
class BackgroundProcess:
    """A command that keeps running after its call has returned.

    The person's own session stores it, also if a sub-agent started it. It holds nothing that would
    have to be erased with a person.
    """

    id: str
    run_id: str  # The person's run that started it.
    node: str  # The lease of the node that runs it. Without a cluster, the gateway's process.
    wake: bool = False  # Whether its end starts a run.
    ended: str | None = None  # How it ended. The record is deleted once the model has been told.


@dataclass(frozen=True, slots=True)
class Ending:
    """How a command ended, in words for the model."""

    status: str
    output: str = ""
