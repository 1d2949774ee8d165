"""Tools written in Python, from real files and a real entry point."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import sayso
from sayso.adapters.tools import python
from sayso.adapters.tools.python.function import FunctionTool
from sayso.runtime.core.values import OPERATOR
from tests.fakes.model import Reply, call, texts

CONTEXT = sayso.ToolContext("s", 1, OPERATOR, Path("unused"))
ORDERS = '''
from __future__ import annotations
import datetime
import sayso
from _shop_prices import PRICE

@sayso.tool(read_only=True)
def quote(day: datetime.date, context: sayso.ToolContext, copy: int = 1) -> dict:
    """Quote a price."""
    return {"due": day + datetime.timedelta(1), "total": copy * PRICE, "for": context.person.id}

@sayso.tool
async def refund(order: int) -> None:
    """Refund an order."""
    raise sayso.ToolError(f"Order {order} is closed.")
'''
PLUGIN = (
    'import sayso\n@sayso.tool(read_only=True, name="ping")\ndef f():\n "Ping."\n return "pong"'
)


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


async def test_functions_from_a_folder_and_a_package_pass_the_guard(world):
    for name, text in {
        "tools/email.py": ORDERS,
        "tools/_shop_prices.py": "PRICE = 7",
        "site/shop_plugin.py": PLUGIN,
        "site/shop-1.dist-info/METADATA": "Name: shop\nVersion: 1",
        "site/shop-1.dist-info/entry_points.txt": "[sayso.tools]\nshop = shop_plugin",
    }.items():
        (world.folder / name).parent.mkdir(exist_ok=True)
        (world.folder / name).write_text(text)
    sys.path.append(str(world.folder / "site"))
    api = await world.start(python_tools=["tools"])
    reads = [("quote", {"day": "2027-01-31", "copy": 2}), ("quote", {"day": "soon"}), ("ping", {})]
    world.model.on("go", Reply(calls=reads), call("refund", order=5), "done")
    run = await api.chat("go")
    assert [card["tool"] for card in await api.pending()] == ["refund"]
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    quoted, invalid, pong, refused = texts(request := world.model.requests[-1], "tool")
    assert quoted == '{"due":"2027-02-01","total":14,"for":"web:admin"}'
    assert "Invalid arguments. day:" in invalid and pong == "pong" and "5 is closed" in refused
    spec = next(t["function"] for t in request["tools"] if t["function"]["name"] == "quote")
    assert spec["description"] == "Quote a price." and spec["parameters"]["required"] == ["day"]
    assert list(spec["parameters"]["properties"]) == ["day", "copy"]
    assert "quote" not in world.engine.config.tools.for_tenant("other")


def test_a_broken_file_is_named_with_its_line_and_the_others_load(tmp_path):
    start = "import sayso\n\n@sayso.tool"
    broken = {
        "syntax": ("x = 1\ndef (", "line 2: invalid syntax"),
        "raises": ("import json\n\njson.loads('')", "line 3: JSONDecodeError"),
        "exits": ("raise SystemExit(1)", "line 1: SystemExit"),
        "untyped": (f"{start}\ndef a(x):\n 'A.'", "line 3: a: give the argument x a type"),
        "mute": (f"{start}\ndef b(): ...", "line 3: b: give it a docstring"),
        "starred": (f"{start}\ndef c(*x: int):\n 'C.'", "line 3: c: each argument"),
        "taken": (f"{start}\ndef shell():\n 'D.'", "line 3: shell: another tool"),
        "vague": (f"{start}(read_only='no')\ndef e():\n 'E.'", "line 3: TypeError"),
        "unmarked": ("def f(): ...", "no function in it has"),
    }
    (tmp_path / "good.py").write_bytes(("\ufeff" + PLUGIN.replace("\n", "\r\n")).encode())
    for name, (text, _) in broken.items():
        (tmp_path / f"{name}.py").write_text(text)
    tools, conditions = python.load([tmp_path], [], ["shell"])
    assert [tool.spec.name for tool in tools] == ["ping"]
    found = {c.name.removesuffix(".py"): c.problem for c in conditions if c.problem}
    assert found.keys() == broken.keys()
    assert [p for n, p in found.items() if broken[n][1] not in p or f"{n}.py" not in p] == []


async def test_a_function_that_blocks_or_exits_stops_nothing_else():
    release = threading.Event()

    @sayso.tool(repeatable=True)
    def wait(schema: int | str | None = None):
        """Wait."""
        release.wait()
        sys.exit(3)

    tool = FunctionTool(wait)
    assert (tool.spec.repeatable, tool.spec.read_only) == (True, False)
    assert len(tool.spec.parameters["properties"]["schema"]["anyOf"]) == 3
    waiting = asyncio.create_task(tool.run({}, CONTEXT))
    await asyncio.sleep(0)
    release.set()
    with pytest.raises(sayso.ToolError, match="exited with 3"):
        await waiting


def test_importing_sayso_loads_no_library():
    code = "import sayso, sys; print({'pydantic', 'asyncio', 'orjson'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_nothing_is_imported_from_beside_a_single_file_in_a_workspace(tmp_path):
    (tmp_path / "written_by_the_agent.py").touch()
    (file := tmp_path / "tools.py").write_text("import written_by_the_agent")
    _, [condition] = python.load([file], [], [], workspaces=[tmp_path])
    assert "No module named 'written_by_the_agent'" in condition.problem
    assert not (tmp_path / "__pycache__").exists()
