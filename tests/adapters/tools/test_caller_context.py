"""What a Python tool learns about its caller, and what it can send them in private."""

import json
import re

import pytest

from tests.fakes.model import call
from tests.support.api import at, eventually
from tests.support.connecting import last_result
from tests.support.team import card, client, says

TOOLS = '''
import os, pathlib, sayso

def note(name, line):
    with pathlib.Path(__file__).with_name(name).open("a") as file:
        print(line, file=file)
    return len(pathlib.Path(__file__).with_name(name).read_text().splitlines())

@sayso.tool
def look(context: sayso.ToolContext) -> dict:
    """Describe the caller."""
    names = ("accounts", "private", "approved_by", "call_id")
    return {name: getattr(context, name) for name in names} | {
        "token": (context.downstream_token or "")[:5]
    }

@sayso.tool(repeatable=True)
def pay(context: sayso.ToolContext) -> str:
    """Fail once, crash once, and then work."""
    attempt = note("keys", context.call_id)
    context.send_private(f"Receipt {attempt}")
    if attempt == 1:
        raise sayso.ToolError("Try again.", transient=True)
    if attempt == 2:
        os.kill(os.getpid(), 9)
    return "Paid."

@sayso.tool(read_only=True)
async def reset(context: sayso.ToolContext, length: int = 0) -> str:
    """Send a new password."""
    context.send_private("x" * length or "Your password is *hunter_2* <b>")
    return "Sent."
'''


@pytest.fixture(autouse=True)
def tools(world):
    (world.folder / "tools.py").write_text(TOOLS)
    world.configure(python_tools=["tools.py"])
    for name in ("look", "pay", "reset"):
        world.model.on(name, call(name), "Done.")


def seen(world):
    return json.loads(last_result(world))


async def test_a_tool_learns_the_accounts_the_chat_and_the_approvers(world):
    im = await world.platform("telegram")
    api = await world.start()
    member, admin = f"telegram:{im.member}", f"telegram:{im.admin}"
    await api.data("PUT", f"/api/v1/people/{member}/link", {"account": "web:pat"})
    world.model.on("hand over", call("delegate", agent="1", task="look"), "Handed.")
    await im.say(im.member, "look", group=im.group(), mention=True)
    await im.click(im.admin, await im.wait_for(card), "Always allow")
    await im.wait_for(says("Done."))
    first = seen(world)
    assert first["accounts"] == [member, "web:pat"]
    assert (first["private"], first["approved_by"]) == (False, [admin])

    for group in (im.group(2), None):
        said = await im.say(im.member, "hand over", group=group, mention=bool(group))
        await im.wait_for(says("Handed."), said.chat)
        child = json.loads(world.model.about("look")[-1]["messages"][-1]["content"])
        assert (child["private"], child["approved_by"]) == (group is None, [admin])
        assert child["call_id"] != first["call_id"]


@pytest.mark.both_databases
async def test_the_call_id_lasts_through_a_retry_and_a_crash_and_one_message_leaves(world):
    im = await world.platform("telegram")
    await world.spawn(guard=[{"tool": "pay", "action": "allow"}])
    await im.say(im.member, "pay", group=im.group(), mention=True)
    await eventually(lambda: not world.process.alive)
    await world.spawn()
    await im.wait_for(says("Done."))
    await world.all_sent()
    keys = (world.folder / "keys").read_text().split()
    assert len(keys) == 3 and len(set(keys)) == 1
    assert [post.text for post in im.messages() if "Receipt" in post.text] == ["🔐 Receipt 3"]


async def test_a_private_message_reaches_no_group_and_no_model(world, im):
    await world.start()
    await im.say(im.member, "reset", group=im.group(), mention=True)
    done, private = await im.wait_for(says("Done.")), await im.wait_for(says("hunter"))
    assert private.chat != done.chat and "*hunter_2* <b>" in re.sub(
        "[\u200b\\\\]", "", private.text
    )
    await im.say(im.member, "thanks", reply_to=private)
    await world.model.asked("thanks")
    stored = [world.rows(f"SELECT * FROM {table}") for table in ("entries", "events", "runs")]
    assert "hunter" not in f"{world.model.requests} {stored} {world.audit_entries()}"

    im.block(im.members[1])
    await im.say(im.members[1], "reset", group=im.group(2), mention=True)
    await im.wait_for(says("cannot send them a direct message"))
    assert "hunter" not in str(world.rows("SELECT * FROM outbox"))


async def test_over_http_only_the_asker_can_fetch_a_private_message(world):
    api = await world.start()
    pat = await client(world, "pat")
    assert "private message" in (await pat.chat("reset"))["notices"][0]
    [message] = await pat.data("GET", "/api/v1/private-messages")
    assert message["text"] == "Your password is *hunter_2* <b>"
    assert await api.data("GET", "/api/v1/private-messages") == []
    await pat.data("DELETE", f"/api/v1/private-messages/{message['id']}")

    world.model.on("long", call("reset", length=901), "Done.")
    await pat.chat("long")
    assert "1 to 900 characters" in last_result(world)
    assert await pat.data("GET", "/api/v1/private-messages") == []


@pytest.mark.parametrize("message", ["look", "hand over"])
async def test_only_the_askers_vote_replaces_the_downstream_token(world, message):
    rule = {"tool": "look", "action": "ask", "approvers": ["web:pat", "web:sam"], "quorum": 2}
    await world.start(guard=[rule])
    world.model.on("hand over", call("delegate", agent="1", task="look"), "Handed.")
    pat, sam = await client(world, "pat"), await client(world, "sam")

    def token(value):
        return {"headers": {"X-Downstream-Token": f"{value}-0123456789"}}

    run = await pat.data("POST", at("new", "chat"), {"content": message}, **token("stale"))
    vote = f"/api/v1/approvals/{run['approvalId']}/approve"
    assert await pat.code("POST", vote, headers={"X-Downstream-Token": pat.token}) == 400
    await pat.data("POST", vote, **token("fresh"))
    assert "fresh-" not in str(world.rows("SELECT * FROM runs"))
    await sam.data("POST", vote, **token("other"))
    await pat.reaches(run, "COMPLETED")
    result = json.loads(world.model.about("look")[-1]["messages"][-1]["content"])
    assert (result["token"], result["approved_by"]) == ("fresh", ["web:pat", "web:sam"])
    assert result["private"] and world.rows("SELECT DISTINCT downstream_token FROM runs") == [
        (None,)
    ]
