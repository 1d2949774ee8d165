"""The settings of coding agents, and what the start and the commands say about them."""

import subprocess
import sys
import tomllib

import pytest

from sayso import config
from sayso.cli.setup import check_plan, coding_agents
from sayso.runtime.core.secrets import Secrets
from sayso.wiring import connection_checks
from tests.fakes.inference import KEY
from tests.fakes.model import API_KEY
from tests.support.coding import AGENT, ALLOW_START, rule, small, unasked


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ({"aider": {}}, "coding_agents.aider: give its command"),
        ({"claude": {}}, 'claude needs a model with provider = "anthropic"'),
        ({"codex": {"model": "large"}}, "coding_agents.codex.model: no such model"),
        ({"codex": {"workspace": "shop"}}, "coding_agents.codex.workspace: no such workspace"),
        ({"codex": {"env": {"GITHUB_TOKEN": "ghp"}}}, "env.GITHUB_TOKEN looks like a secret"),
    ],
)
def test_a_mistake_in_the_table_is_named(world, table, error):
    world.configure(coding_agents=table)
    with pytest.raises(config.SettingsError, match=error):
        config.load(world.config, {})


@pytest.mark.parametrize(
    ("table", "workspace", "place"),
    [
        ({"command": f"mine --api-key={KEY}"}, {}, "coding_agents.coder.command"),
        ({"env": {"AUTH": f"Bearer {KEY}"}}, {}, "coding_agents.coder.env.AUTH"),
        ({}, {"env": {"AUTH": KEY}}, "workspaces.shop.env.AUTH"),
    ],
)
def test_the_settings_cannot_hand_it_the_key(world, inference, table, workspace, place):
    (shop := world.folder / "shop").mkdir()
    workspaces = {"shop": {"path": str(shop)} | workspace}
    world.configure(**small(inference, world, **table), workspaces=workspaces)
    with pytest.raises(config.SettingsError, match=f"{place} holds the key of") as raised:
        config.load(world.config, {})
    assert KEY not in str(raised.value)


async def test_its_agent_is_warned_of_what_has_no_effect(world, start):
    async def warning(**fields):
        return (await world.api.data("PUT", "/api/v1/agents/1", fields))["warning"]

    await start(table={"agents": ["1"]})
    assert await warning(agentType="acp") is None
    assert "this agent's model is ignored" in await warning(model="default")
    assert "agent assistant: coding_agent, " in await warning(tools=["shell"])
    other = await world.api.data("POST", "/api/v1/agents", {"name": "other", "agentType": "acp"})
    assert "The agent other has no coding agent" in other["warning"]


async def test_rules_that_cannot_bind_it_are_named(world, inference, no_walls, caplog):
    rules = [
        rule("deny", "rm *"),
        rule("deny", "dd *", agent="assistant"),
        {"tool": "*", "contained": False, "action": "ask"},
        {"tool": "*_file", "match": {"path": "docs/"}, "action": "ask"},
        {"tool": "web_fetch", "action": "deny"},
        ALLOW_START,
    ]
    world.configure(**small(inference, world), guard=rules)
    explain = "guard", "explain", "shell", "command=rm x"
    _, output = await world.command(*explain, "--agent", "coder")
    assert "DENY. Guard rule 1 forbids" in output and "NOT ENFORCED" in output
    _, output = await world.command(*explain)
    assert "No such verdict is enforced on a coding agent (coder)" in output
    await world.start()
    assert "guard[1], guard[4]: a coding agent is bound only if it asks." in caplog.text


async def test_a_reload_adds_it_and_changes_it(world, inference, no_walls):
    api = await world.start()
    world.configure(**small(inference, world, env={"DISH": "soup"}), guard=[ALLOW_START])
    await api.data("POST", "/api/v1/settings/reload")
    inference.script(unasked("echo $DISH"), "One.", unasked("echo $DISH"), "Two.")
    run = await api.chat("Cook.", agent=AGENT)
    world.configure(**small(inference, world, env={"DISH": "stew"}))
    await api.data("POST", "/api/v1/settings/reload")
    assert (await api.chat("Again.", run, AGENT))["content"] == "Two."
    assert "Result: soup" in inference.last and "Result: stew" in inference.last
    world.configure(coding_agents={}, guard=[])
    await api.data("POST", "/api/v1/settings/reload")
    assert "The agent coder has no coding agent" in (await api.chat("More.", run, AGENT))["error"]


@pytest.fixture
def programs(tmp_path):
    """A folder for PATH, in which Claude Code seems to be installed."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "claude-agent-acp").touch(mode=0o755)
    return str(folder)


async def test_doctor_finds_and_tries_them(world, inference, no_walls, programs, monkeypatch):
    async def said(check, *more, **settings):
        world.configure(**settings)
        found = await connection_checks.collect(check(config.load(world.config, {}), *more))
        return "\n".join(f"{finding.status}: {finding.text} {finding.fix}" for finding in found)

    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        assert "npm install -g @agentclientprotocol/codex-acp" in await said(coding_agents.overview)
        missing = await said(coding_agents.trial, "codex", coding_agents={"codex": {}})
        assert missing.startswith("problem") and "Install it with: npm install -g" in missing
        patch.setenv("PATH", programs)
        assert "Claude Code is installed" in await said(coding_agents.overview)
    works = await said(coding_agents.trial, "coder", **small(inference, world))
    assert works.startswith("ok: It starts") and inference.requests == []
    assert "warning: guard[1]" in await said(coding_agents.overview, guard=[rule("deny", "rm *")])
    parts = check_plan.examine(config.load(world.config, {}), world.folder, Secrets())
    assert {"coding agents", "coding_agents.coder"} <= {part async for part, _ in parts}


async def test_init_offers_an_installed_one(world, inference, programs):
    (world.folder / "shop").mkdir()
    options = "--provider server --model fake --workspace shop --yes --no-check --force".split()
    options += ["--base-url", world.model.url]
    keys = {"MODEL_API_KEY": API_KEY, "ANTHROPIC_API_KEY": KEY, "PATH": programs}
    keys["ANTHROPIC_BASE_URL"] = inference.url
    status, output = await world.command("init", *options, variables=keys | {"PATH": "/nowhere"})
    assert status == 0 and "npm install -g @agentclientprotocol/claude-agent-acp" in output
    status, output = await world.command("init", *options, "--coding-agent=codex", variables=keys)
    assert status and "Codex is not installed" in output

    typed = "add\nnone\nnone\nclaude\n\n"
    status, output = await world.command("init", typed=typed, variables=keys)
    assert status == 0 and "claude-sonnet-5-6 answers" in output, output
    tables = tomllib.loads(world.config.read_text())["coding_agents"]
    assert tables == {"claude": {"model": "claude", "workspace": "shop"}}
    assert config.load(world.config, {}).models["claude"].key == KEY


def test_a_gateway_without_one_imports_none_of_its_code(world):
    world.configure()
    script = """
import asyncio, sys
from pathlib import Path
from sayso import app, config
from sayso.runtime.core.secrets import Secrets

async def main():
    settings = config.load(Path("sayso.toml"), {})
    async with app.running(settings, Secrets(), len, app.HostOptions((), False)):
        print(*sorted(name for name in sys.modules if name == "acp" or ".coding" in name))

asyncio.run(main())
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert loaded == ["sayso.config.coding_agents", "sayso.runtime.ports.coding_agents"]
