"""The Responses API, against a server that refuses what the real one does."""

from dataclasses import replace

import pytest

from sayso.adapters.models.reply import CUT_OFF
from sayso.runtime.core.values import Usage
from sayso.runtime.ports.model import ContextOverflow, ModelError
from tests.fakes.model import Reply, call
from tests.fakes.responses import NOT_REASONING, FakeResponses, items
from tests.support.asking import FOREIGN, HI, LOOK, answered, askers

WORDS = {"type": "response.output_text.delta", "delta": "Half"}
THINKS = {"type": "response.output_item.added", "item": {"type": "reasoning"}}
DONE = {"type": "response.completed", "response": {}}


def incomplete(reason):
    return {"type": "response.incomplete", "response": {"incomplete_details": {"reason": reason}}}


def failed(code):
    return {"type": "response.failed", "response": {"error": {"code": code, "message": "No"}}}


@pytest.fixture
async def server():
    async with FakeResponses() as server:
        yield server
    assert server.violations == []


@pytest.fixture
async def make(server):
    async with askers(server) as make:
        yield make


@pytest.fixture
async def ask(make):
    return await make()


async def test_a_model_reasons_while_it_calls_and_gets_its_reply_back_as_it_came(server, make):
    ask = await make(thinking="high", max_tokens=500)
    server.script.append(Reply("Looking.", [("look", {"at": "café"}), ("look", {})]))
    reply = await ask()
    assert (reply.content, ask.heard.text, ask.heard.thought) == ("Looking.", "Looking.", "Hm.")
    assert [made.arguments for made in reply.calls] == [{"at": "café"}, {}]
    assert ask.usage == Usage(1000, 50, 600, cache_write_tokens=300)
    renamed = replace(reply, calls=tuple(replace(c, id=f"new{c.id}") for c in reply.calls))
    history = [HI, *answered(renamed, "No such thing.", ok=False)]
    await ask(*history, await ask(*history), HI)
    sent = server.requests[-1]
    assert (sent["reasoning"]["effort"], sent["max_output_tokens"]) == ("high", 500)
    assert len(items(sent, "reasoning")) == 2 and server.refusals == []
    assert [m["phase"] for m in items(sent, "message") if "id" in m] == [
        "commentary",
        "final_answer",
    ]
    assert items(sent, "function_call_output")[0]["output"] == "Error: No such thing."


@pytest.mark.parametrize("change", ["split", "twice", "foreign", "empty"])
async def test_a_history_that_was_rearranged_is_accepted(server, ask, change):
    server.script += [Reply(calls=[("look", {}), ("look", {})]), Reply()]
    reply, empty = await ask(), await ask()
    copy = replace(reply, calls=tuple(replace(c, id=f"new{c.id}") for c in reply.calls))
    history = {
        "split": answered(replace(reply, calls=reply.calls[1:])),
        "twice": [*answered(reply), *answered(copy)],
        "foreign": answered(FOREIGN),
        "empty": [empty, HI],
    }[change]
    assert (await ask(HI, *history)).content == "fine"
    assert server.refusals == [] and "theirs" not in str(server.requests[-1])


async def test_reasoning_that_is_refused_costs_one_request(server, ask):
    server.script += [call("look"), call("look")]
    history = [HI, *answered(await ask())]
    server.issued.clear()  # As after a move to another organization.
    await ask(*history, *answered(await ask(*history)))
    assert len(items(server.requests[-1], "reasoning")) == len(server.refusals) == 1


@pytest.mark.parametrize(
    ("settings", "verified", "sent"),
    [
        ({"thinking": "off"}, True, {"effort": "low", "summary": "auto"}),
        ({"parameters": {"reasoning_effort": "xhigh", "seed": 1}}, False, {"effort": "xhigh"}),
        ({"name": NOT_REASONING, "thinking": "on"}, True, None),
    ],
)
async def test_each_model_gets_the_reasoning_that_it_takes(server, make, settings, verified, sent):
    server.verified, ask = verified, await make(**settings)
    await ask()
    server.refusals.clear()
    await ask(may_call=False, schema=LOOK.parameters)
    last = server.requests[-1]
    assert (last.get("reasoning"), last["tool_choice"], server.refusals) == (sent, "none", [])
    assert last["text"]["format"]["schema"] == LOOK.parameters


@pytest.mark.parametrize(
    ("events", "told", "transient"),
    [
        ([WORDS], "broke off", True),
        ([WORDS, failed("server_error")], "mid-reply: No", True),
        ([failed("invalid_prompt")], "No", False),
        ([{"type": "error", "message": "Busy", "code": None, "sequence_number": 1}], "Busy", True),
        ([WORDS, incomplete("content_filter")], "content filter", False),
        ([THINKS, incomplete("max_output_tokens")], "Raise its max_tokens", True),
    ],
)
async def test_half_a_reply_is_no_answer(server, ask, events, told, transient):
    server.script.append(Reply(raw=events))
    with pytest.raises(ModelError, match=told) as caught:
        await ask()
    assert caught.value.transient is transient


async def test_the_limits_of_output_and_context_are_named(server, ask):
    server.script.append(Reply(raw=[WORDS, incomplete("max_output_tokens")]))
    assert (await ask()).content == f"Half\n\n{CUT_OFF}"
    server.script.append(Reply(raw=[failed("context_length_exceeded")]))
    with pytest.raises(ContextOverflow):
        await ask()


async def test_announced_reasoning_may_outlast_the_timeout(server, make):
    whole = [THINKS, WORDS | {"output_index": 1}, DONE]
    server.script.append(Reply(raw=whole, pace=0.4))
    assert (await (await make(timeout="300ms"))()).content == "Half"


async def test_an_approval_across_a_restart_keeps_the_reasoning_and_costs_list_price(world, server):
    api = await world.start(models={"default": server.settings})
    server.script.append(call("shell", command="echo ran >> m"))
    run = await api.chat("go")
    assert (run["status"], world.marks("m")) == ("PAUSED", 0)
    await world.start()
    assert await api.decide(run) == 200
    run = await api.reaches(run, "COMPLETED")
    assert (run["content"], world.marks("m"), server.refusals) == ("fine", 1, [])
    assert len(items(server.requests[-1], "reasoning")) == 1
    assert run["usage"]["cost"] > 0
    [listed] = await api.data("GET", "/api/v1/models")
    assert listed["contextTokens"] > 128_000
