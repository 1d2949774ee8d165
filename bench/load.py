"""Far more than most will ask: many chats, streams, messages and turns, a huge answer, a flood.

.venv/bin/python -m bench.load [chats] [web] [flood] [answer] [streams] [stored] [turns]
"""

import asyncio
import contextlib
import itertools
import re
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import aiohttp

from bench.contenders import sayso
from bench.scale import cpu_seconds, resident_mib
from bench.stage import started
from sayso.adapters.store import database
from sayso.runtime.core.values import new_id
from tests.support.api import at
from tests.support.world import World


@contextlib.contextmanager
def cost(pid, label, count=1):
    began, cpu, memory = time.monotonic(), cpu_seconds(pid), resident_mib(pid)
    yield
    print(
        f"{label}: {time.monotonic() - began:.1f} s, "
        f"{(cpu_seconds(pid) - cpu) * 1000 / count:,.1f} ms of CPU each, "
        f"{resident_mib(pid) - memory:+.1f} MiB",
        flush=True,
    )


@contextlib.asynccontextmanager
async def over_http():
    with tempfile.TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            await world.spawn(limits={"messages_per_minute": "off"})
            yield world


async def chats():
    """Each chat sends one message, all at the same moment."""
    people = itertools.count(1)
    async with started(sayso) as (pid, telegram, _):
        await telegram.turn(0)
        for size in (100, 1000, 10_000):
            with cost(pid, f"{size:,} chats at once", size):
                await asyncio.gather(*(telegram.turn(next(people)) for _ in range(size)))


async def web():
    async with started(sayso) as (pid, telegram, _), aiohttp.ClientSession() as http:
        await telegram.turn(0)
        url = re.search(r"http://[\d.:]+", Path(f"/proc/{pid}/cwd/log").read_text())[0]
        with cost(pid, "The first HTTP request"):
            await http.get(f"{url}/healthz", raise_for_status=True)


async def flood():
    async with started(sayso) as (_, telegram, _):

        async def quiet(label):
            times, end = [], time.monotonic() + 10
            while time.monotonic() < end:
                times.append(await telegram.turn(1 + len(times) % 10) * 1000)
                await asyncio.sleep(0.05)
            middle = statistics.median(times)
            print(f"A quiet chat, {label}: {middle:.0f} ms, and {max(times):.0f} at worst")

        async def flooding(rate):
            began = time.monotonic()
            for number in itertools.count():
                await telegram.say(telegram.user(rate), "again no0x")
                await asyncio.sleep(began + number / rate - time.monotonic())

        await telegram.turn(0)
        await quiet("alone")
        for rate in (50, 200, 1000):
            noise = asyncio.create_task(flooding(rate))
            await quiet(f"beside one that sends {rate:,} messages a second")
            noise.cancel()


async def answer():
    paragraph = f"Some **bold** words, `code` and a [link](https://example.com). {'word ' * 87}\n\n"
    async with started(sayso) as (pid, telegram, model):
        await telegram.turn(0)
        for size in (100, 1000):
            model.answer = paragraph * 2 * size
            with cost(pid, f"An answer of {size:,} KB, in words"):
                await telegram.turn(size)


async def streams():
    async with over_http() as world, contextlib.AsyncExitStack() as stack:
        api, pid = world.api, world.process.pid
        runs = [await api.chat("hello") for _ in range(2000)]
        with cost(pid, "200 turns, with no stream open", 200):
            for run in runs[:200]:
                await api.chat("again", run)
        with cost(pid, "Opening 2,000 streams", 2000):
            watches = (api.watch(at(run, "sse/connect")) for run in runs)
            opened = [await stack.enter_async_context(watch) for watch in watches]
        with cost(pid, "A second with them open", 30):
            await asyncio.sleep(30)
        with cost(pid, "200 turns, with them open", 200):
            for run, stream in zip(runs[200:400], opened[200:], strict=False):
                await api.chat("again", run)
                await stream.until("complete")


def multiply(tx, run_id, turns):
    """Copies of one turn with its two messages, fifty to a session."""
    run = tx.runs.get(id=run_id)
    session = tx.sessions.get(id=run.session_id)
    rows = [(t, t.find(session_id=session.id, run_id=run_id)) for t in (tx.entries, tx.events)]
    for number in range(turns):
        if not (turn := number % 50):
            tx.sessions.add(home := replace(session, id=new_id()))
        tx.runs.add(copy := replace(run, id=new_id(), session_id=home.id))
        own = {"session_id": home.id, "run_id": copy.id}
        for table, found in rows:
            table.add(*(replace(row, seq=row.seq + turn * len(found), **own) for row in found))


async def stored():
    async with over_http() as world:
        run = await world.api.chat("hello")
        for label, turns in (("1,000", 500), ("1,000,000", 499_500)):
            await world.stop()
            with database.transaction(world.data / "sayso.db", write=True) as tx:
                multiply(tx, run["runId"], turns)
            began, api = time.monotonic(), await world.spawn()
            size = (world.data / "sayso.db").stat().st_size / 2**20
            print(f"{label} messages: {size:,.0f} MiB, ready in {time.monotonic() - began:.1f} s")
            await api.chat("warm")
            with cost(world.process.pid, "  500 turns", 500):
                for _ in range(500):
                    await api.chat("hello")


async def turns():
    """Fifty turns from each of 2,000 people, a hundred people at a time."""
    people = itertools.count(1)
    async with started(sayso) as (pid, telegram, _):

        async def chat(person):
            for _ in range(50):
                await telegram.turn(person)

        for done in range(5000, 100_001, 5000):
            await asyncio.gather(*(chat(next(people)) for _ in range(100)))
            telegram.calls.clear()
            print(f"After {done:,} turns: {resident_mib(pid):.1f} MiB", flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    parts = {part.__name__: part for part in (chats, web, flood, answer, streams, stored, turns)}
    for name in sys.argv[1:] or parts:
        asyncio.run(parts[name]())
