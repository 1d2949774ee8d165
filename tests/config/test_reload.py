"""Reloading the settings of a running gateway."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from sayso.config.changes import RESTART_KEYS
from sayso.runtime.core.values import Address
from tests.fakes import mcp as desk
from tests.fakes.model import FakeModel, Reply, call, texts
from tests.support.api import at, eventually
from tests.support.world import allow, mark

RELOAD, STATUS = "/api/v1/settings/reload", "/api/v1/settings"
DENY_SHELL = {"tool": "shell", "action": "deny"}


async def reload(world, **settings):
    world.configure(**settings)
    return await world.api.data("POST", RELOAD)


def last_result(world):
    return texts(world.model.requests[-1], "tool")[-1]


@pytest.mark.both_databases
async def test_a_new_rule_holds_at_once_and_is_audited(world):
    api = await world.start()
    world.model.on("go", mark("ran"), "Done.")
    waiting = await api.chat("go")
    outcome = await reload(world, guard=[allow("shell")])
    assert outcome == {"changed": ["guard"], "needsRestart": []}
    assert (await api.chat("go"))["status"] == "COMPLETED" and world.marks("ran") == 1
    assert await api.decide(waiting) == 200
    await api.reaches(waiting, "COMPLETED")
    assert world.marks("ran") == 2
    assert (await reload(world))["changed"] == []
    entries = [e for e in world.audit_entries() if e["kind"] in ("settings_reloaded", "policy")]
    assert [e["kind"] for e in entries] == ["policy", "settings_reloaded", "policy"]
    assert entries[1]["actor"] == "web:admin" and "guard" in entries[1]["facts"]


async def test_a_call_that_was_waiting_obeys_a_new_deny_rule(world):
    api = await world.start()
    world.model.on("go", mark("ran"), "Done.")
    waiting = await api.chat("go")
    await reload(world, guard=[DENY_SHELL])
    assert await api.decide(waiting) == 200
    await api.reaches(waiting, "COMPLETED")
    assert world.marks("ran") == 0


@pytest.mark.parametrize(
    ("broken", "told"),
    [
        ({"gaurd": []}, "gaurd"),
        ({"guard": [{"tool": "shel", "action": "deny"}]}, "no tool matches 'shel'"),
        ({"models": {"default": {"provider": "openai", "api_key": "${UNSET}"}}}, "UNSET"),
        ({"mcp": {"x": {"url": "http://127.0.0.1:1", "colour": 1}}}, "colour"),
    ],
)
async def test_a_file_with_an_error_changes_nothing(world, broken, told):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("ran"), "Done.")
    good = world.config.read_text()
    world.configure(**{"guard": [DENY_SHELL], "limits": {"messages_per_minute": 1}} | broken)
    refusal = await api.ask("POST", RELOAD)
    assert refusal["code"] == 400 and told in refusal["msg"] and "sayso.toml" in refusal["msg"]
    await api.chat("go")
    await api.chat("go")
    assert world.marks("ran") == 2
    assert told in (await api.data("GET", STATUS))["problem"]
    assert "failed" in (await api.data("GET", "/readyz"))["settings"]
    world.config.write_text(good)
    await api.data("POST", RELOAD)
    assert "settings" not in await api.data("GET", "/readyz")


@pytest.mark.parametrize("broken", [{"tool": "shel", "action": "deny"}, {"tool": "shell"}])
async def test_an_error_is_shown_only_until_the_file_is_corrected(world, broken):
    api = await world.start()
    world.configure(guard=[broken])
    assert await api.code("POST", RELOAD) == 400
    world.configure(guard=[DENY_SHELL])
    status = await api.data("GET", STATUS)
    assert (status["problem"], status["changed"]) == (None, ["guard"])


async def test_a_file_that_has_vanished_does_not_bring_back_the_defaults(world):
    api = await world.start()
    world.config.unlink()
    assert "No such file" in (await api.ask("POST", RELOAD))["msg"]


async def test_keys_that_need_a_restart_are_named_and_keep_their_values(world):
    api = await world.start()
    changes = {"data_dir": "elsewhere", "server": {"admin_token": "another-token"}}
    outcome = await reload(world, approvals={"timeout": "1h"}, **changes)
    later = ["data_dir", "server.admin_token"]
    assert outcome == {"changed": ["approvals.timeout"], "needsRestart": later}
    status = await api.data("GET", STATUS)
    assert (status["changed"], status["needsRestart"]) == ([], later)
    world.model.on("go", call("write_file", path="a", content="ran\n"), "Done.")
    await reload(world, guard=[allow("write_file")])
    await api.chat("go")
    assert world.marks("a") == 1 and not (world.folder / "elsewhere").exists()


def test_the_manual_lists_the_keys_that_need_a_restart():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    listed = manual.partition("until a restart")[2].partition("A process")[0].split("`")[1::2]
    assert tuple(listed) == RESTART_KEYS


async def test_a_running_command_ends_once_and_the_next_call_has_the_new_settings(world):
    gate = world.folder / "gate"
    wait = f"; until [ -e {gate} ]; do sleep 0.02; done; echo first=$WORD"
    world.model.on("go", mark("ran", wait), call("shell", command="echo second=$WORD"), "Done.")
    api = await world.start(guard=[allow("shell")], shell={"sandbox": "off", "env": {"WORD": "a"}})
    async with api.watch(at("new", "chat?stream=true&sse=sync"), {"content": "go"}) as stream:
        await eventually(lambda: world.marks("ran"))
        await reload(world, shell={"sandbox": "off", "env": {"WORD": "b"}})
        gate.touch()
        frames = await stream.until()
    first, second = texts(world.model.requests[-1], "tool")
    assert "first=a" in first and "second=b" in second and world.marks("ran") == 1
    assert frames[-1].type == "complete" and len(world.model.requests) == 3


async def test_a_search_that_the_model_was_already_writing_obeys_a_new_rule(world):
    (folder := world.folder / "site").mkdir()
    (folder / "private.txt").write_text("needle in private\n")
    (folder / "public.txt").write_text("needle in public\n")
    search = call("search_files", pattern="needle")
    search.before = asyncio.Event()
    world.model.on("go", search, "Done.")
    api = await world.start(workspaces={"site": {"path": "site"}})
    run = await api.submit("go", workspace="site")
    await world.model.asked("go")
    await reload(world, guard=[{"tool": "read_file", "match": {"path": "priv*"}, "action": "deny"}])
    search.before.set()
    await api.reaches(run, "COMPLETED")
    assert "in public" in last_result(world) and "in private" not in last_result(world)


async def test_a_reply_under_way_ends_on_its_model_and_the_next_uses_the_new_one(world):
    api = await world.start()
    world.model.on("slow", reply := Reply("From the first.", midway=asyncio.Event()))
    run = await api.submit("slow")
    await world.model.asked("slow")
    async with FakeModel() as other:
        other.on("next", "From the second.")
        outcome = await reload(world, models={"default": other.settings})
        assert outcome["changed"] == ["models.default"]
        reply.midway.set()
        assert (await api.reaches(run, "COMPLETED"))["content"] == "From the first."
        assert (await api.chat("next", run))["content"] == "From the second."


async def test_the_chosen_default_model_stays_while_it_exists(world):
    first, spare = world.model.settings, world.model.settings | {"name": "spare-model"}
    api = await world.start(models={"default": first, "spare": spare})
    await api.data("PUT", "/api/v1/models/default", {"name": "spare"})
    await reload(world, guard=[DENY_SHELL])
    await api.chat("hi")
    await reload(world, models={"default": first})
    await api.chat("hi")
    assert [request["model"] for request in world.model.requests] == ["spare-model", first["name"]]


async def test_a_higher_limit_on_runs_starts_those_that_wait(world):
    api = await world.start(limits={"max_concurrent_runs": 1})
    world.model.on("slow", Reply(before=asyncio.Event()))
    await api.submit("slow")
    await world.model.asked("slow")
    queued = await api.submit("hi")
    await reload(world, limits={"max_concurrent_runs": 2})
    await api.reaches(queued, "COMPLETED")


async def test_a_workspace_can_be_added_and_removed(world):
    (world.folder / "site").mkdir()
    (world.folder / "site/page.txt").write_text("the page")
    api = await world.start()
    await reload(world, workspaces={"site": {"path": "site"}})
    world.model.on("read", call("read_file", path="page.txt"), "Done.")
    run = await api.chat("read", workspace="site")
    assert "the page" in last_result(world)
    await reload(world, workspaces={})
    refusal = await api.ask("POST", at(run, "chat"), {"content": "read"})
    assert "site" in json.dumps(refusal) and len(world.model.requests) == 2


async def test_a_workspace_around_a_python_tool_needs_a_restart(world):
    (world.folder / "code").mkdir()
    (world.folder / "code/tools.py").write_text("")
    api = await world.start(python_tools=["code/tools.py"])
    world.configure(workspaces={"code": {"path": "code"}})
    assert "restart" in (await api.ask("POST", RELOAD))["msg"]


async def test_a_credential_can_be_added_rotated_and_removed(world):
    async def tools():
        return json.dumps(await world.api.data("GET", "/api/v1/tools"))

    await world.start()
    for token in ("first-secret-token", "second-secret-token"):
        (world.folder / ".env").write_text(f"TRACKER={token}\n")
        entry = {"url": "https://tracker.invalid/api", "value": "${TRACKER}"}
        outcome = await reload(world, credentials={"tracker": entry})
        assert outcome["changed"] == ["credentials.tracker"] and "http_request" in await tools()
        assert world.engine.config.secrets.mask(token) == "[secret]"
    await reload(world, credentials={})
    assert "http_request" not in await tools()


async def test_an_mcp_server_is_added_kept_replaced_and_removed(world):
    async def server_process():
        await api.chat("peek")
        return json.loads(last_result(world))["pid"]

    api, entry = await world.start(), {"command": sys.executable, "args": ["-IS", desk.__file__]}
    world.model.on("peek", call("desk__peek"), "Done.")
    await reload(world, mcp={"desk": entry}, guard=[allow("desk__*")])
    first = await server_process()
    await reload(world, approvals={"timeout": "1h"})
    assert await server_process() == first
    await reload(world, mcp={"desk": entry | {"env": {"MOOD": "new"}}})
    second = await server_process()
    assert second != first
    await reload(world, mcp={}, guard=[])
    assert "desk" not in json.dumps(await api.data("GET", "/api/v1/tools"))
    await eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in (first, second)))


async def test_a_call_to_an_mcp_server_outlasts_its_removal(world):
    entry = {"command": sys.executable, "args": ["-IS", desk.__file__], "timeout": "1s"}
    api = await world.start(mcp={"desk": entry}, guard=[allow("desk__*")])
    world.model.on("hang", call("desk__hang"), "Done.")
    async with api.watch(at("new", "chat?stream=true&sse=sync"), {"content": "hang"}) as stream:
        await stream.until("tool_call_start")
        await reload(world, mcp={}, guard=[])
        await stream.until()
    assert "timed out after 1 s" in last_result(world)


@pytest.mark.parametrize("kind", ["telegram", "slack", "discord"])
async def test_a_channel_is_added_reconnected_and_removed(world, kind):
    api = await world.start()
    im = await world.platform(kind)
    assert (await reload(world))["changed"] == [f"channels.{kind}"]
    await im.connected()
    world.model.on("go", mark("ran"), "Done.")
    await im.say(im.admin, "go")
    card = await im.wait_for(lambda post: post.buttons)

    [first] = world.gateway.channels
    world.channels[kind]["overhear"] = 5
    await reload(world)
    assert world.gateway.channels != [first]
    await eventually(api.is_ready)
    await im.click(im.admin, card, "Approve")
    await im.wait_for(lambda post: post.text == "Done.")
    assert world.marks("ran") == 1

    del world.channels[kind]
    await reload(world)
    assert (await api.data("GET", "/readyz"))["channels"] == {}
    assert kind == "telegram" or await eventually(lambda: not im.online)


async def test_a_message_is_sent_if_its_channel_starts_while_it_is_being_stored(world):
    im = await world.platform("telegram")
    await world.start()
    sender = (senders := world.engine.node.senders).pop("telegram")

    def job(work):
        work.post(Address("telegram", im.admin, private=True), "In between.")
        senders["telegram"] = sender

    await world.engine.write(job)
    await im.wait_for(lambda post: post.text == "In between.")


async def test_people_and_agents_change_without_a_reconnect(world):
    im = await world.platform("telegram")
    api = await world.start()
    await api.data("POST", "/api/v1/agents", {"name": "poet", "systemPrompt": "Rhyme."})
    runners = world.gateway.channels
    world.channels["telegram"] |= {"allow": [im.stranger], "agent": "poet"}
    await reload(world)
    assert world.gateway.channels == runners
    world.model.on("hello", "Hello, fellow.")
    await im.say(im.stranger, "hello")
    await im.wait_for(lambda post: post.text == "Hello, fellow.")
    assert "Rhyme." in texts(world.model.requests[-1], "system")[0]
    await im.say(im.member, "hello")
    await im.wait_for(lambda post: "sayso pair" in post.text)
    assert len(world.model.requests) == 1


async def test_a_channel_that_is_left_without_an_admin_gets_a_claim_code(world):
    await world.platform("telegram")
    await world.start()
    world.channels["telegram"]["admins"] = []
    await reload(world)
    assert any("has no admin yet" in line for line in world.said)


@pytest.mark.both_databases
@pytest.mark.parametrize("kind", ["telegram", "slack"])
async def test_reloads_under_busy_chats_lose_and_repeat_nothing(world, kind):
    im = await world.platform(kind, allow=["*"])
    users, rounds = [im.user(100 + number) for number in range(100)], range(2)
    for user in users:
        for number in rounds:
            world.model.on(f"<{user}/{number}>", call("list_files"), f"Answer {user}/{number}.")
    await world.start()

    async def talk(user):
        for number in rounds:
            await im.say(user, f"<{user}/{number}>")
            await im.wait_for(lambda post, n=number: post.text == f"Answer {user}/{n}.")

    talking = asyncio.gather(*map(talk, users))
    for number in range(1, 5):
        await eventually(lambda n=number: len(world.model.requests) >= 60 * n or talking.done())
        world.channels[kind]["overhear"] = number // 2  # Every second reload reconnects.
        await reload(world, limits={"max_queued_per_session": 10 + number})
    await talking
    await world.all_sent()
    answers = [post.text for post in im.messages() if post.text.startswith("Answer")]
    assert len(answers) == len(set(answers)) == 200 and len(world.model.requests) == 400


async def test_sighup_reloads_and_shows_an_error(world):
    api = await world.spawn()
    world.configure(guard=[DENY_SHELL])
    os.kill(world.process.pid, signal.SIGHUP)
    await eventually(lambda: "Changed: guard." in world.process.output)
    world.configure(gaurd=[])
    os.kill(world.process.pid, signal.SIGHUP)
    await eventually(lambda: "were not reloaded" in world.process.output)
    assert "gaurd" in world.process.output and await api.is_ready()


async def test_commands_say_when_the_file_is_not_in_force(world):
    await world.start()
    explain = ("guard", "explain", "shell", "command=ls")
    world.configure(guard=[DENY_SHELL], log_level="debug")
    for command in (explain, ("doctor",)):
        _, output = await world.command(*command)
        assert "other settings than the file, for: guard." in output and "sayso reload" in output
    status, output = await world.command("reload")
    assert status == 0 and "Changed: guard." in output and "restart: log_level." in output
    assert "for: guard" not in (await world.command(*explain))[1]

    world.write_settings(world.folder / "draft.toml", world.port)
    _, output = await world.command(*explain, "--config", "draft.toml")
    assert f"has its settings from {world.config}" in output


async def test_closing_its_terminal_still_stops_the_gateway(world):
    world.configure()
    terminal, line = os.openpty()
    start = "import os; os.login_tty(0); from sayso.cli import main; main()"
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    gateway = await asyncio.create_subprocess_exec(
        sys.executable, "-c", start, "serve", stdin=line, cwd=world.folder, env=environment
    )
    os.close(line)
    try:
        await eventually(world.api.is_ready)
        world.configure(guard=[DENY_SHELL])
        gateway.send_signal(signal.SIGHUP)
        await eventually(lambda: world.rows("SELECT 1 FROM audit WHERE kind = 'settings_reloaded'"))
        os.close(terminal)
        await eventually(lambda: gateway.returncode is not None)
        assert gateway.returncode > -1  # It stopped in order, and no signal killed it.
    finally:
        if gateway.returncode is None:
            gateway.kill()
        await gateway.wait()
