"""A small git project, and a gateway whose agent works on it in a real sandbox."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.fakes.model import call, texts
from tests.support.api import at, eventually

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
REAL_WORK = [pytest.mark.extended, needs_git, needs_bwrap]
TOOLS = (Path(__file__).parents[2] / ".tools").resolve()  # `make` installs pip and uv there.

FILES = {
    "menu.txt": "".join(f"dish {number}\n" for number in range(1, 13)),
    "docs/guide.md": "Cook slowly.\n",
    ".gitignore": ".env\nbuild/\n",
}
APPLY = call("apply_changes", summary="A better menu.")
FIX = call("edit_file", path="menu.txt", old="dish 2\n", new="soup\n")
ALLOW_CONTAINED = {"tool": "*", "contained": True, "action": "allow"}
_numbers = itertools.count(1)


def sh(command, **more):
    return call("shell", command=command, **more)


def git(folder, *words):
    who = ["-c", "user.name=Cook", "-c", "user.email=cook@example.org"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.check_output(["git", *who, *words], cwd=folder, text=True, env=env)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def tree(folder):
    """Every path with its mode and its content, apart from the top-level `.git`."""
    found = {}
    for parent, folders, files in os.walk(folder):
        if parent == str(folder) and ".git" in folders:
            folders.remove(".git")
        for path in (folder / parent / name for name in (*folders, *files)):
            content = None
            if path.is_symlink():
                content = str(path.readlink())
            elif path.is_file():
                content = path.read_bytes()
            found[str(path.relative_to(folder))] = path.lstat().st_mode, content
    return found


class Kitchen:
    """The project, as the workspace `kitchen` of the first agent."""

    def __init__(self, world, *, repository=True):
        self.world, self.api, self.real = world, world.api, world.folder / "kitchen"
        write(self.real, FILES | {".env": "OVEN_KEY=hidden-in-the-real-folder\n"})
        (self.real / ".env").chmod(0o600)
        if repository:
            git(self.real, "init", "-q", "-b", "main")
            git(self.real, "add", ".")
            git(self.real, "commit", "-qm", "Open the kitchen")

    async def open(self, mode="copy", *, spawn=False, workspace=None, **settings):
        entry = {"path": str(self.real), "mode": mode} | (workspace or {})
        start = self.world.spawn if spawn else self.world.start
        await start(**({"shell": {}, "workspaces": {"kitchen": entry}} | settings))
        await self.api.data("PUT", "/api/v1/agents/1", {"workspace": "kitchen"})
        return self

    def script(self, *calls):
        """Return a message to which the model answers with these calls, one after another."""
        self.world.model.on(message := f"job {next(_numbers)}", *calls, "done")
        return message

    async def do(self, *calls, session="new", api=None, **more):
        return await (api or self.api).chat(self.script(*calls), session, **more)

    async def approve(self, run, **body):
        """Approve a run's card, and return the run when it has ended or has another card."""
        assert await self.api.decide(run, **body) == 200
        return await self.settled(run)

    async def settled(self, run):
        async def moved_on():
            now = await self.api.run(run)
            is_same_card = now["approvalId"] and now["approvalId"] == run["approvalId"]
            return not (now["status"] in ("QUEUED", "RUNNING") or is_same_card) and now

        return await eventually(moved_on)

    async def card(self, run):
        assert run["status"] == "PAUSED", (run, self.results())
        return next(c for c in await self.api.pending() if c["approvalId"] == run["approvalId"])

    async def diff(self, run):
        return await self.api.data("GET", at(run, "diff"))

    async def undo(self, run):
        return await self.api.data("POST", at(run, "undo"))

    def results(self):
        """The results of calls, as the model last saw them."""
        return texts(self.world.model.requests[-1], "tool")

    def read(self, name):
        return (self.real / name).read_text()

    def copies(self):
        return sorted(path.parent for path in self.world.data.glob("workspaces/*.copies/*/docs"))
