"""What the command line offers apart from its commands' own work."""

import json
import subprocess
import sys
from importlib.metadata import version

from typer.testing import CliRunner

from sayso.cli import app
from tests.fakes import mcp


def test_help_imports_no_sdk():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    code += "from sayso.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert "doctor" in done.stdout
    imported = {name.partition(".")[0] for name in done.stderr.split()}
    heavy = "aiogram aiohttp anthropic discord mcp nio openai pydantic quart slack_sdk sqlalchemy"
    assert "typer" in imported and not imported & set(heavy.split())


def test_it_runs_as_a_module_and_cuts_no_summary_short():
    done = subprocess.run([sys.executable, "-m", "sayso", "-h"], capture_output=True, text=True)
    assert "doctor" in done.stdout and "...\n" not in done.stdout.partition("Commands:")[2]


def test_version_and_completion():
    assert CliRunner().invoke(app, ["--version"]).output == f"sayso {version('sayso')}\n"
    shell = {"_SAYSO_COMPLETE": "complete_bash", "COMP_WORDS": "sayso doc", "COMP_CWORD": "1"}
    assert CliRunner().invoke(app, env=shell, prog_name="sayso").output == "doctor\n"


async def test_every_listing_speaks_json(world):
    desk = {"command": sys.executable, "args": ["-IS", mcp.__file__]}
    await world.start()
    await world.command("token", "create", "ada")
    world.configure(mcp={"desk": desk, "old": {"enabled": False}})
    listed = {}
    for line in ("token list", "people list", "grants list", "pair", "audit show", "mcp list"):
        status, output = await world.command(*line.split(), "--json")
        assert status == 0, output
        listed[line] = json.loads(output)
    assert listed["grants list"] == listed["pair"] == []
    assert all("ada" in str(listed[line]) for line in ("token list", "people list", "audit show"))
    desk, old = listed["mcp list"]
    assert desk["tools"] and desk["problem"] is None and old == {"name": "old", "enabled": False}
