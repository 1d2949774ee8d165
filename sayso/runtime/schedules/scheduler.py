"""The background task that fires schedules when they are due.

One transaction stores the occurrence, its run and the schedule's next time, so each occurrence
fires exactly once.
"""

import asyncio
import itertools
import time
from dataclasses import dataclass, replace
from functools import partial
from zoneinfo import ZoneInfo

from sayso.runtime.core import clock
from sayso.runtime.core.errors import Conflict, Forbidden, Refused, RowLocked
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.records import Occurrence, Schedule
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.ports.services import Calendar
from sayso.runtime.ports.store import Above, Below, Store, Tx
from sayso.runtime.schedules import launch, operations, timing
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

BATCH = 16  # The most schedules to fire at once, so that chats are not held up.
MAX_SLEEP_SECONDS = 60  # The event loop's clock stops while a laptop sleeps, so never wait longer.
LOCKED_RETRY_SECONDS = 0.2
LATE_SECONDS = 300  # The chat is told about a run that is later than this.
MAX_MISSED = 1000  # Missed times are not counted beyond this.
HISTORY_SECONDS, DONE_SECONDS = 30 * 86_400, 7 * 86_400


@dataclass(frozen=True, slots=True)
class _Tick:
    """A due occurrence, and the schedule's next time after it."""

    occurrence: Occurrence
    following: float | None


class Scheduler:
    """Fires each schedule when it is due."""

    def __init__(
        self,
        store: Store,
        transactions: Transactions,
        calendar: Calendar,
        changed: asyncio.Event,
        faults: Faults,
    ) -> None:
        self._store = store
        self._transactions = transactions
        self._calendar = calendar
        self._changed = changed
        self._faults = faults

    async def run(self) -> None:
        """Fire schedules until cancelled. Only the schedules that are due soonest are ever read."""
        locked: dict[str, float] = {}  # When to retry each schedule that was found locked.
        while True:
            self._changed.clear()
            locked = {key: until for key, until in locked.items() if until > time.monotonic()}
            soonest, due, damaged = await self._store.read(partial(_due, {*locked}))
            for schedule_id, error in damaged.items():
                await self._pause_damaged(schedule_id, error)
            if due:
                ticks = await asyncio.to_thread(list, map(self._tick, due))
                done = await asyncio.gather(*map(self._handle_due, due, ticks))
                retry_at = time.monotonic() + LOCKED_RETRY_SECONDS
                locked |= {
                    schedule.id: retry_at for schedule, ok in zip(due, done, strict=True) if not ok
                }
            elif not damaged:
                wait = soonest and min(soonest - clock.now(), MAX_SLEEP_SECONDS)
                await wait_for_event(self._changed, LOCKED_RETRY_SECONDS if locked else wait)

    async def rewind(self, future: float) -> None:
        """Recompute the schedules' next times after the clock was set back.

        An occurrence that has already fired is recognised by its key, and does not fire again.
        """
        now = clock.now()

        def overshot(schedule_id: str, tx: Tx) -> tuple[Schedule, float] | None:
            if (schedule := tx.schedules.get(id=schedule_id)) is None:
                return None
            correct_time = now + DONE_SECONDS if schedule.status == "done" else None
            if schedule.status == "active" and schedule.timing.cron:
                [correct_time] = timing.upcoming(self._calendar, schedule.timing, now, 1)
            return (
                (schedule, correct_time)
                if correct_time and correct_time < (schedule.next_at or 0)
                else None
            )

        def move(seen: Schedule, next_at: float, work: UnitOfWork) -> None:
            if schedule := _lock_if_unchanged(work, seen):
                operations.change(work, schedule, next_at=next_at)

        ids = await self._store.read(lambda tx: tx.schedules.pluck("id", next_at=Above(future)))
        for schedule_id in ids:
            with self._faults.isolate(f"the schedule {schedule_id}"):
                if found := await self._store.read(partial(overshot, schedule_id), in_thread=True):
                    await self._transactions.write_with_retry(partial(move, *found))

    def _tick(self, schedule: Schedule) -> _Tick | Exception:
        """Merge all the times that have passed into one occurrence, and find the next time."""
        now, due, when = clock.now(), schedule.next_at or 0, schedule.timing
        missed, following = 0, None
        if when.cron:
            try:
                times = partial(self._calendar.times, when.cron, ZoneInfo(when.zone))
                passed = itertools.takewhile(lambda moment: moment <= now, times(due))
                missed = sum(1 for _ in itertools.islice(passed, MAX_MISSED))
                following = next(times(max(now, due)))
            except Exception as error:  # For example, the machine no longer knows the time zone.
                return error
        occurrence = Occurrence(
            tenant=schedule.tenant,
            schedule_id=schedule.id,
            key=repr(due),
            due_at=due,
            missed=missed,
            created_at=now,
        )
        return _Tick(occurrence, following)

    async def _handle_due(self, schedule: Schedule, tick: _Tick | Exception) -> bool:
        """Fire one schedule. If that fails, tell its creator, and leave other schedules unaffected.

        Returns False if a lock was in the way, as when another node is firing the schedule.
        """
        try:
            if isinstance(tick, Exception):
                raise tick
            try:
                return await self._transactions.write_with_retry(
                    partial(_fire, schedule, tick), wait_for_locks=False
                )
            except Refused as refusal:
                await self._transactions.write_with_retry(
                    partial(_skip, schedule, tick, refusal), wait_for_locks=False
                )
        except RowLocked:
            return False
        except Exception as error:
            self._faults.report(f"the schedule {schedule.id}", error)
            try:
                await self._transactions.write_with_retry(
                    partial(_pause_with_notice, schedule, Forbidden(_failure_message(error)))
                )
            except Exception:
                await self._pause_damaged(schedule.id, error)
        return True

    async def _pause_damaged(self, schedule_id: str, error: Exception) -> None:
        """Pause a schedule that is too damaged even to notify its creator."""
        self._faults.report(f"the schedule {schedule_id}", error)
        paused = {"status": "paused", "next_at": None, "problem": _failure_message(error)}
        await self._transactions.write_with_retry(
            lambda work: work.tx.schedules.update({"id": schedule_id}, **paused)
        )


def rewind_single_time(tx: Tx, schedule: Schedule, now: float) -> None:
    """Correct a one-off schedule that was created while the clock was ahead. It keeps its delay."""
    if at := schedule.timing.at:
        at -= schedule.created_at - now
        when = replace(schedule.timing, at=at)
        unchanged = {"id": schedule.id, "next_at": schedule.next_at}  # It may have been paused.
        tx.schedules.update(unchanged, timing=when, next_at=at, created_at=now)


def _due(skipped: set[str], tx: Tx) -> tuple[float | None, list[Schedule], dict[str, Exception]]:
    """Return the soonest time, the due schedules, and the errors of those that cannot be read."""
    soonest = tx.schedules.pluck("next_at", next_at=Above(0), order="next_at", limit=1)
    due, damaged = list[Schedule](), dict[str, Exception]()
    limit = BATCH + len(skipped)
    for key in tx.schedules.pluck("id", next_at=Below(clock.now()), order="next_at", limit=limit):
        if key in skipped:
            continue
        try:
            due += tx.schedules.find(id=key)
        except ValueError as error:
            damaged[key] = error
    return next(iter(soonest), None), due, damaged


def _failure_message(error: Exception) -> str:
    return Text("Sayso itself failed ({error}). See its log.", error=type(error).__name__)


def _fire(seen: Schedule, tick: _Tick, work: UnitOfWork) -> bool:
    """Start the occurrence's run. Returns False if another transaction has locked the schedule."""
    try:
        if (schedule := work.tx.schedules.claim(id=seen.id, next_at=seen.next_at)) is None:
            return True
    except RowLocked:
        return False
    # One read, because the run's session is not locked and its status can change at any time.
    unfinished = work.tx.runs.find(id=schedule.last_run_id or "", status=UNFINISHED)
    if schedule.status == "done" and not unfinished:
        operations.remove(work, schedule)
    elif _advance(work, schedule, tick):
        launch.check_not_waiting(unfinished)
        if unfinished:
            raise Conflict("Its last run has not finished.")
        _announce_if_late(work, schedule, tick.occurrence)
        launch.start(work, schedule, tick.occurrence)
    return True


def _skip(seen: Schedule, tick: _Tick, refusal: Refused, work: UnitOfWork) -> None:
    """Record an occurrence that was refused, and move on to the next time."""
    if (schedule := _lock_if_unchanged(work, seen)) and _advance(work, schedule, tick):
        launch.report(work, schedule, refusal)
        work.tx.occurrences.add(replace(tick.occurrence, problem=schedule.problem))


def _pause_with_notice(seen: Schedule, why: Refused, work: UnitOfWork) -> None:
    if schedule := _lock_if_unchanged(work, seen):
        launch.report(work, schedule, why)


def _lock_if_unchanged(work: UnitOfWork, seen: Schedule) -> Schedule | None:
    """Lock the schedule. Returns None if it was paused, deleted or fired since it was read."""
    return work.tx.schedules.lock(id=seen.id, next_at=seen.next_at)


def _advance(work: UnitOfWork, schedule: Schedule, tick: _Tick) -> bool:
    """Move to the next time.

    False if this occurrence is not new, as after the clock was set back.
    """
    of_schedule, was_active = {"schedule_id": schedule.id}, schedule.status == "active"
    if tick.following:
        operations.change(work, schedule, next_at=tick.following)
        work.tx.occurrences.delete(created_at=Below(work.now - HISTORY_SECONDS), **of_schedule)
    else:  # Keep it for a while: its run needs its grants, and its creator may look for the result.
        operations.change(work, schedule, status="done", next_at=work.now + DONE_SECONDS)
    return was_active and not work.tx.occurrences.count(key=tick.occurrence.key, **of_schedule)


def _announce_if_late(work: UnitOfWork, schedule: Schedule, occurrence: Occurrence) -> None:
    if work.now - occurrence.due_at > LATE_SECONDS:
        due, missed = timing.local(occurrence.due_at, schedule.timing.zone), occurrence.missed
        with work.language_of(schedule.address):
            label, count = operations.label(schedule), f"{missed + 1:,}"
            if missed == MAX_MISSED:
                count += tr(" or more")
            text = tr(
                "The schedule {label} is running late: it was due {time}.",
                label=label,
                time=translate(due),
            )
            if missed:
                text += tr(" One run stands for the {count} that were missed.", count=count)
        work.post(schedule.address, text)
