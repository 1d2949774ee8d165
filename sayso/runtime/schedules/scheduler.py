"""Start each occurrence once: it is stored with its run and the next time, in one transaction."""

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
from sayso.runtime.core.tasks import within
from sayso.runtime.ports.services import Calendar
from sayso.runtime.ports.store import Above, Below, Store, Tx
from sayso.runtime.schedules import launch, operations, timing
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

BATCH = 16  # Occurrences a commit, so that chats are not held up.
LOOK_SECONDS = 60  # The loop's clock stands still while a laptop sleeps.
LOCKED_RETRY_SECONDS = 0.2
LATE_SECONDS = 300  # From here on, the chat is told that a run is late.
MAX_MISSED = 1000  # Counting stops here.
HISTORY_SECONDS, DONE_SECONDS = 30 * 86_400, 7 * 86_400


@dataclass(frozen=True, slots=True)
class _Tick:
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
        """The standing work, until cancelled. Only the soonest schedules are ever looked at."""
        locked: dict[
            str, float
        ] = {}  # Schedules that another transaction holds, and when to retry.
        while True:
            self._changed.clear()
            locked = {key: until for key, until in locked.items() if until > time.monotonic()}
            soonest, due, damaged = await self._store.read(partial(_due, {*locked}))
            for schedule_id, error in damaged.items():
                await self._set_aside(schedule_id, error)
            if due:
                ticks = await asyncio.to_thread(list, map(self._tick, due))
                done = await asyncio.gather(*map(self._deal_with, due, ticks))
                retry_at = time.monotonic() + LOCKED_RETRY_SECONDS
                locked |= {one.id: retry_at for one, ok in zip(due, done, strict=True) if not ok}
            elif not damaged:
                wait = soonest and min(soonest - clock.now(), LOOK_SECONDS)
                await within(self._changed, LOCKED_RETRY_SECONDS if locked else wait)

    async def rewind(self, future: float) -> None:
        """After the clock was put back, let each schedule go on from now.

        An occurrence that has already fired is known by its key, and does not fire again.
        """
        now = clock.now()

        def overshot(schedule_id: str, tx: Tx) -> tuple[Schedule, float] | None:
            if (schedule := tx.schedules.get(id=schedule_id)) is None:
                return None
            proper = now + DONE_SECONDS if schedule.status == "done" else None
            if schedule.status == "active" and schedule.timing.cron:
                [proper] = timing.upcoming(self._calendar, schedule.timing, now, 1)
            return (schedule, proper) if proper and proper < (schedule.next_at or 0) else None

        def move(seen: Schedule, next_at: float, work: UnitOfWork) -> None:
            if schedule := _unchanged(work, seen):
                operations.change(work, schedule, next_at=next_at)

        ids = await self._store.read(lambda tx: tx.schedules.pluck("id", next_at=Above(future)))
        for schedule_id in ids:
            with self._faults.contained(f"the schedule {schedule_id}"):
                if found := await self._store.read(partial(overshot, schedule_id), aside=True):
                    await self._transactions.write_with_retry(partial(move, *found))

    def _tick(self, schedule: Schedule) -> _Tick | Exception:
        """All the times that have passed become one occurrence."""
        now, due, when = clock.now(), schedule.next_at or 0, schedule.timing
        missed, following = 0, None
        if when.cron:
            try:
                times = partial(self._calendar.times, when.cron, ZoneInfo(when.zone))
                passed = itertools.takewhile(lambda moment: moment <= now, times(due))
                missed = sum(1 for _ in itertools.islice(passed, MAX_MISSED))
                following = next(times(max(now, due)))
            except Exception as error:  # As when the machine has lost the zone.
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

    async def _deal_with(self, schedule: Schedule, tick: _Tick | Exception) -> bool:
        """Whatever goes wrong with one schedule, its creator hears of it and the others go on.

        Returns False if a lock was in the way, as when another node is firing the schedule.
        """
        try:
            if isinstance(tick, Exception):
                raise tick
            try:
                return await self._transactions.write_with_retry(
                    partial(_fire, schedule, tick), outwait_locks=False
                )
            except Refused as refusal:
                await self._transactions.write_with_retry(
                    partial(_pass_over, schedule, tick, refusal), outwait_locks=False
                )
        except RowLocked:
            return False
        except Exception as error:
            self._faults.report(f"the schedule {schedule.id}", error)
            try:
                await self._transactions.write_with_retry(
                    partial(_halt, schedule, Forbidden(_failure(error)))
                )
            except Exception:
                await self._set_aside(schedule.id, error)
        return True

    async def _set_aside(self, schedule_id: str, error: Exception) -> None:
        """Pause a schedule that is too damaged even for telling its creator."""
        self._faults.report(f"the schedule {schedule_id}", error)
        paused = {"status": "paused", "next_at": None, "problem": _failure(error)}
        await self._transactions.write_with_retry(
            lambda work: work.tx.schedules.update({"id": schedule_id}, **paused)
        )


def rewind_single_time(tx: Tx, schedule: Schedule, now: float) -> None:
    """One that was made while the clock was ahead keeps its delay."""
    if at := schedule.timing.at:
        at -= schedule.created_at - now
        when = replace(schedule.timing, at=at)
        unchanged = {"id": schedule.id, "next_at": schedule.next_at}  # It may have been paused.
        tx.schedules.update(unchanged, timing=when, next_at=at, created_at=now)


def _due(skipped: set[str], tx: Tx) -> tuple[float | None, list[Schedule], dict[str, Exception]]:
    """The soonest time, the schedules that are due, and those of them that cannot be read."""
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


def _failure(error: Exception) -> str:
    return Text("Sayso itself failed ({error}). See its log.", error=type(error).__name__)


def _fire(seen: Schedule, tick: _Tick, work: UnitOfWork) -> bool:
    """Returns False if another transaction holds the schedule."""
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
        _own_up(work, schedule, tick.occurrence)
        launch.start(work, schedule, tick.occurrence)
    return True


def _pass_over(seen: Schedule, tick: _Tick, refusal: Refused, work: UnitOfWork) -> None:
    if (schedule := _unchanged(work, seen)) and _advance(work, schedule, tick):
        launch.report(work, schedule, refusal)
        work.tx.occurrences.add(replace(tick.occurrence, problem=schedule.problem))


def _halt(seen: Schedule, why: Refused, work: UnitOfWork) -> None:
    if schedule := _unchanged(work, seen):
        launch.report(work, schedule, why)


def _unchanged(work: UnitOfWork, seen: Schedule) -> Schedule | None:
    """None if it was paused, deleted or fired since it was read."""
    return work.tx.schedules.lock(id=seen.id, next_at=seen.next_at)


def _advance(work: UnitOfWork, schedule: Schedule, tick: _Tick) -> bool:
    """Move on to the next time. False if this one is not new, as after the clock was set back."""
    own, was_active = {"schedule_id": schedule.id}, schedule.status == "active"
    if tick.following:
        operations.change(work, schedule, next_at=tick.following)
        work.tx.occurrences.delete(created_at=Below(work.now - HISTORY_SECONDS), **own)
    else:  # It stays a while: its run needs its grants, and its creator may look for the result.
        operations.change(work, schedule, status="done", next_at=work.now + DONE_SECONDS)
    return was_active and not work.tx.occurrences.count(key=tick.occurrence.key, **own)


def _own_up(work: UnitOfWork, schedule: Schedule, occurrence: Occurrence) -> None:
    if work.now - occurrence.due_at > LATE_SECONDS:
        due, missed = timing.local(occurrence.due_at, schedule.timing.zone), occurrence.missed
        with work.language_of(schedule.address):
            label, count = operations.label(schedule), f"{missed + 1:,}"
            count += tr(" or more") * (missed == MAX_MISSED)
            text = tr(
                "The schedule {label} is running late: it was due {time}.",
                label=label,
                time=translate(due),
            )
            if missed:
                text += tr(" One run stands for the {count} that were missed.", count=count)
        work.post(schedule.address, text)
