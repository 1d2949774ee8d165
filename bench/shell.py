"""Times an empty command in each sandbox: `python -m bench.shell`. It needs bubblewrap and git."""

import asyncio
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import uvloop

from sayso.adapters.tools.sandbox.nono import Nono
from sayso.adapters.tools.shell import Shell
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.tool import Tool, ToolContext
from tests.fakes.model import call
from tests.support.world import World, allow

CALLS, FOLDERS, FILES_PER_FOLDER = 51, 300, 100


async def report(label: str, shell: Tool, area: WorkArea) -> None:
    context, times = ToolContext("bench", 1, OPERATOR, area.path, area=area), []
    for _ in range(CALLS):
        began = time.perf_counter()
        await shell.run({"command": "true"}, replace(context, contained=True))
        times.append(time.perf_counter() - began)
    print(f"{label}: {statistics.median(times) * 1000:.0f} ms")


def make_repository(folder: Path) -> None:
    subprocess.run(["git", "init", "-q", folder], check=True)
    for number in range(FOLDERS):
        (inner := folder / str(number)).mkdir()
        for name in range(FILES_PER_FOLDER):
            (inner / str(name)).touch()


async def main(folder: Path) -> None:
    await asyncio.to_thread(make_repository, folder / "large")
    async with World(folder) as world:
        workspaces = {"large": {"path": "large"}}
        api = await world.start(shell={}, guard=[allow("shell")], workspaces=workspaces)
        shell, area = world.engine.config.tools["shell"], world.engine.config.workspaces.area
        await report("bubblewrap", shell, area("own", None))
        await report("bubblewrap, in a shared repository", shell, area("own", "large"))
        await report(Nono.name, Shell(Nono(), env={}), area("own", None))
        world.model.on("serve", call("shell", command="sleep 600", background=True), "Started.")
        await api.chat("serve")
        [process] = world.engine.node.processes.running.values()
        await report("bubblewrap, beside a background command", shell, process.area)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(main(Path(name).resolve()))
