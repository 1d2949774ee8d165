"""A shell tool in a workspace of a test's own, without a gateway around it."""

import shutil
from dataclasses import replace

import pytest

from sayso import config
from sayso.adapters.tools.sandbox.bubblewrap import Bubblewrap
from sayso.adapters.tools.sandbox.nono import Nono
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Person
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.wiring import shell as wiring
from sayso.wiring.workspaces import build_workspaces
from tests.support.world import toml

needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
BUBBLEWRAP = pytest.param(Bubblewrap, marks=[needs_bwrap, pytest.mark.extended])
confined = pytest.mark.parametrize("back_end", [BUBBLEWRAP, Nono])
confined_or_not = pytest.mark.parametrize("back_end", [None, BUBBLEWRAP, Nono])
only_bubblewrap = pytest.mark.parametrize("back_end", [BUBBLEWRAP])
only_nono = pytest.mark.parametrize("back_end", [Nono])
ANN = Person("slack", "U1", "Ann Lee")


class Bench:
    """The shell of a gateway whose workspace `shop` is `folder`. None is an own folder."""

    def __init__(self, home, back_end, folder=None, *, workspace=(), shell=(), **more):
        table = {"data_dir": "data", "shell": {"sandbox": "auto" if back_end else "off"}} | more
        table["shell"] |= dict(shell)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            table.setdefault("workspaces", {})["shop"] = {"path": str(folder)} | dict(workspace)
        home.mkdir(exist_ok=True)
        (file := home / "sayso.toml").write_text(
            "".join(f"{key} = {toml(value)}\n" for key, value in table.items())
        )
        settings = config.load(file, {})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wiring, "working_back_end", lambda: back_end or Nono)
            self.tool, _ = wiring.build_shell(settings)
        self.tool.secrets = Secrets(settings.secrets)
        self._workspaces, self._name = build_workspaces(settings), folder and "shop"
        self.enter("first")

    def enter(self, conversation):
        self.area = self._workspaces.area(conversation, self._name)
        mask = self.tool.secrets.mask
        self.context = ToolContext("s", 1, ANN, self.area.path, mask, area=self.area)

    def describe(self, command="true", **arguments):
        return self.tool.describe_call({"command": command} | arguments, self.context)

    async def run(self, command, *, contained=False, **arguments):
        context = replace(self.context, contained=contained)
        return await self.tool.run({"command": command} | arguments, context)

    async def failure(self, command, **options):
        with pytest.raises(ToolError) as raised:
            await self.run(command, **options)
        return str(raised.value)

    async def succeeding(self, attempts, **options):
        """Which of these commands succeed."""
        tries = "".join(f"({one}) >/dev/null 2>&1 && echo {n}\n" for n, one in enumerate(attempts))
        *numbers, end = (await self.run(f"{tries}echo end", **options)).split()
        assert end == "end"
        return [attempts[int(number)] for number in numbers]

    async def set_up(self):
        await self.tool.run_setup(self.area, self.context)
