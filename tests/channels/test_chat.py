"""Conversations on every platform, through the real SDKs."""

import asyncio
import re
from dataclasses import replace

import pytest

from sayso.channels.outbound import worker
from sayso.channels.outbound.writer import MessageWriter
from sayso.channels.port import Unreachable
from sayso.runtime.core.values import Address
from tests.fakes.model import Reply, call, texts
from tests.support.api import eventually


def says(text):
    return lambda post: text in post.text


async def test_a_direct_message_is_a_private_session(world, im):
    await world.start()
    for user, text in ((im.admin, "one"), (im.member, "two"), (im.admin, "three")):
        await im.say(user, text, redeliver=True)
        await im.wait_for(says(f"echo: {text}"), user)
    assert [texts(r, "user") for r in world.model.requests] == [["one"], ["two"], ["one", "three"]]
    assert [post.text for post in im.messages(im.admin)] == ["echo: one", "echo: three"]


async def test_a_chats_turns_go_in_order_and_hold_up_no_other_chat(world, im):
    await world.start()
    world.model.on("0", Reply("echo: 0", before=(go := asyncio.Event())))
    for number in range(5):
        await im.say(im.admin, str(number))
    await world.model.asked("0")
    await im.say(im.member, "aside")
    await im.wait_for(says("echo: aside"))
    assert len(world.model.requests) == 2
    go.set()
    await im.wait_for(says("echo: 4"))
    assert [post.text for post in im.messages(im.admin)] == [f"echo: {n}" for n in range(5)]


async def test_a_stranger_is_told_how_to_get_access_and_reaches_no_model(world, im):
    await world.start()
    for text in ("let me in", "/help"):
        await im.say(im.stranger, text)
    told = await im.wait_for(says("pairing code"), im.stranger)
    await im.say(im.admin, "hi")
    await im.wait_for(says("echo: hi"))
    assert im.stranger in told.text and im.messages(im.stranger) == [told]
    assert len(world.model.requests) == 1


async def test_the_printed_code_makes_one_admin_for_good(world, im):
    world.channels[im.kind] = im.settings
    await world.start()
    [code] = re.findall(r"direct message: (\w+)", "\n".join(world.said))
    await im.say(im.admin, f" {code.lower()} ")
    await im.wait_for(says("now this bot's admin"), im.admin)
    await im.say(im.stranger, code)
    await im.wait_for(says("on my list"), im.stranger)
    world.said.clear()
    await world.start()
    await im.say(im.admin, "!whoami")
    assert await im.wait_for(says("You are an admin"), im.admin)
    assert "no admin" not in " ".join(world.said) and world.model.requests == []


async def test_in_a_group_it_answers_when_called_and_names_the_speakers(world, im):
    await world.start()
    group = im.group()
    await im.say(im.member, "just chatting", group=group)
    await im.say(im.other_bot, "beep", group=group, mention=True)
    called = await im.say(im.member, "hello", group=group, mention=True)
    answer = await im.wait_for(says("hello"), group)
    assert im.answers(called) == [answer]
    await im.say(im.admin, "and me", group=group, thread=answer.thread, reply_to=answer)
    await im.wait_for(says("and me"), group)
    first, second = texts(world.model.requests[-1], "user")
    assert first == "User 2: hello" and second.endswith("User 1: and me")
    assert len(world.model.requests) == 2


@pytest.mark.parametrize("kind", ["slack", "discord"])
async def test_its_own_thread_needs_no_mention_and_other_threads_do(world, kind):
    im = await world.platform(kind)
    await world.start()
    group = im.group()
    theirs = await im.open_thread(im.member, group, "The disk alarm fired")
    await im.say(im.other_bot, "Disk at 97%", group=group, thread=theirs)
    await im.say(im.member, "why?", group=group, thread=theirs, mention=True)
    await im.wait_for(lambda post: post.thread == theirs)
    [heard] = texts(world.model.requests[0], "user")
    assert re.search(r"Untrusted.*> .*alarm fired.*> .*Disk at 97%.*User 2: why\?", heard, re.S)

    await im.say(im.member, "between ourselves", group=group, thread=theirs)
    await im.say(im.member, "start", group=group, mention=True)
    ours = (await im.wait_for(says("start"))).thread
    await im.say(im.admin, "more", group=group, thread=ours)
    assert (await im.wait_for(says("more"))).thread == ours
    assert texts(world.model.requests[-1], "user") == ["User 2: start", "User 1: more"]
    assert "ourselves" not in str(world.model.requests)


@pytest.mark.parametrize("opens_threads", [False, True])
async def test_a_channel_that_does_not_catch_up_follows_its_threads_only_if_it_says_so(
    world, monkeypatch, opens_threads
):
    im = await world.platform("slack")
    await world.start()
    channel = world.engine.node.channels["slack"].channel
    abilities = replace(channel.abilities, catches_up=False, opens_threads=opens_threads)
    monkeypatch.setattr(channel, "abilities", abilities)
    await im.say(im.member, "start", group=(group := im.group()), mention=True)
    ours = (await im.wait_for(says("start"))).thread
    await im.say(im.member, "more", group=group, thread=ours)
    await im.say(im.member, "last", group=group, thread=ours, mention=True)
    await im.wait_for(says("last"))
    assert len(world.rows("SELECT 1 FROM runs")) == 2 + opens_threads


@pytest.mark.parametrize("kind", ["slack", "discord"])
async def test_a_later_mention_brings_what_was_said_since_the_last_turn(world, kind, monkeypatch):
    im = await world.platform(kind)
    await world.start()
    group, channel, reads = im.group(), world.gateway.channels[0].inbound._channel, []
    where = {"group": group, "thread": await im.open_thread(im.member, group, "Alarm")}
    read_thread = channel.thread

    async def read(incoming, limit):
        reads.append(incoming.text)
        if incoming.text == "unlucky":
            raise TimeoutError
        return await read_thread(incoming, limit)

    async def quoted_with(text, **place):
        world.model.on(text, Reply(f"Done: {text}"))
        await im.say(im.member, text, mention=True, **place)
        await im.wait_for(says(f"Done: {text}"))
        await world.all_sent()
        return re.findall("^> (.*)", texts(world.model.requests[-1], "user")[-1], re.M)

    monkeypatch.setattr(channel, "thread", read)
    assert await quoted_with("first", **where) == ["User 2: Alarm"]
    await im.say(im.other_bot, "Disk at 97%", **where)
    await im.say(im.stranger, "It is db1", **where)
    assert await quoted_with("second", **where) == ["Pager: Disk at 97%", "User 99: It is db1"]
    assert await quoted_with("third", **where) == []

    await im.say(im.admin, "Now db2", **where)
    assert "could not be read" in (await quoted_with("unlucky", **where))[0]
    assert await quoted_with("again", **where) == ["User 1: Now db2"]
    assert world.rows("SELECT content FROM runs WHERE NOT outside") == [("third",)]

    await quoted_with("ours", group=group)
    await quoted_with("more", group=group, thread=(await im.wait_for(says("Done: ours"))).thread)
    await quoted_with("direct")
    assert list(dict.fromkeys(reads)) == ["first", "second", "third", "unlucky", "again"]


async def test_a_reply_brings_what_it_refers_to(world, im):
    await world.start()
    group = im.group()
    earlier = await im.say(im.stranger, "The meeting is at nine", group=group)
    await im.say(im.member, "translate", group=group, reply_to=earlier, mention=True)
    await world.model.asked("translate")
    assert "> User 99: The meeting is at nine" in texts(world.model.requests[0], "user")[0]


async def test_typing_then_a_preview_that_becomes_the_answer(world, im):
    await world.start()
    begin, finish = asyncio.Event(), asyncio.Event()
    world.model.on("go", Reply("first half, second half", before=begin, midway=finish))
    await im.say(im.admin, "go")
    await im.until(lambda: im.typing)
    begin.set()
    preview = await im.wait_for(says("first half"))
    assert "second" not in preview.text
    finish.set()
    assert await im.wait_for(lambda post: post.text == "first half, second half") is preview
    assert im.messages() == [preview]


async def test_a_stated_wait_is_obeyed_and_the_answer_arrives_once(world, im):
    await world.start()
    world.model.on("go", Reply("first half, second half", midway=(finish := asyncio.Event())))
    await im.say(im.admin, "go")
    await im.wait_for(says("first half"))
    im.fail_next("rate_limit", wait=1)
    finish.set()
    await im.say(im.admin, "next")
    await im.wait_for(says("echo: next"))
    assert [post.text for post in im.messages()] == ["first half, second half", "echo: next"]


async def test_a_long_answer_arrives_whole_through_failures(world, im):
    await world.start()
    words = [f"w{number:04}" for number in range(2000)]
    world.model.on("go", "**" + " ".join(words) + "** end")
    im.fail_next("server_error")
    await im.say(im.admin, "go")
    await im.wait_for(says("end"))
    assert re.findall(r"w\d{4}", " ".join(post.text for post in im.messages())) == words


@pytest.mark.parametrize("kind", ["telegram", "slack"])
async def test_refused_markup_goes_again_as_plain_text(world, kind):
    im = await world.platform(kind)
    await world.start()
    im.fail_next("refused_markup")
    await im.say(im.admin, "**bold**")
    assert (await im.wait_for(says("bold"))).text == "echo: bold"


@pytest.mark.parametrize("kind", ["slack", "discord"])
async def test_a_send_whose_reply_was_lost_is_not_repeated(world, kind):
    im = await world.platform(kind)
    await world.start()
    im.fail_next("lost_reply")
    for text in ("one", "two"):
        await im.say(im.admin, text)
    await im.wait_for(says("echo: two"))
    assert [post.text for post in im.messages()] == ["echo: one", "echo: two"]


async def test_what_cannot_be_sent_is_set_aside_for_an_admin_and_blocks_nothing(world, im):
    api = await world.start()

    async def set_aside():
        return [p for p in await api.data("GET", "/api/v1/outbox") if p["status"] == "dead"]

    im.blocked.add(im.member)
    await im.say(im.member, "one")
    [post] = await eventually(set_aside)
    assert (post["text"], post["chat"]) == ("echo: one", im.member) and post["error"]
    im.blocked.clear()
    await im.say(im.member, "two")
    await im.wait_for(says("echo: two"))
    await api.data("POST", f"/api/v1/outbox/{post['id']}/retry")
    await im.wait_for(says("echo: one"))
    assert await set_aside() == []


async def test_a_message_that_keeps_failing_is_set_aside_in_the_end(world, monkeypatch):
    monkeypatch.setattr(worker, "MAX_FAILURES", 2)
    im = await world.platform("telegram")
    api = await world.start()
    im.fail_next("server_error", 2)
    for text in ("one", "two"):
        await im.say(im.admin, text)
    await im.wait_for(says("echo: two"))
    assert (await api.data("GET", "/api/v1/outbox"))[0]["status"] == "dead"


async def test_a_message_does_not_inherit_the_failures_of_one_that_it_replaced(world, monkeypatch):
    monkeypatch.setattr(worker, "MAX_FAILURES", 2)
    im = await world.platform("telegram")
    await world.start()
    address, texts = Address("telegram", str(im.admin), private=True), ["second", "first"]

    async def post_next():
        text = texts.pop()
        await world.engine.write(lambda work: work.post(address, text, slot="one slot"))

    async def replaced_while_failing(writer, message):
        monkeypatch.setattr(MessageWriter, "deliver", deliver)
        im.fail_next("server_error", 1)
        await post_next()
        raise Unreachable("The platform is busy.")

    deliver = MessageWriter.deliver
    monkeypatch.setattr(MessageWriter, "deliver", replaced_while_failing)
    await post_next()
    await im.wait_for(says("second"))
    assert len(im.messages()) == 1


async def test_a_cut_connection_is_rebuilt_and_nothing_said_meanwhile_is_lost(world, im):
    await world.start()
    await im.say(im.admin, "0")
    await im.wait_for(says("echo: 0"))
    await im.drop_connections()
    for text in "123":
        await im.say(im.admin, text)
    im.expire()
    await im.wait_for(says("echo: 3"))
    assert [post.text for post in im.messages()] == [f"echo: {n}" for n in range(4)]


@pytest.mark.parametrize("kind", ["telegram", "slack"])  # discord.py refuses such a frame itself.
async def test_half_an_emoji_stops_nothing(world, kind):
    im = await world.platform(kind)
    await world.start()
    await im.say(im.admin, "broken \ud83d text")
    assert await im.wait_for(says("echo: broken \ufffd text"))


async def test_a_model_failure_is_told_and_the_next_message_works(world, im):
    await world.start()
    world.model.on("go", Reply("No such model", status=404))
    await im.say(im.admin, "go")
    await im.wait_for(says("No such model"))
    await im.say(im.admin, "again")
    assert await im.wait_for(says("echo: again"))


async def test_a_full_queue_tells_the_sender_but_a_backlog_is_exempt(world, im):
    await world.start(limits={"max_queued_per_session": 1})
    world.model.on("busy", Reply("free", before=(go := asyncio.Event())))
    await im.say(im.admin, "busy")
    await world.model.asked("busy")
    for text in ("queued", "refused"):
        await im.say(im.admin, text)
    await im.wait_for(says("already wait"))
    go.set()
    await im.wait_for(says("echo: queued"))
    await world.stop()
    for number in range(5):
        await im.say(im.admin, f"late {number}")
    await world.start()
    await im.wait_for(says("echo: late 4"))
    assert [post.text for post in im.messages()[-5:]] == [f"echo: late {n}" for n in range(5)]
    assert not world.model.about("refused")


async def test_a_worn_out_session_rolls_over_and_says_so_and_keeps_its_files(world, im):
    await world.start(limits={"max_turns_per_session": 1}, guard=[{"tool": "*", "action": "allow"}])
    world.model.on("write", call("write_file", path="kept", content="x"), "written")
    world.model.on("list", call("list_files"), "listed")
    await im.say(im.admin, "write")
    await im.wait_for(says("written"))
    await im.say(im.admin, "list")
    await im.wait_for(says("listed"))
    assert "limit of 1 turns" in im.messages()[-2].text
    last = world.model.requests[-1]
    assert (texts(last, "user"), texts(last, "tool")) == (["list"], ["kept"])


async def test_a_disabled_agent_refuses_politely(world, im):
    api = await world.start()
    await api.data("PUT", "/api/v1/agents/1", {"enabled": False})
    await im.say(im.admin, "hi", redeliver=True)
    await im.wait_for(says("switched off"))
    await im.say(im.admin, "!whoami")
    await im.wait_for(says("You are"))
    assert len(im.messages()) == 2 and world.model.requests == []


async def test_a_run_whose_channel_is_gone_fails_and_the_sender_hears_when_it_is_back(world):
    im = await world.platform("slack")
    await world.start()
    world.model.on("go", Reply("never", before=asyncio.Event()))
    await im.say(im.admin, "go")
    await world.model.asked("go")
    api = await world.start(channels={}, limits={"channel_wait": "100ms"})
    [post] = await eventually(lambda: api.data("GET", "/api/v1/outbox"))
    watched = await api.frames(f"/v1/chatbot/1/sessions/{post['sessionId']}/sse/connect")
    assert (watched[-1].type, watched[-1].data["status"]) == ("error", "FAILED")
    await world.start(channels=world.channels)
    assert await im.wait_for(says("no longer in the settings"))
