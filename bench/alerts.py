"""Whether each of 1,000 alerts in a minute is stored before it is acknowledged.

The gateway is killed right after some acknowledgements, and the stored bodies are then compared
with the acknowledged ones.

.venv/bin/python -m bench.alerts
"""

import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.alerts import Hook, notification
from tests.support.api import eventually
from tests.support.world import World

ALERTS, SECONDS, GROUPS, SENDERS = 1000, 60, 200, 20
KILLED_AFTER = (250, 500, 750)


async def send(hook, number, waits):
    began = time.perf_counter()
    await hook.send(notification(f"Alert{number % GROUPS}") | {"number": number})
    waits.append((time.perf_counter() - began) * 1000)


def missing(world, count):
    stored = {json.loads(body)["number"] for (body,) in world.rows("SELECT body FROM deliveries")}
    return len(set(range(count)) - stored)


async def steady(world, hook, waits):
    lost = 0
    for number in range(ALERTS):
        began = time.monotonic()
        await send(hook, number, waits)
        if number in KILLED_AFTER:
            await world.stop()
            lost += missing(world, number + 1)
            await world.spawn()
        await asyncio.sleep(began + SECONDS / ALERTS - time.monotonic())
    return lost


async def burst(world, hook, waits):
    async def sender(first):
        for number in range(first, ALERTS, SENDERS):
            await send(hook, number, waits)

    await asyncio.gather(*map(sender, range(SENDERS)))
    await world.stop()
    lost = missing(world, ALERTS)
    await world.spawn()
    return lost


async def measure(load):
    with tempfile.TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            im, waits = await world.platform("slack"), []
            api = await world.spawn()
            hook = await Hook.create(api, chat=f"slack:{im.group()}", groupBy="groupKey")
            began = time.monotonic()
            lost = await load(world, hook, waits) + missing(world, ALERTS)
            took = time.monotonic() - began
            await eventually(lambda: not world.rows("SELECT 1 FROM deliveries WHERE pending"), 90)
            [(runs,)] = world.rows("SELECT count(*) FROM runs")
            threads = sum(post.thread is None for post in im.messages())
            median, worst = statistics.median(waits), statistics.quantiles(waits, n=100)[98]
            print(
                f"{load.__name__}: {ALERTS:,} alerts in {took:.0f} s with restarts, {lost} lost. "
                f"Acknowledged in {median:.1f} ms (median) and {worst:.1f} ms (99th percentile). "
                f"{runs} runs in {threads} threads"
            )


async def main():
    await measure(steady)
    await measure(burst)


if __name__ == "__main__":
    asyncio.run(main())
