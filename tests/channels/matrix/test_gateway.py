"""The whole gateway on real Synapse. Rooms are encrypted unless a test says otherwise."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sayso import config
from sayso.channels.matrix import rooms, sync
from sayso.runtime.core.values import Address
from tests.fakes.model import API_KEY, Reply, call, texts
from tests.support.api import eventually
from tests.support.matrix import ENCRYPTION
from tests.support.world import mark


def says(text):
    return lambda post: text in post.text


def card(post):
    return post.buttons[:2] == ["Approve", "Deny"]


def offered(im, post):
    return {symbol for target, symbol in im.reactions.values() if target == post.id}


async def health(world):
    async with world.api.request("GET", "/readyz") as response:
        return (await response.json())["data"]


@pytest.fixture
async def im(world, synapse):
    matrix = await world.matrix(synapse)
    yield matrix
    assert not matrix.undecrypted


@pytest.mark.both_databases
async def test_two_people_approve_a_deploy_through_a_kill(world, im):
    """The README's example, with the first approver in an encrypted room."""
    telegram, slack = await world.platform("telegram"), await world.platform("slack")
    approver = im.user(2)
    rule = {"tool": "shell", "match": {"command": "./deploy*"}, "action": "ask", "quorum": 2}
    rule |= {"approvers": [f"matrix:{approver}", f"slack:{slack.member}"], "self_approval": False}
    (shop := world.folder / "shop").mkdir()
    (shop / "deploy").write_text('#!/bin/sh\necho "$1" >> deployed\n')
    (shop / "deploy").chmod(0o755)
    await world.spawn(guard=[rule], workspaces={"shop": {"path": str(shop), "first_agent": True}})
    world.model.on("Deploy v42", call("shell", command="./deploy v42"), "v42 is live")

    await telegram.say(telegram.member, "Deploy v42")
    copy = await im.wait_for(card, approver)  # The bot has opened this room itself.
    assert im.client(approver).rooms[copy.wire["room"]].encrypted
    assert await im.click(approver, copy, "Approve") == "Counted: 1 of 2."
    await world.all_sent()
    await world.spawn()  # After a `kill -9`.
    assert not (shop / "deployed").exists()
    await slack.click(slack.member, await slack.wait_for(card), "Approve")

    await telegram.wait_for(says("v42 is live"))
    await im.until(lambda: not copy.buttons and not offered(im, copy))
    assert "Approved by User 2" in copy.text and im.messages() == [copy]
    votes = [entry["actor"] for entry in world.audit_entries() if entry["kind"] == "vote"]
    assert votes == [f"matrix:{approver}", f"slack:{slack.member}"]
    assert (shop / "deployed").read_text() == "v42\n" and not im.synapse.holds("deploy v42")


async def test_only_a_present_reaction_of_an_approver_to_the_card_is_a_vote(world, im):
    stranger = im.user(2)
    await world.start()
    group = await im.joined(im.group())
    world.model.on("go", mark("m"), "done")
    asked = await im.say(im.admin, "go", group=group, mention=True)
    shown = await im.wait_for(card)
    await im.until(lambda: offered(im, shown) == {shown.data[label] for label in shown.buttons})
    assert "User 2: Only an admin" in await im.click(stranger, shown, "Approve")

    await world.stop()
    await im.react(im.admin, shown, "👍")
    await im.react(im.admin, asked, "✅")
    await im.delete(await im.react(im.admin, shown, "✅"))
    forged = {"msgtype": "m.text", "body": "Lunch?", **shown.wire["content"]}
    await im.react(im.admin, await im.send(stranger, forged, group), "✅")
    await im.say(im.admin, "!whoami", group=group, mention=True)
    await world.start()
    await im.wait_for(says(group))
    assert len(await world.api.pending()) == 1

    await world.stop()
    await im.press(im.admin, shown, "Approve")  # A reaction waits for the gateway.
    await world.start()
    assert (await im.wait_for(says("done"))).thread == asked.id
    assert world.marks("m") == 1


async def test_a_call_is_edited_approved_by_a_reply_and_granted(world, im):
    await world.start()
    world.model.on("go", mark("first"), "done")
    await im.say(im.admin, "go")
    await im.press(im.admin, first := await im.wait_for(card), "Edit")
    prompt = await im.wait_for(says("reply to this message"))
    await im.say(im.admin, "echo ran >> second", reply_to=prompt)
    edited = await im.wait_for(lambda post: card(post) and post is not first)
    await im.say(im.admin, "!approve", reply_to=edited)
    await im.wait_for(says("done"))
    assert (world.marks("first"), world.marks("second")) == (0, 1)

    world.model.on("again", mark("m"), "finished")
    await im.say(im.admin, "again")
    await im.press(im.admin, await im.wait_for(card), "Always allow")
    await im.wait_for(says("finished"))
    await im.say(im.admin, "again")
    await eventually(lambda: world.marks("m") == 2)


async def test_the_bot_follows_its_own_thread_and_reads_another_when_called(world, synapse):
    im = await world.matrix(synapse, encrypted=False)
    other = im.user(2)
    await world.start()
    group = await im.joined(im.group())
    opening = await im.say(im.admin, "first", group=group, mention=True)
    await im.wait_for(says("echo: "))
    await im.say(im.admin, "second", group=group, thread=opening.id)
    assert (await im.wait_for(says("second"))).thread == opening.id

    root = await im.say(other, "Disk is ful", group=group)
    await im.edit(root, "Disk is full on db7")
    await im.say(other, "since noon", group=group, thread=root.id)
    await im.send(im.admin, {"msgtype": "m.notice", "body": "Sayso: a bot's words"}, group)
    await im.say(im.admin, "why", group=group, thread=root.id, mention=True)
    await im.wait_for(lambda post: post.thread == root.id)
    asked = texts(world.model.requests[-1], "user")[-1]
    assert "User 2: Disk is full on db7" in asked and "User 2: since noon" in asked
    assert len(world.rows("SELECT 1 FROM runs")) == 3


async def test_an_answer_streams_into_one_message_and_follows_an_edit(world, im):
    await world.start()
    answer = "**Bold** @room <b>x</b> " + "word " * 40
    world.model.on("stream", Reply(answer, pace=0.03))
    await im.say(im.admin, "stream")
    post = await im.wait_for(lambda post: post.edits and not post.text.endswith("…"))
    assert im.messages() == [post] and post.wire["content"]["m.mentions"] == {}
    html = post.wire["content"]["formatted_body"]
    assert html.startswith("<strong>Bold</strong> @room &lt;b&gt;x&lt;/b&gt; word")

    await world.stop()
    await im.edit(await im.say(im.admin, "a tpyo"), "a typo")
    await im.delete(await im.say(im.admin, "never mind"))
    await world.start()
    await im.wait_for(says("a typo"))
    assert not any("never mind" in str(request) for request in world.model.requests)


async def test_files_and_voice_notes_are_encrypted_both_ways(world, im):
    async def hear(request):
        return web.json_response({"text": (await request.post())["file"].file.read().decode()})

    (app := web.Application()).router.add_post("/audio/transcriptions", hear)
    async with TestServer(app) as server:
        await world.start(voice={"base_url": str(server.make_url("/"))})
        send = call("send_file", path="attachments/payroll.txt")
        world.model.intercept = lambda _: send if len(world.model.requests) == 1 else None
        caption = {"filename": "payroll.txt", "body": "send it back"}
        await im.send_file(im.admin, "payroll.txt", b"salary figures", "text/plain", **caption)
        await im.until(im.files)
        voice = {"msgtype": "m.audio", "org.matrix.msc3245.voice": {}}
        await im.send_file(im.admin, "voice.ogg", b"book a room", "audio/ogg", **voice)
        await im.wait_for(says("book a room"))

    assert "send it back" in texts(world.model.requests[0], "user")[0]
    assert texts(world.model.requests[-1], "user")[-1].endswith("transcript:]\nbook a room")
    assert im.files() == [("payroll.txt", b"salary figures")]
    assert im.synapse.holds(im.admin)  # So the search below does look at what the server stores.
    assert not im.synapse.holds("salary figures") and not im.synapse.holds("book a room")
    assert world.gateway.engine.node.channels["matrix"].channel.abilities.upload_bytes == 2**20


async def test_a_stranger_is_paired_before_the_bot_joins_and_cannot_add_it_to_a_group(world, im):
    stranger = im.user(2)
    await world.start()
    group = await im.invite_bot(stranger, direct=False)
    await im.say(stranger, "let me in")
    request = await im.wait_for(says("asks to chat"), im.admin)
    await im.until(lambda: im.bot not in im.client(stranger).rooms[group].users)
    assert im.rooms_of_bot() == [request.wire["room"]]

    await world.start()  # The invitation is still known.
    await im.press(im.admin, request, "Let in")
    welcome = await im.wait_for(says("You have been let in"), stranger)
    await im.wait_for(says("echo: let me in"), stranger)
    assert sorted(im.rooms_of_bot()) == sorted(p.wire["room"] for p in (request, welcome))
    await im.say(im.admin, f"!people remove {stranger}")
    await im.wait_for(says(f"Removed matrix:{stranger}"))


async def test_the_code_makes_the_first_admin_and_history_is_not_answered(world, synapse):
    im = await world.matrix(synapse, encrypted=False, admins=[])
    await world.start()
    code = world.engine.node.channels["matrix"].inbound.access_gate.claim_code
    await im.say(im.admin, code)
    await im.wait_for(says("now this bot's admin"))

    group = await im.invite_bot(im.admin, direct=False, invites=False, name="Old")
    await im.say(im.admin, "from before", group=group, mention=True)
    await im.run(im.client(im.admin).room_invite(group, im.bot))
    await im.say(im.admin, "from after", group=group, mention=True)
    await im.wait_for(says("from after"))
    assert world.rows("SELECT content FROM runs") == [("from after",)]


async def test_a_direct_chat_that_someone_else_enters_is_private_no_more(world, im):
    other = im.user(2)
    await world.start()
    world.model.on("go", mark("m"), "the private answer")
    said = await im.say(im.admin, "go")
    await im.wait_for(card)
    await im.run(im.client(im.admin).room_invite(said.wire["room"], other))
    await im.say(im.admin, "!whoami", group=said.wire["room"], mention=True)
    await im.wait_for(says(said.wire["room"]))

    [request] = await world.api.pending()
    await im.say(im.admin, f"!approve {request['approvalId']}", group=said.wire["room"])
    answer = await im.wait_for(says("the private answer"))
    assert answer.wire["room"] != said.wire["room"]
    im.undecrypted.clear()  # The newcomer has no key to what was said before.


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("m.room.join_rules", {"join_rule": "public"}),
        ("m.room.history_visibility", {"history_visibility": "world_readable"}),
    ],
)
async def test_a_room_that_is_open_to_others_is_no_direct_chat(world, synapse, kind, content):
    im = await world.matrix(synapse, encrypted=False)
    room = await im.invite_bot(im.admin)
    await im.run(im.client(im.admin).room_put_state(room, kind, content))
    await world.start()
    await im.joined(room)
    await im.say(im.admin, "!whoami", group=room, mention=True)
    assert room in (await im.wait_for(says(im.admin))).text  # Only a group's id is given.


async def test_a_group_that_claims_to_be_a_direct_chat_is_left(world, synapse):
    im = await world.matrix(synapse, encrypted=False, admins=[])
    room = await im.invite_bot(im.admin)
    await im.run(im.client(im.admin).room_invite(room, im.user(2)))
    await world.start()
    await eventually(lambda: any(path.endswith("/leave") for _, path in im.proxy.requests))
    await im.until(lambda: not im.rooms_of_bot())


@pytest.mark.parametrize("change", ["encryption", "a third person"])
async def test_a_change_that_no_sync_has_shown_yet_leaks_nothing(
    world, synapse, monkeypatch, change
):
    im = await world.matrix(synapse, encrypted=False)
    await world.start()
    world.model.on("go", Reply(f"the secret after {change}", before=(gate := asyncio.Event())))
    room = await im.invite_bot(im.admin, direct=change != "encryption")
    await im.say(im.admin, "go", group=room, mention=True)
    await eventually(lambda: world.model.requests)

    im.proxy.syncs_flow.clear()
    monkeypatch.setattr(rooms, "FRESH_SECONDS", 3600 if change == "encryption" else 0)
    client = im.client(im.admin)
    if change == "encryption":
        await im.run(client.room_put_state(room, ENCRYPTION["type"], ENCRYPTION["content"]))
    else:
        await im.run(client.room_invite(room, im.user(2)))
    gate.set()

    answer = await im.wait_for(says("the secret"))
    assert (answer.wire["room"] == room) == (change == "encryption")
    assert not synapse.holds(f"the secret after {change}")


async def test_a_gap_after_downtime_is_read_whole_and_in_order(world, im, monkeypatch):
    monkeypatch.setattr(sync, "FILTER", sync.FILTER.replace('"limit":50', '"limit":2'))
    await world.start()
    await im.say(im.admin, "hello")
    await im.wait_for(says("echo: hello"))
    await world.stop()
    for number in range(6):
        await im.say(im.admin, f"missed {number}")
    await world.start()
    await im.wait_for(says("missed 5"))
    assert [post.text for post in im.messages()[1:]] == [f"echo: missed {n}" for n in range(6)]


async def test_a_lost_answer_to_a_send_or_to_a_key_repeats_and_loses_nothing(world, im):
    await world.start()
    for number, part in enumerate(("/sendToDevice/", "/send/")):
        im.proxy.lose_answer_to, before = part, len(im.proxy.requests)
        await im.say(im.admin, f"try {number}")
        # aiohttp repeats a request once by itself, so a third is the outbox's.
        await eventually(lambda: sum(part in p for _, p in im.proxy.requests[before:]) > 2)  # noqa: B023
        im.proxy.lose_answer_to = None
        await world.all_sent()
    assert [(post.text, post.edits) for post in im.messages()] == [
        ("echo: try 0", 0),
        ("echo: try 1", 0),
    ]


async def test_a_message_without_its_key_is_reported_and_read_when_the_key_comes(world, im):
    await world.start()
    await im.joined(await im.invite_bot(im.admin))
    im.proxy.hold_keys = True
    await im.say(im.admin, "locked")
    await im.wait_for(says("I could not decrypt a message from User 1"))
    await world.start()

    im.proxy.hold_keys = False
    await im.say(im.admin, "later")
    await im.wait_for(says("echo: later"))
    assert [post.text for post in im.messages()[1:]] == ["echo: locked", "echo: later"]
    await eventually(lambda: not world.rows("SELECT 1 FROM channel_state WHERE person_id > ''"))


async def test_a_new_device_of_a_person_gets_the_next_message(world, im):
    await world.start()
    await im.say(im.admin, "one")
    await im.wait_for(says("echo: one"))
    await im.new_device(im.admin)
    await im.say(im.admin, "two")
    await im.wait_for(says("echo: two"))


async def test_keys_are_encrypted_outlive_a_restore_and_need_a_new_token_if_lost(world, im):
    await world.start()
    await im.say(im.admin, "one")
    await im.wait_for(says("echo: one"))
    assert all(v.startswith("encrypted:") for [v] in world.rows("SELECT value FROM channel_state"))
    backup = world.folder / "backup.tar"
    assert (await world.command("backup", backup))[0] == 0
    im.client(im.admin).invalidate_outbound_session(im.direct_room(im.admin))
    await im.say(im.admin, "two")  # Its key is not in the backup.
    await im.wait_for(says("echo: two"))
    await world.stop()
    status, output = await world.command("restore", backup)
    assert status == 0 and "new token" not in output, output
    await world.start()
    await im.say(im.admin, "three")
    await im.wait_for(says("echo: three"))

    await world.stop()
    (world.data / "secret_key").unlink()
    assert "What channels.matrix had stored" in (await world.command("reset-key"))[1]
    await world.start(ready=False)

    async def is_refused():
        return "log the bot in again" in (await health(world))["channels"]["matrix"]

    await eventually(is_refused)
    world.channels["matrix"]["token"] = im.synapse.log_in(im.bot)["access_token"]
    await world.start()
    await im.say(im.admin, "four")
    await im.wait_for(says("echo: four"))
    assert [post.text for post in im.messages()] == [
        f"echo: {word}" for word in ("one", "two", "three", "four")
    ]


async def test_a_rate_limit_and_a_missing_permission_show_in_health(world, im):
    im.synapse.limit_rate(im.bot, per_second=1, burst=1)
    await world.start()
    for number in range(3):
        await im.say(im.admin, f"message {number}")
    await im.wait_for(says("message 2"))
    assert len(im.messages()) == 3 and "rate limited" in (await health(world))["sending"]["matrix"]
    assert world.engine.node.channels["matrix"].channel.abilities.courtesies_per_minute < 12

    im.block(im.admin)
    await im.say(im.admin, "muted")
    [[error]] = await eventually(lambda: world.rows("SELECT error FROM outbox WHERE error > ''"))
    assert "M_FORBIDDEN" in error and "permission" in (await health(world))["sending"]["matrix"]
    assert await world.api.is_ready()
    status, output = await world.command("doctor")
    assert f"The token is {im.bot}'s" in output and "The bot may not write in" in output, status


async def test_a_wrong_token_shows_in_health_and_takes_nothing_else_down(world, synapse):
    await world.matrix(synapse, token="syt_wrong-secret")
    telegram = await world.platform("telegram")
    await world.start(ready=False)

    async def is_refused():
        return "refused `token`" in (await health(world))["channels"]["matrix"]

    await eventually(is_refused)
    await telegram.say(telegram.admin, "hello")
    await telegram.wait_for(says("echo: hello"))
    status, output = await world.command("doctor")
    assert status == 1 and "refused the token" in output and "wrong-secret" not in output


async def test_a_bots_notice_starts_a_run_whose_card_mentions_the_approver(world, synapse):
    im = await world.matrix(synapse, encrypted=False)
    pager, group = im.user(2), im.group()
    approver = f"matrix:{im.admin}"
    trigger = {"chat": f"matrix:{group}", "person": approver, "bot": pager, "prompt": "Triage it."}
    rule = {"tool": "shell", "action": "ask", "approvers": [approver]}
    world.model.on("Triage it.", mark("m"), "Looked.")
    await world.start(triggers={"pager": trigger}, guard=[rule])
    await im.joined(group)
    alert = await im.send(pager, {"msgtype": "m.notice", "body": "db down"}, group)
    shown = await im.wait_for(card, group)
    assert (shown.thread, shown.notified) == (alert.id, [im.admin])
    await im.say(im.admin, "!deny not now", group=group, thread=alert.id)
    await im.wait_for(says("Looked."))

    directory = world.engine.node.channels["matrix"].directory
    assert await directory.ids_named("ops") == [group] and await directory.may_write(group, pager)
    lines = await directory.recent(Address("matrix", group), 10)
    assert [(line.author, line.text) for line in lines] == [("User 2", "db down")]


async def test_init_asks_for_the_homeserver_and_the_token_and_checks_them(world, synapse):
    im = await world.matrix(synapse)
    world.model.on("Call the tool ping now.", call("ping"))
    model = ["server", world.model.url, "fake", "", API_KEY]
    typed = [*model, "matrix", im.settings["homeserver"], "syt_wrong", im.token, "none"]
    status, output = await world.command("init", typed="\n".join(typed) + "\n")
    assert status == 0 and "refused the token" in output and f"{im.bot}'s" in output, output
    assert im.token in config.load(world.config, {}).secrets and im.token not in output
    assert not any(path.endswith(("/sync", "/upload")) for _, path in im.proxy.requests)


async def test_a_channel_from_the_console_keeps_its_keys_when_it_is_replaced(world, im):
    table, path = world.channels.pop("matrix"), "/api/v1/settings/channels/chat"
    api = await world.start()
    await api.data("POST", path, table)
    await eventually(api.is_ready)
    await im.say(im.admin, "one")
    await im.wait_for(says("echo: one"))
    await api.data("PUT", path, table | {"language": "zh"})
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    await im.react(im.admin, await im.wait_for(says("添加表情回应来选择：✅")), "✅\ufe0f")
    await im.wait_for(says("done"))


async def test_erasing_a_person_deletes_what_the_channel_kept_of_them(world, im):
    stranger = im.user(2)
    await world.start()
    await im.invite_bot(stranger)
    theirs = f"SELECT 1 FROM channel_state WHERE person_id = 'matrix:{stranger}'"
    await eventually(lambda: world.rows(theirs))
    status, output = await world.command("erase", f"matrix:{stranger}", "--yes")
    assert status == 0 and not world.rows(theirs), output
