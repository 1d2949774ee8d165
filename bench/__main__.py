"""Sayso beside a relay that stores nothing, and beside AstrBot if $ASTRBOT names its command.

.venv/bin/python -m bench [ROUNDS]

Linux only. It moves into a network that has only loopback, so that no contender can call home.
"""

import asyncio
import itertools
import os
import shlex
import statistics
import sys
import time
from collections import defaultdict

from bench import contenders
from bench.scale import cpu_seconds, resident_mib
from bench.stage import family, started

CHATS, TURNS, SINGLE_TURNS = 100, 5, 30
ISOLATED = """unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' -"""


async def measure(contender):
    async with started(contender) as (pid, telegram, model):
        found = {"Start to first reply, s": await telegram.turn(1)}
        found['Request for "hi", bytes'] = len(model.latest)
        await asyncio.sleep(3)
        found["Idle memory, MiB"] = sum(map(resident_mib, family(pid)))
        alone = [await telegram.turn(1) for _ in range(SINGLE_TURNS)]
        found["One chat, median reply, ms"] = statistics.median(alone) * 1000

        async def chat(person):
            for _ in range(TURNS):
                await telegram.turn(person)

        began, cpu = time.monotonic(), sum(map(cpu_seconds, family(pid)))
        await asyncio.gather(*(chat(100 + number) for number in range(CHATS)))
        found[f"{CHATS} chats, turns a second"] = CHATS * TURNS / (time.monotonic() - began)
        spent = sum(map(cpu_seconds, family(pid))) - cpu
        return found | {"CPU a turn, ms": spent * 1000 / (CHATS * TURNS)}


def cell(values, yardstick):
    """The median, and the spread of the ratios to the relay in the same round."""
    middle = statistics.median(values)
    shown = f"{middle:,.0f}" if middle >= 100 else f"{middle:.1f}"
    if values is yardstick:
        return shown
    ratios = sorted(value / base for value, base in zip(values, yardstick, strict=True))
    return f"{shown}: {statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"


async def main(rounds):
    table = defaultdict(lambda: defaultdict(list))
    for _, contender in itertools.product(range(rounds), contenders.installed()):
        found = await measure(contender)
        print(contender.__name__, *(f"{v:.1f}" for v in found.values()), file=sys.stderr)
        for figure, value in found.items():
            table[figure][contender.__name__].append(value)
    print("", *(c.__name__ for c in contenders.installed()), sep=" | ")
    for figure, row in table.items():
        print(figure, *(cell(values, row["relay"]) for values in row.values()), sep=" | ")


if __name__ == "__main__":
    if "BENCH_ISOLATED" not in os.environ:
        os.environ["BENCH_ISOLATED"] = "1"
        os.execvp("unshare", [*shlex.split(ISOLATED), sys.executable, "-m", "bench", *sys.argv[1:]])
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 5))
