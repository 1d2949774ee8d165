"""What is stored of schedules."""

from dataclasses import dataclass, field
from typing import Literal

from sayso.runtime.values import Address, Person


@dataclass(frozen=True, slots=True)
class When:
    """A cron line, or one time, or with neither, whenever its webhook is called."""

    zone: str
    cron: str | None = None
    at: float | None = None

    @property
    def webhook(self) -> bool:
        return self.cron is None and self.at is None


@dataclass(slots=True, kw_only=True)
class Schedule:
    id: str
    tenant: str
    creator: Person
    creator_id: str
    prompt: str
    outside: bool  # A model wrote the prompt, and no person has approved it.
    links: tuple[str, ...]  # The addresses in it that a person typed or approved.
    timing: When
    secret: str | None = field(default=None, repr=False)  # Encrypted. It signs a webhook's calls.
    # Where it was set up.
    agent_id: int
    address: Address | None
    room: str | None  # The group; None in private.
    session_id: str
    workspace: str | None
    folder: str
    status: Literal["active", "paused", "done"] = "active"
    next_at: float | None = None  # When it fires or, once it is done, when it is cleared away.
    last_run_id: str | None = None
    problem: str | None = None  # Why the latest occurrence did not run,
    told_at: float = 0  # and when its creator last heard of that.
    created_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Occurrence:
    """One time or delivery that was dealt with. Its key keeps it from being dealt with again."""

    tenant: str
    schedule_id: str
    key: str
    due_at: float
    missed: int = 0  # Further times that had passed, and that it stands for.
    run_id: str | None = None
    problem: str | None = None  # Why there is no run.
    created_at: float
