"""A client that repeats a streaming request with `Last-Event-ID` sends no message again."""

import asyncio

import pytest

from tests.fakes.model import Reply
from tests.support.api import at
from tests.support.team import client
from tests.support.world import allow, mark

STREAM = "/api/v1/agents/1/chat/stream?message=go"
REQUESTS = {
    "named": (f"{STREAM}&conversationId=page", None),
    "unnamed": (STREAM, None),
    "post": (at("new", "chat?stream=true"), {"content": "go"}),
}


async def status(api, path, body, after):
    headers = {"Last-Event-ID": str(after)}
    async with api.request("POST" if body else "GET", path, body, headers=headers) as response:
        return response.status


@pytest.mark.parametrize(("path", "body"), REQUESTS.values(), ids=REQUESTS)
async def test_a_reconnect_resumes_the_stream_and_ends_with_the_run(world, path, body):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("m"), held := Reply("done", before=asyncio.Event()))
    async with api.watch(path, body) as stream:
        first = await stream.until("tool_call_end")
    held.before.set()
    api = await world.start()
    rest = await api.frames(path, body, after=first[-1].id)
    numbers = [frame.id for frame in first + rest if frame.id]
    assert numbers == list(range(1, len(numbers) + 1)) and rest[-1].data["content"] == "done"
    assert await status(api, path, body, numbers[-1]) == 204
    assert await status(await client(world, "bob"), path, body, numbers[-1]) == 404
    assert (world.marks("m"), len(world.rows("SELECT id FROM runs"))) == (1, 1)


async def test_a_reconnect_waits_for_an_approval(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    paused = (await api.frames(STREAM))[-1]
    async with api.watch(STREAM, after=paused.id) as stream:
        await api.decide(paused.data)
        assert (await stream.until())[-1].data["content"] == "done"


async def test_the_same_words_sent_again_are_a_new_turn_with_a_stream_of_its_own(world):
    api, path = await world.start(), REQUESTS["named"][0]
    first, second = await api.frames(path), await api.frames(path)
    assert first[-1].data["runId"] != second[-1].data["runId"]
    assert await api.frames(path, after=first[-2].id) == first[-1:]


async def test_a_browser_has_an_id_before_the_run_s_first_event(world):
    api = await world.start()
    async with api.request("GET", STREAM, headers={"Accept": "text/event-stream"}) as response:
        assert (await response.text()).startswith(": connected\n\nid: 0\n\n")
    assert (await api.frames(STREAM, after=0))[-1].type == "complete"
    assert len(world.model.requests) == 1


async def test_a_reconnect_may_name_the_session_that_its_first_request_made(world):
    api = await world.start()
    body = {"content": "go", "clientMessageId": "c"}
    first = await api.frames(at("new", "chat?stream=true"), body)
    again = await api.frames(at(first[-1].data, "chat?stream=true"), body, after=1)
    assert (again[-1].type, len(world.model.requests)) == ("complete", 1)
