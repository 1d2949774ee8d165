"""What is stored of schedules."""

from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class Schedule:
    id: str
    tenant: str
    creator_id: str
    next_at: float | None


@dataclass(slots=True, kw_only=True)
class Occurrence:
    tenant: str
    schedule_id: str
    key: str
    created_at: float
