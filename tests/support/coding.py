"""A gateway with a coding agent: one of the two real ones, or the small one in `tests/fakes`."""

import json
import shutil
import socket
import sys
from pathlib import Path

import pytest

from sayso.adapters.coding_agents.home import SANDBOX_HOME
from sayso.adapters.tools.sandbox.base import SYSTEM_PATH, Launch, Sandbox, with_lifeline
from tests.support.api import at
from tests.support.projects import TOOLS, Kitchen

PROGRAMS = TOOLS / "node" / "node_modules" / ".bin"
SMALL = Path(__file__).parents[1] / "fakes" / "coding_agent.py"
ALLOW_START = {"tool": "coding_agent", "action": "allow"}
AGENT = 2  # The id of the agent that Sayso adds.
needs_real_agents = pytest.mark.skipif(
    not ((PROGRAMS / "codex-acp").exists() and shutil.which("node")),
    reason="the coding agents are not installed; `make node-packages` needs npm",
)


def real(name, inference, world):
    """The settings for Claude Code or Codex."""
    program = {"claude": "claude-agent-acp", "codex": "codex-acp"}[name]
    model = inference.settings("anthropic" if name == "claude" else "openai")
    return {
        "models": {"default": world.model.settings, "coder": model},
        "coding_agents": {name: {"model": "coder", "command": [str(PROGRAMS / program)]}},
    }


def small(inference, world, **table):
    """The settings for the small agent in `tests/fakes`."""
    mounts = [str(SMALL), sys.base_prefix]
    own = {"model": "coder", "command": [sys.executable, "-I", str(SMALL)], "mounts": mounts}
    return {
        "models": {"default": world.model.settings, "coder": inference.settings("anthropic")},
        "coding_agents": {"coder": own | table},
    }


def asks_to_run(name, command):
    """The model's call that makes this agent ask for permission to run a command."""
    if name == "claude":
        return "Bash", {"command": command, "description": "Run it"}
    asking = {"sandbox_permissions": "require_escalated", "justification": "May I?"}
    return "exec_command", {"cmd": command} | asking


def bash(command):
    return asks_to_run("claude", command)


def unasked(command):
    """The model's call that the small agent runs without asking."""
    return "Unasked", {"command": command}


def rule(action, command, **more):
    return {"tool": "shell", "match": {"command": command}, "action": action} | more


class NoWalls(Sandbox):
    """Stands in for bubblewrap, which `make test` may lack. Only the small agent may run in it."""

    name, can_mount = "no walls", True

    def check(self, workspace):
        pass

    def launch(self, job, cleanup):
        home = next(mount.source for mount in job.mounts if mount.target == SANDBOX_HOME)
        env = job.environment({"PATH": SYSTEM_PATH}) | {"HOME": str(home)}
        return Launch(with_lifeline(job.argv), env)


class OwnLoopback:
    def listen(self):
        return socket.create_server(("127.0.0.1", 0))

    def close(self):
        pass


class Coder(Kitchen):
    """The kitchen project, with a coding agent that works on it."""

    async def start(self, settings, mode="copy", *, spawn=False, workspace=(), **more):
        [table] = settings["coding_agents"].values()
        table["workspace"] = "kitchen"
        workspaces = {"kitchen": {"path": str(self.real), "mode": mode} | dict(workspace)}
        start = self.world.spawn if spawn else self.world.start
        await start(**(settings | {"workspaces": workspaces} | more))
        return self

    async def submit(self, text, session="new"):
        return await self.api.submit(text, session, AGENT)

    async def control(self, run, action, body=None):
        return await self.api.data("POST", at(run, action, AGENT), body)

    async def diff(self, run):
        return await self.api.data("GET", at(run, "diff", AGENT))

    async def say(self, text, session="new"):
        return await self.api.chat(text, session, AGENT)

    def in_copy(self, name):
        [copy] = self.copies()
        return (copy / name).read_text() if (copy / name).exists() else None

    def calls(self):
        """The tool, arguments and success of each call in the timeline."""
        query = "SELECT type, data FROM events WHERE type IN ('tool_call_start', 'tool_call_end')"
        events = [(kind, json.loads(d)) for kind, d in self.world.rows(f"{query} ORDER BY seq")]
        ended = {data["callId"]: data["ok"] for kind, data in events if kind == "tool_call_end"}
        started = (data for kind, data in events if kind == "tool_call_start")
        return [(data["tool"], data["arguments"], ended.get(data["callId"])) for data in started]
