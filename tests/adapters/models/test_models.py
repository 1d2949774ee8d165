"""Model servers that fail, stall or bend the protocol."""

import json

import pytest

from sayso.adapters.models.openai.assembler import ChatAssembler
from sayso.runtime.core.values import Usage
from sayso.runtime.models import router
from tests.fakes.model import API_KEY, Reply, call, delta, texts
from tests.support.api import at, shown_text
from tests.support.asking import Heard


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(router, "RETRY_WAITS", (0, 0))


def assemble(*chunks):
    assembler = ChatAssembler("m", heard := Heard())
    for chunk in chunks:
        assembler.feed(chunk)
    return assembler.result().message, heard


def piece(name=None, arguments=None, **labels):
    return delta(tool_calls=[labels | {"function": {"name": name, "arguments": arguments}}])


def in_turn(world, *replies):
    left = iter(replies)
    world.model.intercept = lambda request: next(left, None)


@pytest.mark.parametrize(
    "chunks",
    [
        [
            piece("a", '{"x"', index=0, id="1"),
            piece("b", "", index=1, id="2"),
            piece(None, ":1}", index=0),
        ],
        [piece("a", '{"x"', id="1"), piece(None, ":1}"), piece("b", "{}", id="2")],
        [piece("a", '{"x"'), piece("a", ":1}"), piece("a", ""), piece("b", None)],
        [piece("a", {"x": 1}, index=0, id="1"), piece("b", "null", index=0, id="2")],
        [
            piece("a", '{"x"', index=0, id="1"),
            piece("a", ":1}", index=0, id="2"),
            piece("b", index=1),
        ],
        [piece("a", '{"x":1}', index=0, id="1"), piece("b", "{}", index=0, id="1")],
    ],
)
def test_calls_are_the_same_however_they_are_labelled(chunks):
    message, _ = assemble({"choices": []}, *chunks, {"choices": None, "usage": None})
    assert [(c.tool, c.arguments, c.defect) for c in message.calls] == [
        ("a", {"x": 1}, None),
        ("b", {}, None),
    ]
    assert len({made.id for made in message.calls}) == 2


@pytest.mark.parametrize("arguments", ['{"x": "cut o', "[1]", '{"x":' * 100 + "1" + "}" * 100])
def test_unusable_arguments_mark_the_call(arguments):
    [made] = assemble(piece("a", arguments))[0].calls
    assert made.defect and made.arguments == {}


async def test_what_may_pass_is_tried_again_and_the_half_reply_is_withdrawn(world):
    api = await world.start()
    in_turn(
        world,
        Reply(status=429, headers={"Retry-After": "0"}),
        Reply("wrong words here", cut=True, pace=0.01),
    )
    frames = await api.frames(at("new", "chat?stream=true"), {"content": "hi"})
    assert shown_text(frames[:-3]) == "echo: hi" and len(world.model.requests) == 3


@pytest.mark.parametrize(
    ("reply", "requests", "told"),
    [
        (Reply("Overloaded", status=503), 3, "(503): Overloaded"),
        (Reply("Tomorrow", status=429, headers={"Retry-After": "86400"}), 1, "Tomorrow"),
        (Reply(f"Bad key {API_KEY[:12]}***", status=401), 1, "refused the API key"),
        (Reply(f"Bad key {API_KEY}", status=403), 1, "Bad key [secret]"),
        (Reply(raw=[{"error": {"message": "It broke"}}]), 3, "It broke"),
        (Reply(raw=[b"data: <html>\n\n"]), 3, "not a chat completion"),
        (Reply(raw=[b"<html></html>"]), 1, "Check its base_url"),
        (Reply(raw=[b": ping\n\n", delta(content="")] * 500, pace=0.02), 1, "sent nothing"),
    ],
)
async def test_a_failure_is_bounded_and_told(world, reply, requests, told):
    timeout = "500ms" if told == "sent nothing" else "30s"
    api = await world.start(models={"default": world.model.settings | {"timeout": timeout}})
    world.model.on("go", reply)
    run = await api.chat("go")
    assert run["status"] == "FAILED" and told in run["error"] and API_KEY[:12] not in run["error"]
    assert len(world.model.requests) <= requests
    await world.start(models={"default": world.model.settings})
    assert (await api.chat("again", run))["content"] == "echo: again"


async def test_a_server_that_is_down_gives_way_to_the_fallback(world):
    api = await world.start()
    down = world.model.settings | {"base_url": "http://127.0.0.1:1/v1"}
    await world.start(models={"default": down})
    assert "127.0.0.1:1 failed" in (await api.chat("hi"))["error"]
    await world.start(
        models={"default": down | {"fallback": "spare"}, "spare": world.model.settings}
    )
    assert (await api.chat("hi"))["content"] == "echo: hi"


@pytest.mark.parametrize(("total", "written"), [(None, 5), (25, 5), (625, 605)])
def test_thinking_that_only_the_total_counts_is_output_too(total, written):
    assembler = ChatAssembler("m", Heard())
    assembler.feed({"usage": {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": total}})
    assert assembler.result().usage == Usage(20, written)


def test_thinking_among_the_parts_of_the_content_is_progress():
    assembler = ChatAssembler("m", heard := Heard())
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]}
    assembler.feed(delta(content=[thought]))
    assert assembler.size > 0
    assembler.feed(delta(content=[thought, {"type": "text", "text": "Yes."}]))
    assert (heard.thought, assembler.result().message.content) == ("HmmHmm", "Yes.")


async def test_an_overflow_shrinks_the_request_and_is_remembered(world):
    api, run, refused = await world.start(), "new", []
    for number in range(10):
        run = await api.chat(f"{number} " + "words " * 500, run)

    def too_long(request):
        if len(json.dumps(request)) > 30_000:
            refused.append(request)
            return Reply("The request exceeds the available context size", status=400)
        return None

    world.model.intercept = too_long
    assert (await api.chat("one", run))["content"] == "echo: one"
    before = len(refused)
    await world.start()
    assert (await api.chat("two", run))["content"] == "echo: two"
    assert 0 < before == len(refused)


async def test_cut_off_arguments_run_nothing_and_a_made_up_name_breaks_nothing(world):
    api = await world.start()
    cut = Reply(raw=[piece("write_file", '{"path": "a", "con'), delta("length")])
    in_turn(world, cut, call("no such tool!"), Reply("sorry"))
    assert (await api.chat("go"))["content"] == "sorry"
    assert "cut off" in texts(world.model.requests[-1], "tool")[0]


async def test_reasoning_goes_back_to_its_own_model_only(world):
    other = world.model.settings | {"name": "other"}
    api = await world.start(models={"default": world.model.settings, "other": other})
    signed = piece("current_time", "{}", extra_content={"signature": "abc"})
    in_turn(world, Reply(raw=[delta(reasoning_content="hmm"), signed]), Reply("late"))
    frames = await api.frames(at("new", "chat?stream=true"), {"content": "go"})
    assert [f.data["delta"] for f in frames if f.type == "thinking_delta"] == ["hmm"]
    await world.start()
    await api.chat("same", frames[0].data)
    await api.data("PUT", "/api/v1/agents/1", {"model": "other"})
    await api.chat("different", frames[0].data)
    same, different = (request["messages"][2] for request in world.model.requests[-2:])
    assert (same["reasoning_content"], same["tool_calls"][0]["extra_content"]) == (
        "hmm",
        {"signature": "abc"},
    )
    assert "hmm" not in str(different) and "signature" not in str(different)


async def test_an_emoji_cut_between_deltas_is_put_together(world):
    api = await world.start()
    thought = [delta(reasoning_content=half) for half in ("\ud83d", "\ude80")]
    words = [delta(content=part) for part in ("Up \ud83d", "\ude80 and \ud83d")]
    in_turn(
        world,
        Reply(raw=[*thought, piece("current_time", "{}"), delta("tool_calls")]),
        Reply(raw=[*words, delta("stop")]),
    )
    frames = await api.frames(at("new", "chat?stream=true"), {"content": "go"})
    assert shown_text(frames[:-3]) == frames[-1].data["content"] == "Up 🚀 and \ufffd"
    assert world.model.requests[-1]["messages"][2]["reasoning_content"] == "🚀"
