"""`kill -9` at every commit and at every rename of an apply or an undo.

Whatever the point, the real folder ends up with all of the changes, or with none of them.
"""

import itertools
import shutil

import aiohttp
import pytest

from tests.support.api import at, eventually
from tests.support.projects import ALLOW_CONTAINED, APPLY, REAL_WORK, Kitchen, git, sh, tree

pytestmark = REAL_WORK
WORK = "echo soup >> menu.txt; rm -r docs; ln -s menu.txt docs; mkdir new; echo x > new/file"


async def see_through(world, session, content, **more):
    """Send a message and approve its card, restarting the gateway whenever it dies."""
    body, restarts = {"content": content, "clientMessageId": f"{content}-{world.process.pid}"}, 0
    while True:
        try:
            run = await world.api.data("POST", at(session, "chat"), body | more)
            if run["status"] != "PAUSED":
                return run, restarts
            await world.api.decide(run)
        except (OSError, aiohttp.ClientError):
            await world.process.exited()
            restarts += 1
            await world.spawn()


@pytest.mark.parametrize("doom", ["before", "after", "rename"])
@pytest.mark.parametrize("action", ["apply", "undo"])
async def test_a_kill_at_every_step(world, action, doom):
    kitchen = await Kitchen(world).open(spawn=True)
    shutil.copytree(kitchen.real, pristine := world.folder / "pristine")
    before = tree(kitchen.real)
    for number in itertools.count():
        shutil.rmtree(kitchen.real)
        shutil.copytree(pristine, kitchen.real)
        session = await kitchen.do(sh(f"{WORK}; git add -A; git commit -qm Work"))
        message, more = kitchen.script(APPLY), {}
        if action == "undo":
            await see_through(world, session, message)
            message, more = f"/undo {number}", {"command": "undo"}
        await world.process.terminate()
        await world.spawn(doom=(number + 1 if doom == "rename" else message, doom))
        run, restarts = await see_through(world, session, message, **more)

        assert run["status"] == "COMPLETED", run
        if action == "apply":
            [branch] = git(kitchen.real, "branch", "--list", "sayso/*").split()
            git(kitchen.real, "add", "-A")
            assert git(kitchen.real, "diff", branch) == "" and "Applied" in kitchen.results()[-1]
        else:
            assert tree(kitchen.real) == before
        if not restarts:
            break
        await world.process.terminate()
        await world.spawn()
    assert number >= 5


@pytest.mark.parametrize("renames", [2, 4])
@pytest.mark.parametrize("mode", ["copy", "shared"])
async def test_a_half_written_folder_is_rolled_back_at_the_next_start(world, mode, renames):
    kitchen = await Kitchen(world).open(mode, spawn=True, guard=[ALLOW_CONTAINED])
    run = await kitchen.do(sh(WORK), *([APPLY] if mode == "copy" else []))
    before = tree(kitchen.real)
    await world.spawn(doom=(renames, "rename"))
    with pytest.raises(aiohttp.ClientError):
        await (kitchen.approve(run) if mode == "copy" else kitchen.undo(run))
    await world.process.exited()
    assert tree(kitchen.real) != before
    world.rows("UPDATE runs SET status = 'CANCELLED' WHERE status = 'RUNNING'")
    await world.spawn()
    await eventually(lambda: not list(kitchen.real.glob(".sayso-*")))
    assert tree(kitchen.real) == before
