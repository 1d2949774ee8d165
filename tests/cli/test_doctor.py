"""`sayso doctor`, against platforms and servers with something wrong."""

import asyncio
import json
import os
import socket
import sys

import pytest

from sayso import config
from sayso.adapters.models import embedded
from sayso.channels.telegram import checks as telegram_checks
from sayso.cli.setup import check_plan
from sayso.runtime.core.secrets import Secrets
from tests.fakes import mcp
from tests.fakes.model import API_KEY, Reply, call
from tests.fakes.proxy import PASSWORD, FakeProxy
from tests.fakes.telegram import TOKEN
from tests.fakes.webhooks import PostingTelegram
from tests.support.api import eventually
from tests.support.world import PLATFORMS

ASKED = "Call the tool ping now."


@pytest.fixture(autouse=True)
def able_model(world, monkeypatch):
    monkeypatch.setattr(telegram_checks, "LISTEN_SECONDS", 0)
    world.model.on(ASKED, call("ping"))


async def faults(world, **settings):
    """Each part that has something wrong -> all that is said of that."""
    world.configure(**settings)
    found = {}
    async for part, findings in check_plan.examine(
        config.load(world.config, {}), world.folder, Secrets()
    ):
        if said := [f"{f.status}: {f.text} {f.fix}" for f in findings if f.status != "ok"]:
            found[part] = "\n".join(said)
    return found


async def test_a_sound_set_up_passes_and_is_left_as_it_was(world):
    platforms = [await world.platform(kind) for kind in PLATFORMS]
    await platforms[0].say(platforms[0].admin, "waiting")
    assert await faults(world) == {}
    assert platforms[0].unacknowledged == 1 and platforms[2].sessions == 0
    assert not any(im.commands for im in platforms) and not world.data.exists()


@pytest.mark.parametrize(
    ("kind", "fault", "words"),
    [
        ("telegram", {"privacy_mode": True}, ["warning", "/setprivacy"]),
        ("telegram", {"webhook": True}, ["problem", "other.example,", "deleteWebhook"]),
        ("slack", {"scopes": {"commands"}}, ["problem", "chat:write,", "reinstall"]),
        ("discord", {"content_intent": False}, ["warning", "Message Content Intent"]),
        ("discord", {"rights": None}, ["warning", "in no server"]),
        ("discord", {"rights": 3072}, ["The Guild", "lack Read Message History, Attach Files"]),
        ("discord", {"interactions_url": "https://a.example"}, ["problem", "Endpoint URL"]),
    ],
)
async def test_a_platforms_fault_comes_with_its_fix(world, kind, fault, words):
    vars(await world.platform(kind)).update(fault)
    [(part, said)] = (await faults(world)).items()
    assert part == f"channels.{kind}" and all(word in said for word in words), said


async def test_each_refused_token_is_named(world):
    await world.platform("telegram", token="1:wrong")
    await world.platform("slack", bot_token="xoxb-wrong", app_token="xapp-wrong")
    await world.platform("discord", token="wrong")
    found = await faults(world)
    assert "@BotFather" in found["channels.telegram"] and "Reset Token" in found["channels.discord"]
    assert "xoxb-" in found["channels.slack"] and "xapp-" in found["channels.slack"]


async def test_a_second_poller_is_found(world, monkeypatch):
    monkeypatch.setattr(telegram_checks, "LISTEN_SECONDS", 20)
    im = await world.platform("telegram")
    found = asyncio.create_task(faults(world))
    await im.until(lambda: im.online)
    await world.api.http.post(f"{im.url}/bot{TOKEN}/getUpdates")
    assert "Another program is polling" in (await found)["channels.telegram"]


async def test_a_running_gateway_notices_nothing(world):
    telegram, slack, discord = [await world.platform(kind) for kind in PLATFORMS]
    starts = world.folder / "starts"
    script = f"echo >> {starts}; exec {sys.executable} -IS {mcp.__file__}"
    await world.start(mcp={"desk": {"command": "sh", "args": ["-c", script]}})
    await eventually(lambda: not world.engine.config.tools.starting)
    status, output = await world.command("doctor")
    assert status == 0 and output.count("The running gateway is connected.") == 4, output
    assert output.endswith("No problems, no warnings.\n")
    polls = [c.fields for c in telegram.calls if c.method == "getUpdates"]
    assert all("allowed_updates" in poll for poll in polls)  # As only the gateway's are.
    assert discord.sessions == len(slack._sockets) == len(starts.read_text()) == 1

    found = await faults(world, data_dir="elsewhere", mcp={})
    if not world.database_url:  # With one, it is the same installation.
        assert "another data_dir" in found["server"]
    assert sum(c.method == "getUpdates" for c in telegram.calls) == len(polls)


async def test_what_the_running_gateway_suffers_is_told(world):
    im = await world.platform("telegram")
    im.webhook = True
    await world.start(ready=False)
    await eventually(lambda: "webhook" in world.gateway.channels[0].problem)
    im.webhook = False
    assert "restart it" in (await faults(world))["channels.telegram"]


async def test_a_webhook_that_telegram_cannot_reach_or_that_is_left_over(world, monkeypatch):
    monkeypatch.setitem(PLATFORMS, "telegram", PostingTelegram)
    im = await world.platform("telegram", webhook=True)
    assert await faults(world, server={"public_url": world.api.url}) == {}
    await world.start()
    assert await faults(world) == {}
    im.reachable = False
    await im.say(im.admin, "hello")
    await im.until(lambda: im.statuses)
    assert "public_url" in (await faults(world))["channels.telegram"]
    await world.stop()
    world.channels["telegram"]["webhook"] = False
    assert "a start deletes" in (await faults(world))["channels.telegram"]
    assert im.unacknowledged == 1 and not any(c.method == "getUpdates" for c in im.calls)


async def test_the_checks_go_through_a_proxy_and_name_a_dead_one(world, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    async with FakeProxy() as proxy:
        for kind in PLATFORMS:
            await world.platform(kind, proxy=proxy.url())
        assert await faults(world) == {}
        await proxy.stop_working()
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.address}")
        found = await faults(world)
    assert all(f"proxy {proxy.address}" in found[f"channels.{kind}"] for kind in PLATFORMS)
    assert "NO_PROXY" in found["models.default"] and PASSWORD not in str(found)


async def test_models(world, monkeypatch):
    monkeypatch.setattr(embedded, "PACKAGES", ("a_package_that_is_absent",))
    replies = {"talker": Reply("pong"), "old": Reply("it does not support tools", status=400)}
    world.model.intercept = lambda request: replies.get(request["model"])
    fake = world.model.settings
    models = {name: fake | {"name": name} for name in ("default", *replies)}
    models["locked"] = fake | {"api_key": "sk-wrong"}
    models["gone"] = fake | {"base_url": f"http://127.0.0.1:{world.port}/v1"}
    found = await faults(world, models=models | {"local": {"provider": "embedded"}})
    assert "models.default" not in found and found["models.talker"].startswith("warning")
    assert "cannot call tools" in found["models.old"] and "API key" in found["models.locked"]
    assert "can be reached" in found["models.gone"] and "[embedded]" in found["models.local"]


async def test_the_machine_and_the_tools(world, monkeypatch):
    (world.folder / "bwrap").write_text("#!/bin/sh\necho No permissions >&2; exit 1")
    (world.folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(world.folder))
    monkeypatch.setattr("sayso.adapters.tools.sandbox.nono.find_spec", lambda name: None)
    (world.folder / "skills/bad").mkdir(parents=True)
    (world.folder / "skills/bad/SKILL.md").write_text("---\nname: [\n")
    (world.folder / ".env").write_text("HTTPS_PROXY=unused")
    (world.folder / ".env").chmod(0o644)
    (world.folder / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(check_plan, "ANSWER_SECONDS", 0.05)
        found = await faults(
            world,
            data_dir="file/data",
            server={"port": taken.getsockname()[1]},
            shell={"sandbox": "required"},
            skills_dir="skills",
            mcp={"desk": {"command": "no-such-server"}},
            knowledge={"embeddings": {"model": "m", "base_url": world.model.url}},
            guard=[
                {"tool": "search_knowledge", "action": "deny"},
                {"tool": "search_conversations", "action": "deny"},
                {"tool": "shel", "action": "deny"},
            ],
        )
    assert "not a folder" in found["data"] and "already in use" in found["server"]
    assert "will not start" in found["sandbox"] and "user namespaces" in found["sandbox"]
    assert "bubblewrap: No permissions; Landlock: the package nono-py" in found["sandbox"]
    assert "SKILL.md" in found["tools"] and "guard[3]" in found["tools"]
    assert "no-such-server" in found["mcp.desk"]
    assert "chmod 600" in found[".env"] and "HTTPS_PROXY has no effect" in found[".env"]
    assert "404" in found["knowledge"]


@pytest.mark.database("sqlite")
async def test_data_that_cannot_be_used(world, monkeypatch):
    world.data.mkdir()
    (world.data / "sayso.db").write_text("not a database" * 100)
    assert "damaged" in (await faults(world))["data"]
    monkeypatch.setattr(os, "access", lambda *_: False)  # No mode would keep root out.
    assert "cannot be written" in (await faults(world))["data"]


async def test_the_exit_status_and_json(world):
    world.configure()
    world.model.on(ASKED, "pong")
    assert (await world.command("doctor"))[0] == 0
    assert (await world.command("doctor", "--strict"))[0] == 1

    world.model.on(ASKED, Reply(f"\x1b[2J no credit on {API_KEY}", status=402))
    status, output = await world.command("doctor", "--json")
    [problem] = [one for one in json.loads(output)["findings"] if one["status"] == "problem"]
    assert status == 1 and problem["part"] == "models.default" and "[secret]" in problem["text"]
    assert "\x1b" not in (await world.command("doctor"))[1]

    world.configure(prot=1)
    status, output = await world.command("doctor", "--json")
    assert status == 2 and "prot" in json.loads(output)["findings"][0]["text"]


async def test_the_documents_extra_is_missed(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "anydoc", None)
    assert "'sayso[documents]'" in (await faults(world))["extras"]


async def test_it_says_what_a_copy_lacks_and_what_makes_its_commands_ask(world, monkeypatch):
    (world.folder / "shop" / ".git").mkdir(parents=True)
    monkeypatch.setenv("PATH", "")
    shell = {"sandbox": "off", "network": True, "env": {"A": "b"}, "mounts": ["shop"]}
    assert "workspaces" not in await faults(world, workspaces={"a": {"path": "shop"}}, shell=shell)
    found = await faults(world, workspaces={"shop": {"path": "shop", "mode": "copy"}})
    assert found["workspaces"].startswith("problem: The copies of workspaces.shop need git")
    for key in shell:
        assert f"asks for approval, because [shell] {key} " in found["workspaces"]
