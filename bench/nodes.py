"""What PostgreSQL and Redis cost beside SQLite, and what four nodes cost beside one.

.venv/bin/python -m bench.nodes [chats] [nodes] [idle]
"""

import asyncio
import contextlib
import itertools
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from bench.scale import cpu_seconds
from tests.support import servers
from tests.support.api import Api, eventually
from tests.support.process import Process
from tests.support.world import World

CHATS, TURNS, ROUNDS = 100, 5, 11
ANSWER = "One word after another, for fifty pieces or so. " * 5
NUMBERS = itertools.count()


@contextlib.asynccontextmanager
async def installation(postgres, redis, nodes=1, chat=False):
    """Gives the world, and each node's process and API."""
    with tempfile.TemporaryDirectory() as folder:
        async with World(Path(folder), postgres and postgres.database()) as world:
            if chat:
                await world.platform("telegram", allow=["*"])
            if postgres:
                world.configure(redis_url=redis.url(next(NUMBERS) % 16), cluster={})
            world.configure(server={"port": 0}, limits={"messages_per_minute": "off"})
            processes = [Process(world.folder, "serve") for _ in range(nodes)]
            try:
                yield world, processes, [await reach(world, process) for process in processes]
            finally:
                await asyncio.gather(*(process.kill() for process in processes))


async def reach(world, process):
    link = await eventually(lambda: re.search(r"ready at (http://[\d.:]+\d)", process.output), 120)
    await eventually((api := Api(world.api.http, link[1])).is_ready)
    return api


def statements(postgres):
    """Since the last call."""
    counted = "SELECT sum(calls) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_state%'"
    [[found]] = servers.query(postgres.url(), counted)
    servers.query(postgres.url(), "SELECT pg_stat_statements_reset()")
    return int(found or 0)


def server_cpu(postgres):
    children = Path(f"/proc/{postgres.pid}/task/{postgres.pid}/children").read_text().split()
    spent = {}
    for pid in children:
        with contextlib.suppress(OSError):
            spent[pid] = cpu_seconds(pid)
    return spent


async def measured(world, processes, postgres, chat):
    """A round of `CHATS` chats at once."""
    if postgres:
        statements(postgres)
    server = server_cpu(postgres) if postgres else {}
    cpu, began = sum(cpu_seconds(p.pid) for p in processes), time.monotonic()
    await asyncio.gather(*(chat(next(NUMBERS)) for _ in range(CHATS)))
    seconds, turns = time.monotonic() - began, CHATS * TURNS
    world.model.requests.clear()
    found = {
        "turns a second": turns / seconds,
        "ms of the nodes' CPU": (sum(cpu_seconds(p.pid) for p in processes) - cpu) * 1000 / turns,
    }
    if postgres:
        spent = sum(now - server.get(pid, 0) for pid, now in server_cpu(postgres).items())
        found["ms of PostgreSQL's CPU"] = spent * 1000 / turns
        found["statements"] = statements(postgres) / turns
    return found


def in_telegram(world, _):
    [im] = world.platforms

    async def chat(number):
        user = im.user(1000 + number)
        for turn in range(TURNS):
            world.model.on(said := f"say {turn}", f"{ANSWER}{turn}")
            await im.say(user, said)
            await im.wait_for(lambda post, end=str(turn): post.text.endswith(end), user, 120)

    return chat


def over_http(world, apis):
    """Each turn goes to the next node, as a load balancer would send it."""
    world.model.on("go", ANSWER)

    async def chat(number):
        run = "new"
        for turn in range(TURNS):
            run = await apis[(number + turn) % len(apis)].chat("go", run)
            assert run["status"] == "COMPLETED", run

    return chat


async def compare(title, traffic, sides):
    """The two sides take turns, so that the machine's moods fall on both."""
    async with contextlib.AsyncExitStack() as stack:
        results, rounds = {name: [] for name in sides}, {}
        for name, (postgres, *more) in sides.items():
            world, processes, apis = await stack.enter_async_context(installation(postgres, *more))
            rounds[name] = world, processes, postgres, traffic(world, apis)
        for _ in range(1 + ROUNDS):
            for name in sides:
                results[name].append(await measured(*rounds[name]))
    (first, base), (second, other) = ((name, found[1:]) for name, found in results.items())
    print(f"{title}: {first}, then {second}")
    for figure in other[0]:
        line = f"  {figure}: "
        values = [[one[figure] for one in side] for side in (base, other) if figure in side[0]]
        line += ", ".join(f"{statistics.median(side):.1f}" for side in values)
        if len(values) == 2:
            ratios = sorted(b / a for a, b in zip(*values, strict=True))
            line += f": {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(line, flush=True)


async def idle(postgres, redis):
    async with installation(postgres, redis, chat=True):
        await asyncio.sleep(3)
        statements(postgres)
        await asyncio.sleep(20)
        print(f"An idle node with a channel: {statements(postgres) / 20:.1f} statements a second")


async def main(parts):
    counting = servers.Postgres("shared_preload_libraries=pg_stat_statements")
    with counting as postgres, servers.Redis() as redis:
        servers.query(postgres.url(), "CREATE EXTENSION pg_stat_statements")
        if "chats" in parts:
            sides = {"SQLite": (None, None, 1, True), "PostgreSQL": (postgres, redis, 1, True)}
            await compare("One node, in Telegram", in_telegram, sides)
        if "nodes" in parts:
            sides = {"one node": (postgres, redis, 1), "four": (postgres, redis, 4)}
            await compare("Over HTTP", over_http, sides)
        if "idle" in parts:
            await idle(postgres, redis)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["chats", "nodes", "idle"]))
