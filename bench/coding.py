"""Times a turn of each real coding agent: `python -m bench.coding`, after `make node-packages`."""

import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from bench.scale import resident_mib
from tests.fakes.inference import FakeInference
from tests.support.api import eventually
from tests.support.coding import Coder, real
from tests.support.world import World

TURNS = 5


def proportional_mib(process: psutil.Process) -> float:
    try:
        return process.memory_full_info().pss / 2**20
    except psutil.NoSuchProcess:
        return 0


async def measure(name: str, folder: Path) -> None:
    async with World(folder) as world, FakeInference() as model:
        coder = await Coder(world).start(real(name, model, world))
        await world.api.chat("hi")
        before = resident_mib(os.getpid())
        model.script(waiting := asyncio.Event(), "Ready.")
        run = await coder.submit("Get ready.")
        await eventually(lambda: model.turns, 120)
        memory = sum(map(proportional_mib, psutil.Process().children(recursive=True)))
        waiting.set()
        await world.api.reaches(run, "COMPLETED")
        times, cpu = [], time.process_time()
        for _ in range(TURNS):
            began = time.monotonic()
            assert (await coder.say("Anything new?", run))["status"] == "COMPLETED"
            times.append(time.monotonic() - began)
        cpu = (time.process_time() - cpu) / TURNS
        print(
            f"{name}: {statistics.median(times):.1f} s a turn, {cpu * 1000:.0f} ms of the "
            f"gateway's CPU, {memory:.0f} MiB while it runs, and the gateway grew by "
            f"{resident_mib(os.getpid()) - before:.0f} MiB"
        )


if __name__ == "__main__":
    for agent in ("claude", "codex"):
        with tempfile.TemporaryDirectory() as place:
            uvloop.run(measure(agent, Path(place).resolve()))
