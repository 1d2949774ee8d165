"""`sayso serve` as an operator meets it."""

import contextlib
import io
import os
import re
import socket
from pathlib import Path

import pytest

from sayso.wiring.startup_messages import is_watched
from tests.fakes.model import API_KEY, Reply, call
from tests.support.api import ADMIN_TOKEN, eventually
from tests.support.process import Process
from tests.support.world import allow


async def test_bad_settings_end_with_status_2_and_one_line(world):
    world.configure(server={"prot": 1})
    assert await world.command("serve") == (
        2,
        "sayso.toml: server.prot: unknown key. Did you mean port?\n",
    )


async def test_a_deny_rule_that_could_never_match_stops_the_start(world):
    world.configure(guard=[{"tool": "shell", "match": {"cmd": "rm *"}, "action": "deny"}])
    status, output = await world.command("serve")
    assert status == 2 and "sayso.toml: guard[1].match: shell has no argument 'cmd'" in output


async def test_a_taken_port_is_one_line(world):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        world.configure(server={"port": taken.getsockname()[1]})
        status, output = await world.command("serve")
    assert status == 1 and re.fullmatch(
        r"(Database: .*\n)?Port \d+ is already in use\. .*\n", output
    )


async def test_chat_goes_on_while_the_port_is_taken(world):
    im = await world.platform("slack")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        await world.start(server={"port": taken.getsockname()[1]}, ready=False)
        await im.connected()
        await im.say(im.admin, "hi")
        assert await im.wait_for(lambda post: post.text == "echo: hi")


async def test_a_wrong_bot_token_is_one_line_and_the_other_channels_go_on(world, im):
    working = await world.platform("slack" if im.kind != "slack" else "discord")
    key = "bot_token" if im.kind == "slack" else "token"
    world.channels[im.kind][key] += "wrong"
    world.configure()
    world.process = Process(world.folder, "serve")
    await working.connected()
    await working.say(working.admin, "hi")
    await working.wait_for(lambda post: post.text == "echo: hi")
    [line] = await eventually(lambda: re.findall(r".*ERROR.*", world.process.output))
    assert im.kind in line and "token" in line and "Traceback" not in world.process.output
    health = await world.api.ask("GET", "/readyz")
    assert health["code"] == 503 and health["data"]["channels"][working.kind] == "ok"
    assert world.channels[im.kind][key] not in f"{health} {world.process.output}"
    im.violations.clear()


@pytest.mark.database("sqlite")
async def test_a_second_process_on_the_same_data_is_refused(world):
    api = await world.spawn()
    status, output = await world.command("serve")
    assert status == 1 and output.startswith("Another Sayso is using")
    assert (await api.chat("hi"))["status"] == "COMPLETED"


async def test_debug_lines_carry_the_runs_ids_and_no_secret(world):
    im = await world.platform("telegram")
    api = await world.spawn(log_level="debug", guard=[allow("shell")])
    secrets = (API_KEY, ADMIN_TOKEN, im.settings["token"])
    world.model.on("leak", call("shell", command=f"cat {world.config}"), Reply(API_KEY, status=400))
    run = await api.chat("leak")
    im.fail_next("lost_reply")
    await im.say(im.admin, f"my key is {API_KEY}")
    await im.wait_for(lambda post: post.text == "echo: my key is [secret]")
    assert await world.process.terminate() == 0
    log = world.process.output
    line = next(line for line in log.splitlines() if "iteration 1/10" in line)
    assert all(
        f"{key}={run[key]}" in line for key in ("runId", "messageId", "traceId", "sessionId")
    )
    assert "Guard on shell: allow" in log and "reasoning -> action" in log
    stored = b"".join(path.read_bytes() for path in world.data.glob("sayso.db*")).decode("latin-1")
    everywhere = f"{log} {run} {world.model.requests} {im.messages()} {stored}"
    assert [secret for secret in secrets if secret in everywhere] == []


async def test_the_admin_token_is_made_once_and_never_printed(world):
    world.configure()
    world.config.write_text(
        world.config.read_text().replace(f'"admin_token" = "{ADMIN_TOKEN}", ', "")
    )
    world.process = Process(world.folder, "serve")
    await eventually(world.api.is_ready)
    file = world.data / "admin_token"
    token = file.read_text()
    assert file.stat().st_mode & 0o077 == 0 and token not in world.process.output
    await world.process.kill()
    world.process = Process(world.folder, "serve")
    await eventually(world.api.is_ready)
    assert await world.api.code("GET", "/api/v1/agents", token=token) == 200


async def test_a_service_log_holds_neither_a_sign_in_link_nor_a_claim_code(world):
    im = await world.platform("telegram", admins=[])
    await world.spawn()
    await eventually(lambda: "`sayso login` prints a link" in world.process.output)
    [file] = re.findall(r"send the bot the code in (.+)", world.process.output)
    code = Path(file).read_text().strip()
    assert code not in world.process.output and "token=" not in world.process.output
    assert Path(file).stat().st_mode & 0o777 == 0o600
    await im.connected()
    await im.say(im.admin, code)
    assert await im.wait_for(lambda post: "now this bot's admin" in post.text)


def test_the_link_is_printed_at_a_terminal_and_for_make_run(monkeypatch):
    with contextlib.ExitStack() as stack:
        _, terminal = (stack.enter_context(os.fdopen(end, "w")) for end in os.openpty())
        assert is_watched(terminal) and not is_watched(io.StringIO())
    monkeypatch.setenv("SAYSO_PRINT_LOGIN", "1")
    assert is_watched(io.StringIO())
