"""What must not grow: a start with unfinished runs, a turn in a long session, a stalled watcher.

.venv/bin/python -m bench.scale
"""

import asyncio
import re
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.fakes.model import Reply
from tests.support.api import ADMIN_TOKEN, at, eventually
from tests.support.world import World


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def resident_mib(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


async def seconds_to_work(world, *, send):
    """From starting the real command until the model gets its first request."""
    world.model.requests.clear()
    began = time.monotonic()
    command = [Path(sys.executable).with_name("sayso"), "serve", "--config", world.config]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
    if send:
        await eventually(world.api.is_ready)
        await world.api.chat("hi")
    await eventually(lambda: world.model.requests)
    seconds = time.monotonic() - began
    process.terminate()
    await process.wait()
    return seconds


async def restart(world):
    await world.spawn()
    await world.stop()
    clean = statistics.median([await seconds_to_work(world, send=True) for _ in range(5)])
    api = await world.spawn()
    world.model.on("wait", Reply("done", before=asyncio.Event()))
    for _ in range(10):
        await asyncio.gather(*(api.submit("wait") for _ in range(100)))
    await world.stop()
    loaded = statistics.median([await seconds_to_work(world, send=False) for _ in range(5)])
    print(
        f"Start to work: {clean:.2f} s clean, {loaded:.2f} s with 1,000 unfinished runs "
        f"({loaded / clean:.2f}x)"
    )


async def long_session(world):
    api, costs = await world.spawn(), []
    run, turns = await api.chat("hello"), 1
    for entries in (1000, 10_000):
        for _ in range(turns, turns := entries // 2):
            await api.chat("hello", run)
            world.model.requests.clear()
        before = cpu_seconds(world.process.pid)
        for _ in range(100):
            await api.chat("hello", run)
        costs.append((cpu_seconds(world.process.pid) - before) * 10)
    short, long = costs
    print(
        f"CPU a turn: {short:.1f} ms at 1,000 entries, {long:.1f} ms at 10,000 "
        f"({long / short:.2f}x)"
    )


async def stalled_watcher(world):
    api = await world.spawn(models={"default": world.model.settings | {"context_tokens": 8000}})
    world.model.on("go", " ".join(["x" * 99] * 1000))
    run = await api.chat("go")

    async def growth():
        before = resident_mib(world.process.pid)
        for _ in range(100):
            await api.chat("go", run)
            await api.chat("forget", run, replacesTurnId=run["turnId"])
        return resident_mib(world.process.pid) - before

    await growth()  # Caches fill.
    alone = await growth()
    with socket.create_connection(("127.0.0.1", world.port)) as watcher:
        request = f"GET {at(run, 'sse/connect')} HTTP/1.1\r\nHost: x\r\n"
        watcher.sendall(f"{request}Authorization: Bearer {ADMIN_TOKEN}\r\n\r\n".encode())
        watched = await growth()
    print(
        f"Memory over 100 answers of 100 KB: {alone:+.1f} MiB alone, "
        f"{watched:+.1f} MiB with a watcher that reads nothing"
    )


async def main():
    for measure in (restart, long_session, stalled_watcher):
        with tempfile.TemporaryDirectory() as folder:
            async with World(Path(folder)) as world:
                await measure(world)


if __name__ == "__main__":
    asyncio.run(main())
