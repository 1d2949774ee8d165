"""Queries for a schedule's past occurrences, and for how their runs ended."""

from dataclasses import dataclass

from sayso.runtime.core.records import Grant, Occurrence, Run, Schedule
from sayso.runtime.core.values import Person
from sayso.runtime.ports.store import Tx
from sayso.runtime.schedules import operations

MAX_OCCURRENCES = 50


@dataclass(frozen=True, slots=True)
class Outcome:
    occurrence: Occurrence
    run: Run | None  # None if it was skipped, or if the run has been deleted.

    @property
    def key(self) -> str:
        return self.occurrence.key


def latest(tx: Tx, schedule: Schedule, limit: int) -> list[Outcome]:
    """Return the latest occurrences of a schedule that the viewer may see, newest first."""
    past = tx.occurrences.find(schedule_id=schedule.id, order="-created_at", limit=limit)
    ids = tuple({occurrence.run_id for occurrence in past if occurrence.run_id})
    runs = {run.id: run for run in tx.runs.find(id=ids)}
    return [Outcome(occurrence, runs.get(occurrence.run_id or "")) for occurrence in past]


def schedule_details(
    tx: Tx, viewer: Person, schedule_id: str
) -> tuple[Schedule, list[Outcome], list[Grant]]:
    """Return a schedule, its latest occurrences and its grants."""
    found = operations.get(tx, viewer, schedule_id)
    grants = tx.grants.find(person_id=found.creator_id, schedule_id=found.id)
    return found, latest(tx, found, MAX_OCCURRENCES), grants
