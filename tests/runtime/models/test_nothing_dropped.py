"""Nothing that a person or the model said is dropped silently."""

import asyncio
import base64
import re

from sayso.runtime.models.projection import clip
from tests.fakes.model import Reply, call, texts
from tests.fakes.platform import Upload
from tests.runtime.models.test_compaction import summarise_as, summarises
from tests.support.api import at, eventually
from tests.support.team import card, says
from tests.support.world import allow, mark

REFUSED = Reply("No summaries.", status=400)


def attached(name, data):
    return {"name": name, "data": base64.b64encode(data).decode()}


def saying(text, reply):
    return Reply(text, reply.calls)


def with_window(world, tokens):
    return {"models": {"default": world.model.settings | {"context_tokens": tokens}}}


async def test_words_beside_calls_reach_the_chat_once_and_in_order(world, im):
    await world.start()
    first, second = saying("FIRST", call("list_files")), saying("SECOND", mark("m"))
    world.model.on("go", first, second, saying("THIRD", call("current_time")), "FOURTH")
    await im.say(im.admin, "go")
    await im.click(im.admin, await im.wait_for(card), "Approve")
    await im.wait_for(says("FOURTH"))
    await world.all_sent()
    shown = " ".join(post.text for post in im.messages())
    assert re.findall("FIRST|SECOND|THIRD|FOURTH", shown) == ["FIRST", "SECOND", "THIRD", "FOURTH"]


async def test_words_beside_a_call_outlast_a_failure(world):
    im = await world.platform("telegram")
    await world.start()
    world.model.on("go", saying("The disk is full.", call("list_files")), REFUSED)
    await im.say(im.admin, "go")
    assert "The disk is full." in (await im.wait_for(says("could not answer"))).text


async def test_the_model_sees_the_answer_that_was_stopped(world):
    api = await world.start()
    world.model.on("go", Reply("Option one. Option two.", midway=asyncio.Event()))
    async with api.watch(at("new", "chat?stream=true"), {"content": "go"}) as stream:
        run = (await stream.until("content_delta"))[0].data
        await eventually(
            lambda: world.engine.node.hub.partial_answer(run["sessionId"]).text.endswith(".")
        )
        await api.data("POST", at(run, "cancel"), {})
    await api.chat("take that one", run)
    cut = "Option one.\n\n[The answer was cut short here. Stopped by admin.]"
    assert texts(world.model.requests[-1], "assistant") == [cut]


async def test_an_instruction_brings_its_files(world):
    im = await world.platform("telegram")
    api = await world.start()
    world.model.on("go", held := Reply(calls=call("current_time").calls, before=asyncio.Event()))
    await im.say(im.admin, "go")
    await world.model.asked("go")
    await im.say(im.admin, "/steer use this", files=[Upload("a.txt", b"CHAT-FILE")])
    await im.wait_for(says("take that in"))
    run = await api.submit("go")
    await world.model.asked("go", 2)
    body = {"content": "", "attachments": [attached("b.txt", b"HTTP-FILE")]}
    await api.data("POST", at(run, "steer"), body)
    held.before.set()
    await im.wait_for(says("CHAT-FILE"))
    assert (await api.reaches(run, "COMPLETED"))["content"].count("HTTP-FILE") == 1


async def test_an_edit_can_add_a_file_to_those_that_it_had(world):
    api = await world.start()
    run = await api.chat("read", attachments=[attached("a.txt", b"OLD-FILE")])
    more = {"attachments": [attached("b.txt", b"NEW-FILE")], "keepAttachments": True}
    run = await api.chat("read both", run, replacesTurnId=run["turnId"], **more)
    assert re.findall(r"\w+-FILE", run["content"]) == ["OLD-FILE", "NEW-FILE"]


async def test_a_message_that_a_full_queue_refused_can_be_sent_again(world):
    api = await world.start(limits={"max_queued_per_session": 1})
    world.model.on("slow", held := Reply("done", before=asyncio.Event()))
    first = await api.submit("slow")
    await world.model.asked("slow")
    queued = await api.submit("queued", first)
    assert (await api.submit("late", first, clientMessageId="m"))["status"] == "FAILED"
    held.before.set()
    await api.reaches(queued, "COMPLETED")
    run = await api.chat("late", first, clientMessageId="m")
    assert (
        run["content"] == "echo: late" and await api.chat("late", first, clientMessageId="m") == run
    )


async def test_turns_before_a_very_long_run_reach_the_model_or_a_summary(world):
    api = await world.start(guard=[allow("shell")], limits={"summarize_after_results": 10_000})
    run = await api.chat("Never touch FIRST-RULE.")
    batches = [Reply(calls=[("list_files", {"path": "./" * n + "."})] * 110) for n in range(5)]
    world.model.on("work", *batches, "done")
    await api.chat("work", run)
    world.model.requests.clear()
    await api.chat("next", run)
    assert "FIRST-RULE" in str(world.model.requests)


async def test_a_failed_summary_drops_no_turn_that_fits(world):
    api = await world.start()
    summarise_as(world, REFUSED)
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"n{n}"} for n in range(1999)]
    body = {"model": "assistant", "messages": messages}
    async with api.request("POST", "/v1/chat/completions", body) as response:
        assert (await response.json())["sayso"]["notices"] == []
    assert len(world.model.requests[-1]["messages"]) == 2000


async def test_a_long_transcript_is_summarised_whole(world):
    api = await world.start()
    summarise_as(world, Reply("gist"))
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"n{n}"} for n in range(1999)]
    await api.request("POST", "/v1/chat/completions", {"model": "assistant", "messages": messages})
    heard = {message["content"] for r in world.model.requests for message in r["messages"]}
    assert heard >= {message["content"] for message in messages}
    assert sum(map(summarises, world.model.requests)) == 1


async def test_the_sender_is_told_of_turns_that_no_longer_fit(world):
    api, run = await world.start(**with_window(world, 8000)), "new"
    summarise_as(world, REFUSED)
    for number in range(20):
        run = await api.chat(f"turn{number} " + "word " * 200, run)
        assert bool(run["notices"]) == ("turn0 " not in str(world.model.requests[-1]))
    missing = 39 - len(world.model.requests[-1]["messages"][1:])
    assert f"not shown the oldest {missing} of its messages" in run["notices"][0]


async def test_the_sender_is_told_how_much_of_a_long_message_was_left_out(world):
    api = await world.start(**with_window(world, 8000))
    world.model.intercept = lambda request: Reply("ok")
    [notice] = (await api.chat("漢" * 20_000))["notices"]
    sent = texts(world.model.requests[-1], "user")[0].count("漢")
    assert f"so {20_000 - sent:,} characters in its middle were left out" in notice


def test_the_count_of_characters_left_out_adds_up_over_several_cuts():
    for limits in ((5000, 1000, 200), (1000, 1010), (1000, 990)):
        text = "é" * 100_000
        for limit in limits:
            text = clip(text, limit)
        [count] = re.findall(r"\[(\d+) characters left out\]", text)
        assert int(count) + text.count("é") == 100_000
