"""The cost of checkpoints, private copies, apply and undo: `python -m bench.workspaces [FILES]`.

It needs bubblewrap and git. The calls go through the real `sayso serve`, over HTTP.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from sayso.adapters.tools.confinement import Protected
from sayso.adapters.workspaces import snapshots
from sayso.adapters.workspaces.store import SnapshotStore
from sayso.runtime.core.workspaces import NamedWorkspace, Workspaces
from tests.fakes.model import call
from tests.support.projects import ALLOW_CONTAINED, APPLY, Kitchen, git
from tests.support.world import World

ROUNDS = 9


def fill(folder, files):
    for number in range(files):
        (inner := folder / f"package{number // 1000}/module{number // 50}").mkdir(
            parents=True, exist_ok=True
        )
        (inner / f"file{number}.py").write_text(f"VALUE = {number}\n" * 200)
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Add many files")


def median_ms(job):
    times = []
    for number in range(ROUNDS):
        began = time.perf_counter()
        job(number)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def compare_with_git(folder, real):
    named = {"real": NamedWorkspace(name="real", path=real)}
    area = Workspaces(folder / "alone", named).area("bench", "real")

    def checkpoint(number):
        (real / "menu.txt").write_text(f"dish {number}\n")
        with SnapshotStore.open(area.snapshots) as store:
            snapshots.take(store, area, Protected())

    checkpoint(-1)
    status, ours = median_ms(lambda _: git(real, "status", "--short")), median_ms(checkpoint)
    git(real, "checkout", "-q", "menu.txt")
    print(f"git status: {status:.0f} ms. A checkpoint after one change: {ours:.0f} ms")


async def timed(kitchen, label, work):
    """Print how long the work takes, and how long other requests wait meanwhile."""
    began, slowest, task = time.perf_counter(), 0, asyncio.create_task(work)
    while not (await asyncio.wait([task], timeout=0.02))[0]:
        asked = time.perf_counter()
        await kitchen.api.is_ready()
        slowest = max(slowest, time.perf_counter() - asked)
    run = task.result()
    assert run["status"] in ("COMPLETED", "PAUSED"), run
    print(f"{label} | {time.perf_counter() - began:.2f} | {slowest * 1000:.0f}")
    return run


def edit(number):
    return call("edit_file", path="menu.txt", old=f"dish {number}\n", new="soup\n")


async def main(folder, files):
    async with World(folder) as world:
        kitchen = Kitchen(world)
        await asyncio.to_thread(fill, kitchen.real, files)
        await asyncio.to_thread(compare_with_git, folder, kitchen.real)
        print(f"{files:,} files | Seconds | Slowest other request, ms")
        await kitchen.open("shared", spawn=True, guard=[ALLOW_CONTAINED])
        run = await timed(kitchen, "Shared: small talk", kitchen.do())
        await timed(kitchen, "Shared: the first edit", kitchen.do(edit(2), session=run))
        await timed(kitchen, "Shared: a later edit", kitchen.do(edit(3), session=run))
        await timed(kitchen, "Shared: undo", kitchen.undo(run))
        await world.stop()

        await kitchen.open("copy", spawn=True)
        run = await timed(kitchen, "Copy: the first edit", kitchen.do(edit(5)))
        await timed(kitchen, "Copy: a later edit", kitchen.do(edit(6), session=run))
        run = await timed(kitchen, "Copy: the card", kitchen.do(APPLY, session=run))
        await timed(kitchen, "Copy: the approved apply", kitchen.approve(run))
        assert kitchen.read("menu.txt").count("soup") == 3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name).resolve(), int(sys.argv[1]) if sys.argv[1:] else 30_000))
