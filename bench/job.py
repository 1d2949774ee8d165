"""The cost of a long job: how much of its prompts can be cached, and how its steps' CPU grows.

    .venv/bin/python -m bench.job [cache] [approvals] [search]

Linux only. It runs the real `sayso serve` with default limits, against a scripted model.
"""

import asyncio
import contextlib
import itertools
import sys
import tempfile
import time
from pathlib import Path

from bench.scale import cpu_seconds
from tests.fakes.model import Reply, call, texts
from tests.support.api import eventually
from tests.support.caching import may_call, repeated_share
from tests.support.world import World

CALLS, RESULT_BYTES = 40, 14_000
WINDOWS = (1_000_000, 200_000, 128_000, 64_000, 32_768)
APPROVALS, BLOCK = 900, 100
FILES, FILE_LINES = 30_000, 200
SUMMARY = "What was done so far. " * 90


@contextlib.asynccontextmanager
async def fresh_world():
    with tempfile.TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            (project := world.folder / "project").mkdir()
            world.configure(workspaces={"project": {"path": str(project)}})
            yield world, project


async def cached_share(window, *, in_one_run):
    async with fresh_world() as (world, project):
        for number in range(CALLS):
            line = f"Line of file {number:02}, and some words.\n"
            (project / f"{number}.txt").write_text(line * (RESULT_BYTES // len(line)))
        reads = (call("read_file", path=f"{number}.txt") for number in range(CALLS))

        def reply(request):
            if not may_call(request):
                return Reply(SUMMARY)
            has_result = request["messages"][-1]["role"] == "tool"
            return Reply("Done.") if has_result and not in_one_run else next(reads, Reply("Done."))

        world.model.intercept = reply
        model = world.model.settings | {"context_tokens": window}
        api, run = await world.spawn(models={"default": model}), "new"
        for _ in range(1 if in_one_run else CALLS):
            run = await api.chat("Read on.", run, workspace="project")
            assert (run["content"], run["notices"]) == ("Done.", []), run
        requests = world.model.requests
        return f"{repeated_share(requests):.1%} ({sum(not may_call(r) for r in requests)})"


async def cache():
    print(f"Repeated prompt bytes (summaries) over {CALLS} results of {RESULT_BYTES:,} bytes")
    print("Window | In one run | One in each turn")
    for window in WINDOWS:
        shares = [await cached_share(window, in_one_run=one) for one in (True, False)]
        print(f"{window:,}", *shares, sep=" | ")


async def cpu_per_approval(*, in_one_run):
    """The gateway's milliseconds of CPU for an approved write, in each block of approvals."""
    async with fresh_world() as (world, _):
        numbers = itertools.count()

        def reply(request):
            world.model.requests.clear()
            if not may_call(request):
                return Reply(SUMMARY)
            if request["messages"][-1]["role"] == "tool" and not in_one_run:
                return Reply("Done.")
            return call("write_file", path="count.txt", content=str(next(numbers)))

        async def settled(run):
            async def has_moved_on():
                now = await api.run(run)
                return now if now["status"] in ("PAUSED", "COMPLETED", "FAILED") else None

            await asyncio.sleep(0.02)  # Polling would add to the gateway's CPU.
            return await eventually(has_moved_on)

        world.model.intercept = reply
        api = await world.spawn(limits={"messages_per_minute": "off"})
        await api.data("PUT", "/api/v1/agents/1", {"maxIterations": 1000})
        run, marks = await api.chat("Count."), []
        for number in range(APPROVALS):
            if number % BLOCK == 0:
                marks.append(cpu_seconds(world.process.pid))
            assert await api.decide(run) == 200
            run = await settled(run)
            if not in_one_run:
                run = await api.chat("Count.", run)
        marks.append(cpu_seconds(world.process.pid))
        return [(after - before) * 1000 / BLOCK for before, after in itertools.pairwise(marks)]


async def approvals():
    print(f"CPU for an approved step, ms, in blocks of {BLOCK}")
    for title, in_one_run in (("In one run", True), ("In one session", False)):
        blocks = await cpu_per_approval(in_one_run=in_one_run)
        print(title, *(f"{block:.1f}" for block in blocks), sep=" | ")


async def search():
    async with fresh_world() as (world, project):
        text = "def total(items):\n    return sum(item.price for item in items)\n" * (
            FILE_LINES // 2
        )
        for number in range(FILES):
            (folder := project / f"package{number // 1000}/module{number // 50}").mkdir(
                parents=True, exist_ok=True
            )
            (folder / f"file{number}.py").write_text(f"{text}# number {number}.\n")
        (project / ".gitignore").write_text("*.pyc\nbuild/\n.venv/\n")
        api = await world.spawn()
        await api.chat("Warm up.")
        print(f"search_files in {FILES:,} files of {FILES * len(text) // 10**6} MB")
        print("Arguments | Seconds | Slowest other request, ms | First line")
        for arguments in (
            {"pattern": r"number 29999\."},
            {"pattern": "price"},
            {"pattern": "number", "glob": "file123.py"},
            {"pattern": r"^(.|\w|\s)*\1\d{9}"},
        ):
            world.model.on("Search.", call("search_files", **arguments), "Done.")
            began, slowest = time.monotonic(), 0
            job = asyncio.create_task(api.chat("Search.", workspace="project"))
            while not (await asyncio.wait([job], timeout=0.05))[0]:
                asked = time.monotonic()
                await api.is_ready()
                slowest = max(slowest, time.monotonic() - asked)
            first = texts(world.model.requests[-1], "tool")[0].partition("\n")[0][:70]
            print(
                arguments,
                f"{time.monotonic() - began:.1f}",
                f"{slowest * 1000:.0f}",
                first,
                sep=" | ",
            )


async def main(names):
    parts = {part.__name__: part for part in (cache, approvals, search)}
    for name in names or parts:
        await parts[name]()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
