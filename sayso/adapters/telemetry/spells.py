"""Stretches of a run's time, each told once, when it is over. Times are since the epoch."""

from dataclasses import dataclass

from sayso.runtime.core.records import Agent, Decision, Run
from sayso.runtime.core.values import Json, Usage


@dataclass(slots=True)
class Spell:
    run: Run
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 0)


@dataclass(slots=True)
class Queued(Spell):
    """From when a message was accepted until its run began."""


@dataclass(slots=True)
class Ran(Spell):
    """From when a message was accepted until its run ended, rests and restarts included."""

    agent: Agent | None


@dataclass(slots=True)
class AskedModel(Spell):
    """One attempt. A retry, or the fallback model, makes another."""

    entry: str  # Its name in the settings.
    first_token: float | None  # Seconds after the start.
    usage: Usage
    error: str | None


@dataclass(slots=True)
class CalledTool(Spell):
    call_id: str
    tool: str  # `unknown` for a name that a model made up.
    ok: bool
    arguments: Json | None  # None if it began before a restart.
    result: str


@dataclass(slots=True)
class AskedPeople(Spell):
    decision: Decision
