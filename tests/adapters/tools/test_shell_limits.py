"""The shell's limits, and what it gives to which tenant."""

import shutil
from dataclasses import replace

import pytest

from sayso import config
from sayso.parts.shell import shell
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.values import OPERATOR

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


@pytest.fixture
def make(world):
    def make(**table):
        world.configure(shell=table)
        return shell(config.load(world.config, {}))

    return make


@pytest.fixture
def context(tmp_path):
    return ToolContext("s", 1, OPERATOR, tmp_path / "workspace")


HOLD = "(held=$(head -c 4M /dev/zero | tr '\\0' x); sleep 600; :) &"


@pytest.mark.parametrize(
    ("setting", "value", "command"),
    [
        ("max_memory_megabytes", 20, f"for i in 1 2 3 4 5 6 7 8; do {HOLD} done; wait"),
        ("max_memory_megabytes", 20, "head -c 12M /dev/zero | tee /tmp/a >/dev/shm/a; sleep 600"),
        ("max_processes", 8, "for i in {1..9}; do (setsid sleep 600 &); done; sleep 600"),
        ("max_output_megabytes", 1, "yes"),
        ("timeout", "500ms", "sleep 600"),
    ],
)
async def test_a_limit_ends_the_command_and_is_named(make, context, setting, value, command):
    with pytest.raises(ToolError, match=rf"\(\[shell\] {setting}\). Its outcome is unknown"):
        await make(**{setting: value}).run({"command": command}, context)


async def test_what_forked_processes_share_counts_once(make, context):
    command = "held=$(head -c 4M /dev/zero | tr '\\0' x); for i in {1..20}; do (sleep .4; :) & done"
    tool = make(max_memory_megabytes=50)
    assert await tool.run({"command": f"{command}; wait; echo fine"}, context) == "fine"


@pytest.mark.parametrize("sandbox", ["required", "off"])
async def test_another_tenant_gets_a_bare_sandbox(make, context, world, sandbox):
    (mounted := world.folder / "ops").write_text("mounted\n")
    tool = make(sandbox=sandbox, network=True, env={"GIVEN": "given"}, mounts=[str(mounted)])
    port = world.model.url.split(":")[2].removesuffix("/v1")
    probe = f"(echo $GIVEN; cat {mounted}; >/dev/tcp/127.0.0.1/{port} && echo net; :) 2>/tmp/e"
    assert await tool.run({"command": probe}, context) == "given\nmounted\nnet"
    guest = replace(context, person=replace(OPERATOR, tenant="other"))
    assert await tool.run({"command": probe}, guest) == "[exit status 0, no output]"


@pytest.mark.parametrize("sandbox", ["auto", "off"])
async def test_with_no_sandbox_another_tenant_has_no_shell(make, monkeypatch, tmp_path, sandbox):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr("sayso.adapters.tools.sandbox.Sandbox.obstacle", lambda _: "there is none")
    assert make(sandbox=sandbox, tenants=["default", "ops"]).tenants == {"default", "ops"}
