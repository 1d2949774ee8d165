"""What PostgreSQL costs beside SQLite, and how it bears distance, more nodes and a locked row.

.venv/bin/python -m bench.nodes [sqlite] [delay] [workers] [locked] [nodes] [idle] [--rounds N]
"""

import argparse
import asyncio
import contextlib
import itertools
import re
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psycopg

from bench import delay
from bench.scale import cpu_seconds
from bench.stage import Model, Telegram
from tests.fakes.model import Reply
from tests.support import servers
from tests.support.api import Api, at, eventually
from tests.support.process import Process
from tests.support.world import World

CHATS, TURNS = 100, 5
SLOW_MODEL_SECONDS, WORKERS, LOCK_SECONDS = 1, 20, 30
WARM_SECONDS, COUNTED_SECONDS = 6, 20
ANSWER = "One word after another, for fifty pieces or so. " * 5
NUMBERS = itertools.count()
PARTS = ["sqlite", "delay", "workers", "locked", "nodes", "idle"]


@dataclass
class Side:
    """One installation. Without `postgres`, it runs on SQLite."""

    postgres: servers.Postgres | None = None
    redis: servers.Redis | None = None
    nodes: int = 1
    delay_ms: float | None = None  # With a number, the nodes reach the database through a proxy.
    limits: dict = field(default_factory=dict)


@contextlib.asynccontextmanager
async def installation(side, *, chat):
    """Gives the world, and each node's process and API."""
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        world = World(folder, url := side.postgres and side.postgres.database())
        if chat:
            world.model = Model()
        await stack.enter_async_context(world)
        if chat:
            world.platforms.append(im := await stack.enter_async_context(Telegram()))
            world.channels["telegram"] = im.settings | {"admins": [im.user(1)], "allow": ["*"]}
        if side.postgres:
            world.configure(redis_url=side.redis.url(next(NUMBERS) % 16), cluster={})
        if side.delay_ms is not None:
            port = stack.enter_context(delay.proxy(side.postgres.port, side.delay_ms))
            world.configure(database_url=url.replace(f":{side.postgres.port}/", f":{port}/"))
        unlimited = {"messages_per_minute": "off", "daily_tokens_per_user": 10**9}
        world.configure(server={"port": 0}, limits=unlimited | side.limits)
        processes = [Process(world.folder, "serve") for _ in range(side.nodes)]
        try:
            yield world, processes, [await reach(world, process) for process in processes]
        finally:
            await asyncio.gather(*(process.kill() for process in processes))


async def reach(world, process):
    def link():
        assert process.alive, process.output
        return re.search(r"ready at (http://[\d.:]+\d)", process.output)

    api = Api(world.api.http, (await eventually(link, 120))[1])
    await eventually(api.is_ready)
    return api


def statements(postgres):
    """Since the last call."""
    counted = "SELECT sum(calls) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_%'"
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


def lock_waits(postgres):
    """How many waits of over 1 ms the server has logged so far, and their milliseconds in all."""
    waits = re.findall(r"acquired .* after ([\d.]+) ms", (postgres.folder / "log").read_text())
    return len(waits), sum(map(float, waits))


async def measured(world, processes, postgres, chat):
    """A round of `CHATS` chats at once."""
    if postgres:
        statements(postgres)
        server, waits = server_cpu(postgres), lock_waits(postgres)
    cpu, began = sum(cpu_seconds(p.pid) for p in processes), time.monotonic()
    turns = sum(await asyncio.gather(*(chat(next(NUMBERS)) for _ in range(CHATS))))
    seconds = time.monotonic() - began
    world.model.requests.clear()
    found = {
        "turns a second": turns / seconds,
        "ms of the nodes' CPU": (sum(cpu_seconds(p.pid) for p in processes) - cpu) * 1000 / turns,
    }
    if postgres:
        spent = sum(now - server.get(pid, 0) for pid, now in server_cpu(postgres).items())
        found["ms of PostgreSQL's CPU"] = spent * 1000 / turns
        found["statements"] = statements(postgres) / turns
        found["lock waits"] = (lock_waits(postgres)[0] - waits[0]) / turns
        found["ms of lock waits"] = (lock_waits(postgres)[1] - waits[1]) / turns
    return found


def in_telegram(world, _):
    [im] = world.platforms

    async def chat(number):
        for _ in range(TURNS):
            await im.turn(1000 + number)
        return TURNS

    return chat


def over_http(world, apis):
    """Each turn goes to the next node, as a load balancer would send it."""
    world.model.on("go", ANSWER)
    balancer = itertools.cycle(apis)

    async def chat(_):
        run = "new"
        for _ in range(TURNS):
            run = await next(balancer).chat("go", run)
            assert run["status"] == "COMPLETED", run
        return TURNS

    return chat


async def with_a_slow_model(side):
    """The turns a second while there is always more work than workers. Any node may take a turn."""
    async with installation(side, chat=False) as (world, _, apis):
        world.model.on("go", Reply("one two", pace=SLOW_MODEL_SECONDS / 2))
        balancer, finished = itertools.cycle(apis), []

        async def client(number):
            await asyncio.sleep(number * 2 / clients)
            while True:
                api = next(balancer)
                await api.frames(at(await api.submit("go"), "sse/connect"))
                finished.append(time.monotonic())

        clients = side.nodes * WORKERS * 3 // 2
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client(number)) for number in range(clients)]
            await asyncio.sleep(WARM_SECONDS + COUNTED_SECONDS)
            for task in tasks:
                task.cancel()
        since = time.monotonic() - COUNTED_SECONDS
        return sum(end > since for end in finished) / COUNTED_SECONDS


async def compare(title, traffic, sides, rounds):
    """The two sides take turns, so that changes in the machine's speed fall on both."""
    async with contextlib.AsyncExitStack() as stack:
        results, arguments = {name: [] for name in sides}, {}
        for name, side in sides.items():
            installed = installation(side, chat=traffic is in_telegram)
            world, processes, apis = await stack.enter_async_context(installed)
            arguments[name] = world, processes, side.postgres, traffic(world, apis)
        for _ in range(1 + rounds):
            for name in sides:
                results[name].append(await measured(*arguments[name]))
    (first, base), (second, other) = ((name, found[1:]) for name, found in results.items())
    print(f"{title}: {first}, then {second}")
    for figure in other[0]:
        line = f"  {figure}: "
        values = [[one[figure] for one in side] for side in (base, other) if figure in side[0]]
        line += ", ".join(f"{statistics.median(side):.2f}" for side in values)
        if len(values) == 2 and all(values[0]):
            ratios = sorted(b / a for a, b in zip(*values, strict=True))
            line += f": {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(line, flush=True)


async def locked_row(side):
    """One chat's session is locked from outside, and that chat gets a message every second."""
    async with installation(side, chat=True) as (world, _, [api]):
        [im], stuck = world.platforms, []
        await im.turn(2)
        [[session]] = world.rows("SELECT id FROM sessions")

        async def throughput(seconds):
            async def chat(end):
                turns = 0
                while time.monotonic() < end:
                    turns += await in_telegram(world, None)(next(NUMBERS))
                return turns

            began = time.monotonic()
            turns = sum(await asyncio.gather(*(chat(began + seconds) for _ in range(CHATS))))
            return turns / (time.monotonic() - began)

        async def write_to_the_locked_chat():
            for _ in range(LOCK_SECONDS):
                stuck.append(asyncio.create_task(im.turn(2)))
                await asyncio.sleep(1)

        await throughput(3)
        before = await throughput(LOCK_SECONDS / 2)
        with psycopg.connect(world.database_url) as holder:
            holder.execute("SELECT FROM sessions WHERE id = %s FOR UPDATE", (session,))
            during, _ = await asyncio.gather(throughput(LOCK_SECONDS), write_to_the_locked_chat())
            health = (await api.data("GET", "/readyz"))["locks"]
        await asyncio.gather(*stuck)
        free = (before + await throughput(LOCK_SECONDS / 2)) / 2
    print(f"Other chats' turns a second: {free:.1f}, then {during:.1f} beside a locked row")
    print(f"  {during / free:.2f}x. Its {len(stuck)} messages were answered afterwards.")
    print(f"  /readyz said: {health}", flush=True)


async def idle(side):
    async with installation(side, chat=True):
        await asyncio.sleep(3)
        statements(side.postgres)
        await asyncio.sleep(20)
        rate = statements(side.postgres) / 20
        print(f"An idle node with a channel: {rate:.1f} statements a second")


async def main(parts, rounds):
    # The server logs a lock wait once it has lasted for `deadlock_timeout`.
    counting = ("shared_preload_libraries=pg_stat_statements", "log_lock_waits=on")
    counting += ("deadlock_timeout=1ms", "max_connections=120")
    with servers.Postgres(*counting) as postgres, servers.Redis() as redis:
        servers.query(postgres.url(), "CREATE EXTENSION pg_stat_statements")

        def side(**options):
            return Side(postgres, redis, **options)

        if "sqlite" in parts:
            sides = {"SQLite": Side(), "PostgreSQL": side()}
            await compare("One node, in Telegram", in_telegram, sides, rounds)
        if "delay" in parts:
            sides = {"no delay": side(delay_ms=0), "2 ms": side(delay_ms=2)}
            await compare("One node, through a proxy", in_telegram, sides, rounds)
        if "workers" in parts:
            few = {"max_concurrent_runs": WORKERS}
            one, four = [await with_a_slow_model(side(nodes=n, limits=few)) for n in (1, 4)]
            print(f"{WORKERS} workers a node, and a slow model: one node, then four")
            print(f"  turns a second: {one:.2f}, {four:.2f}: {four / one:.2f}x", flush=True)
        if "locked" in parts:
            await locked_row(side())
        if "nodes" in parts:
            sides = {"one node": side(), "four": side(nodes=4)}
            await compare("Over HTTP", over_http, sides, rounds)
        if "idle" in parts:
            await idle(side())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=11)
    given = parser.parse_args()
    asyncio.run(main(given.parts or PARTS, given.rounds))
