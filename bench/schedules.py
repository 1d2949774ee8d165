"""What waiting schedules cost, and what happens when many are due at once.

.venv/bin/python -m bench.schedules
"""

import asyncio
import tempfile
import time
from pathlib import Path

from bench.scale import cpu_seconds, resident_mib
from tests.support.api import eventually
from tests.support.world import World

WAITING, DUE, IDLE_SECONDS = 10_000, 1000, 65  # Longer than the scheduler ever sleeps.
LIMITS = {"max_schedules_per_user": WAITING, "daily_tokens_per_user": "off"}


async def idle(world, label):
    await world.spawn(limits=LIMITS)
    await asyncio.sleep(2)
    before = cpu_seconds(world.process.pid)
    await asyncio.sleep(IDLE_SECONDS)
    spent, memory = cpu_seconds(world.process.pid) - before, resident_mib(world.process.pid)
    print(f"{label}: {spent * 1000:.0f} ms of CPU in {IDLE_SECONDS} s idle, {memory:.0f} MiB")


async def fill(world):
    body = {"prompt": "report", "cron": "0 8 29 2 *", "timezone": "Europe/Berlin"}
    for _ in range(WAITING // 50):
        await asyncio.gather(
            *(world.api.data("POST", "/api/v1/schedules", body) for _ in range(50))
        )


async def burst(world):
    """The gateway is killed three times while it starts their runs."""

    def runs(where="1"):
        return world.rows(f"SELECT count(*) FROM runs WHERE {where}")[0][0]

    await world.stop()
    some = f"SELECT id FROM schedules LIMIT {DUE}"
    world.rows(f"UPDATE schedules SET next_at = {time.time()} WHERE id IN ({some})")
    for quarter in (1, 2, 3):
        await world.spawn()
        await eventually(lambda quarter=quarter: runs() >= DUE * quarter / 4, 120)
    await world.spawn()
    await eventually(lambda: runs() >= DUE and not runs("status IN ('QUEUED', 'RUNNING')"), 300)
    [(fired,)] = world.rows("SELECT count(DISTINCT schedule_id) FROM runs")
    ends = dict(world.rows("SELECT status, count(*) FROM runs GROUP BY status"))
    print(f"{DUE:,} due at once, through three kills: {fired:,} fired, with the runs {ends}")


async def main():
    with tempfile.TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            await idle(world, "No schedules")
            await fill(world)
            await idle(world, f"{WAITING:,} schedules")
            await burst(world)


if __name__ == "__main__":
    asyncio.run(main())
