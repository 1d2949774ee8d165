"""Connections only watch: they may come late, leave, come back or stall."""

import asyncio

import pytest

from sayso.runtime.node import hub
from sayso.web import http
from tests.fakes.model import API_KEY, Reply, call, delta
from tests.support.api import at, eventually, shown_text
from tests.support.world import mark

pytestmark = pytest.mark.both_databases


def stored(frames):
    return [(frame.id, frame.type) for frame in frames if frame.id]


async def test_a_turns_stream(world):
    api = await world.start()
    world.model.on("go", Reply("Let me look.", call("current_time").calls), "It is late.")
    frames = await api.frames(at("new", "chat?stream=true&sse=sync"), {"content": "go"})
    kinds = [frame.type for frame in frames if frame.type not in ("phase", "snapshot")]
    assert list(dict.fromkeys(kinds)) == [
        *("run_started", "content_delta", "model_call", "tool_call_start", "tool_call_end"),
        *("_usage_final", "complete"),
    ]
    assert [number for number, _ in stored(frames)] == list(range(1, len(stored(frames)) + 1))
    assert shown_text(frames[:-3]) == shown_text(frames) == "It is late."
    assert frames[-1].data == await api.run(frames[-1].data)


async def test_a_watcher_that_leaves_cancels_nothing_and_comes_back_without_a_gap(world):
    api = await world.start()
    world.model.on("go", call("current_time"), Reply("a b c d", midway=(go := asyncio.Event())))
    async with api.watch(at("new", "chat?stream=true"), {"content": "go"}) as first:
        before = await first.until("tool_call_start")
    run = before[-1].data
    await eventually(lambda: [d for d in world.engine.node.hub.drafts.values() if d.text == "a b"])
    async with api.watch(at(run, "sse/connect"), after=before[-1].id) as second:
        assert shown_text(await second.until("snapshot")) == "a b"
        go.set()
        after = await second.until()
    assert shown_text(after[:-3]) == "a b c d"
    trace = await api.frames(at(run, "trace"))
    assert stored(before + after) == stored(trace) and all(frame.id for frame in trace)
    await eventually(lambda: not world.engine.node.hub.mailboxes)


async def test_connecting_shows_the_latest_run_with_its_stored_error_and_then_what_follows(world):
    api = await world.start()
    world.model.on("fail", Reply("Broken", status=400))
    failed = await api.chat("fail", await api.chat("earlier"))
    async with api.watch(at(failed, "sse/connect")) as stream:
        frames = await stream.until()
        assert {frame.data["runId"] for frame in frames} == {failed["runId"]}
        assert frames[-1].type == "error" and "Broken" in frames[-1].data["error"]
        await api.chat("later", failed)
        assert (await stream.until())[-1].data["content"] == "echo: later"


async def test_repeating_a_message_streams_its_run_to_the_true_end(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    body = {"content": "go", "clientMessageId": "x"}
    run = await api.data("POST", at("new", "chat"), body)
    assert (await api.data("POST", at("new", "chat"), body))["status"] == "PAUSED"
    await api.decide(run)
    again = await api.data("POST", at(run, "chat"), body)
    assert (again["runId"], again["content"]) == (run["runId"], "done")
    async with api.watch(at(run, "chat?stream=true"), body) as stream:
        assert (await stream.until("complete"))[0].type == "run_started"
    assert world.marks("m") == 1


@pytest.mark.parametrize("route", ["sse/connect", "trace"])
@pytest.mark.parametrize("nonsense", ["abc", "-1", "1.5", "9" * 40, "²", "999"])
async def test_a_nonsense_last_event_id_is_a_400(world, route, nonsense):
    api = await world.start()
    run = await api.chat("hi")
    assert await api.code("GET", at(run, route), headers={"Last-Event-ID": nonsense}) == 400


async def test_a_quiet_stream_is_kept_alive(world, monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.01)
    api = await world.start()
    async with api.watch(at(await api.chat("hi"), "trace")) as stream:
        await stream.until()
        assert await stream.response.content.readline() == b": keep-alive\n"


async def test_a_stalled_watcher_holds_a_bounded_mailbox_and_still_gets_everything(world):
    api = await world.start()
    first = await api.chat("hi")
    gateway, session_id = world.engine, first["sessionId"]
    stalled = gateway.streams.after(session_id, 0)
    seen = [await anext(stalled)]
    world.model.on("go", "word " * 3000 + "end")
    run = await api.chat("go", first)
    [mailbox] = gateway.node.hub.mailboxes[session_id]
    assert len(mailbox.events) <= hub.MAILBOX_SIZE
    while (seen[-1].type, seen[-1].run_id) != ("complete", run["runId"]):
        seen.append(await anext(stalled))
    await stalled.aclose()
    assert shown_text(seen) == run["content"]
    assert [event.seq for event in seen if event.seq] == list(range(1, seen[-1].seq + 1))


async def test_a_secret_cut_across_deltas_is_masked(world):
    api = await world.start()
    pieces = [delta(content=character) for character in f"key {API_KEY} and sk-"]
    world.model.on("go", Reply(raw=[*pieces, delta("stop")]))
    frames = await api.frames(at("new", "chat?stream=true"), {"content": "go"})
    streamed = "".join(frame.data["delta"] for frame in frames if frame.type == "content_delta")
    assert streamed == frames[-1].data["content"] == "key [secret] and sk-"
