"""The Anthropic adapter, against a server that refuses what the real one does."""

from dataclasses import replace

import pytest

from sayso.adapters.models.reply import CUT_OFF
from sayso.runtime.core.values import Message, Usage
from sayso.runtime.models import router
from sayso.runtime.ports.model import ContextOverflow, ModelError
from sayso.runtime.ports.tool import ToolSpec
from tests.fakes.anthropic import (
    ALWAYS_THINKING,
    API_KEY,
    BETWEEN_TOOLS,
    CURRENT,
    ON_A_BUDGET,
    PING,
    THINKING,
    Answer,
    Error,
    FakeAnthropic,
    blocks,
    redacted,
    text,
    thought,
    use,
)
from tests.fakes.model import Reply, delta, texts
from tests.support.asking import FOREIGN, HI, LOOK, answered, askers

OVERLOADED = Error(529, "overloaded_error", "Overloaded")


@pytest.fixture
async def claude():
    async with FakeAnthropic() as server:
        yield server


@pytest.fixture
async def make(claude):
    async with askers(claude) as make:
        yield make


@pytest.fixture
async def ask(make):
    return await make()


async def test_thinking_text_and_calls_arrive_apart_and_go_back_as_they_came(claude, ask):
    first = [thought("Where? "), redacted(), text("Let me "), thought(""), text("look.")]
    claude.will(*first, use("look", {"at": "the café"}), use("look", {}))
    reply = await ask()
    assert (reply.content, ask.heard.text) == ("Let me look.", "Let me look.")
    assert ask.heard.thought == "Where? "
    assert [(c.arguments, c.defect) for c in reply.calls] == [
        ({"at": "the café"}, None),
        ({}, None),
    ]
    await ask(HI, *answered(reply))
    sent = claude.requests[-1]["messages"][1]["content"]
    assert [block["type"] for block in sent] == [b["type"] for b in first] + ["tool_use"] * 2
    assert claude.refusals == []


@pytest.mark.parametrize(
    "change", ["system", "tools", "no tools", "trim", "clip", "split", "model"]
)
async def test_thinking_is_left_out_once_anything_before_it_has_changed(claude, make, ask, change):
    earlier = [Message("user", "old"), Message("assistant", "news")]
    claude.will(thought("a"), text("Looking."), use("look", {}), use("look", {"at": "b"}))
    reply, more = await ask(*earlier, HI), {}
    match change:
        case "system":
            more = {"system": Message("system", "Be kind.")}
        case "tools":
            more = {"tools": [replace(LOOK, name="see")]}
        case "no tools":
            more = {"tools": []}
        case "trim":
            earlier = []
        case "clip":
            reply = replace(reply, content="Loo")
        case "split":
            reply = replace(reply, calls=reply.calls[1:])
        case "model":
            ask = await make(name=ALWAYS_THINKING)
    history = [*earlier, HI, *answered(reply)]
    claude.will(thought("new"), use("look", {}))
    await ask(*history, *answered(await ask(*history, **more)), **more)
    assert [block["thinking"] for block in blocks(claude.requests[-1], *THINKING)] == ["new"]
    assert claude.refusals == []


async def test_a_signature_that_is_refused_all_the_same_costs_one_request(claude, ask):
    claude.will(thought("old"), use("look", {}))
    history = [HI, *answered(await ask())]
    claude.signed.clear()  # As after a move to another account.
    claude.will(thought("new"), use("look", {}))
    await ask(*history, *answered(await ask(*history)))
    assert [block["thinking"] for block in blocks(claude.requests[-1], *THINKING)] == ["new"]
    assert len(claude.refusals) == 1


@pytest.mark.parametrize("tools", [[LOOK], []])
@pytest.mark.parametrize(
    "history",
    [
        [HI, HI, Message("user", " \n")],
        [HI, Message("assistant", ""), HI],
        [Message("assistant", "first"), HI, Message("assistant", "last ")],
        [HI, *answered(FOREIGN, "", ok=False)],
        [HI, *answered(replace(FOREIGN, content="\n")), HI],
        [HI, HI, Message("assistant", "meanwhile"), *answered(FOREIGN)],
    ],
)
async def test_any_history_is_accepted(claude, ask, history, tools):
    reply = await ask(*history, system=Message("system", ""), tools=tools)
    assert (reply.content, claude.refusals) == ("fine", [])
    [request] = claude.requests
    assert "theirs" not in str(request)
    assert tools or "tools" not in request or request["tool_choice"] == {"type": "none"}


async def test_tools_that_may_not_be_called_are_sent_unchanged(claude, ask):
    await ask()
    await ask(may_call=False)
    free, bound = claude.requests
    assert (bound["tools"], bound["tool_choice"]) == (free["tools"], {"type": "none"})


async def test_odd_tools_work_and_one_beyond_repair_is_lost_alone(claude, ask):
    either = {"anyOf": [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {}}}]}
    tools = [
        ToolSpec("files.read", "", {}),
        ToolSpec("hopeless", "", {"properties": {"two words": {}}}),
        ToolSpec("either", "", either),
    ]
    await ask(tools=tools)
    dotted, offered = claude.requests[-1]["tools"]
    assert list(offered["input_schema"]["properties"]) == ["a", "b"]
    claude.will(use(dotted["name"], {}))
    assert (await ask(tools=tools)).calls[0].tool == "files.read"
    assert len(claude.refusals) == 2


async def test_the_whole_previous_request_is_read_from_the_cache(claude, ask):
    claude.will(thought("a"), *[use("look", {})] * 15)
    reply = await ask()
    assert ask.usage == Usage(33, 7, 0, cache_write_tokens=30)
    await ask(HI, *answered(reply))
    assert ask.usage == Usage(343, 7, 30, cache_write_tokens=310)


@pytest.mark.parametrize(
    ("name", "thinking", "sent"),
    [
        (CURRENT, "high", {"type": "adaptive", "display": "summarized"}),
        (CURRENT, None, {"type": "adaptive", "display": "summarized"}),
        (ON_A_BUDGET, None, None),
        (BETWEEN_TOOLS, False, {"type": "between_tools"}),
        (ON_A_BUDGET, "high", {"type": "enabled", "budget_tokens": 8000}),
        (ON_A_BUDGET, "off", {"type": "disabled"}),
        (ALWAYS_THINKING, "off", {"type": "adaptive", "display": "summarized"}),
    ],
)
async def test_each_model_gets_the_thinking_switch_that_it_takes(
    claude, make, name, thinking, sent
):
    ask = await make(name=name, thinking=thinking, parameters={"temperature": 0})
    await ask()
    claude.refusals.clear()
    await ask()
    assert (claude.requests[-1].get("thinking"), claude.refusals) == (sent, [])


async def test_thinking_on_a_budget_waits_for_the_end_of_anothers_round(claude, make):
    ask = await make(name=ON_A_BUDGET, thinking=True)
    await ask(HI, *answered(FOREIGN))
    assert "thinking" not in claude.requests[-1]
    await ask(HI, *answered(FOREIGN), Message("assistant", "So."), HI)
    assert claude.requests[-1]["thinking"]["type"] == "enabled"


async def test_a_schema_is_enforced_unless_that_would_change_its_meaning(claude, ask):
    counted = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
    free = {"type": "object", "properties": {"arguments": {"type": "object"}}}
    for schema in (counted, free, {}):
        await ask(schema=schema, tools=[])
    assert ["output_config" in request for request in claude.requests] == [True, False, False]
    assert claude.refusals == []


async def test_what_the_output_limit_cut_is_marked(claude, ask):
    claude.will(text("It begins"), stop="max_tokens")
    assert (await ask()).content == ask.heard.text == f"It begins\n\n{CUT_OFF}"
    for arguments in ('{"at": "th', ""):
        claude.will(use("look", {"at": "a"}), use("look", arguments), stop="max_tokens")
        whole, cut = (await ask()).calls
        assert whole.defect is None and "cut off" in cut.defect


@pytest.mark.parametrize(
    ("reply", "told", "transient", "wait"),
    [
        (OVERLOADED, "(529): Overloaded", True, None),
        (Error(429, "rate_limit_error", "Slow", {"retry-after": "12"}), "Slow", True, 12),
        (Error(400, "invalid_request_error", "Your credit is too low"), "credit", False, None),
        (Answer([text("Half")], then=[OVERLOADED.body]), "mid-reply: Overloaded", True, None),
        (Answer(then=[Error(0, "permission_error", "No").body]), "(403): No", False, None),
        (Answer([text("Half")], then=[]), "broke off", True, None),
        (Answer([use("look", {})], stop="refusal"), "declined", False, None),
        (Answer([thought("Hm")], stop="max_tokens"), "Raise its max_tokens", True, None),
    ],
)
async def test_a_failure_says_whether_and_when_to_try_again(
    claude, ask, reply, told, transient, wait
):
    claude.script.append(reply)
    with pytest.raises(ModelError) as caught:
        await ask()
    error = caught.value
    assert told in str(error) and (error.transient, error.wait) == (transient, wait)
    assert len(claude.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        Error(400, "invalid_request_error", "prompt is too long: 200001 tokens > 200000 maximum"),
        Error(413, "request_too_large", "Request exceeds the maximum size"),
        Answer([text("Half")], stop="model_context_window_exceeded"),
    ],
)
async def test_an_overflow_is_named(claude, ask, reply):
    claude.script.append(reply)
    with pytest.raises(ContextOverflow):
        await ask()


async def test_a_model_that_cannot_stop_thinking_thinks_little(claude, make):
    await (await make(thinking="off"))()
    assert claude.requests[-1]["output_config"] == {"effort": "low"}


async def test_pings_keep_a_silent_model_alive_but_not_for_ever(claude, make):
    end = [{"type": "message_stop"}]
    claude.will(text("Done"), then=[PING] * 40 + end, pace=0.02)
    assert (await (await make(timeout="500ms"))()).content == "Done"
    claude.will(then=[PING] * 5000, pace=0.005)
    with pytest.raises(ModelError, match=r"sent nothing.*timeout") as caught:
        await (await make(timeout="150ms"))()
    assert caught.value.billed


async def test_arguments_are_asked_to_stream_unless_that_is_refused(claude, ask):
    await ask()
    assert claude.requests[-1]["tools"][0]["eager_input_streaming"] is True
    claude.takes_eager = False
    await ask()
    assert claude.requests[-1]["tools"][0].keys() == {"name", "description", "input_schema"}


async def test_a_key_without_a_workspace_works_with_the_header(claude, make, ask):
    claude.workspace = "wrkspc_1"
    with pytest.raises(ModelError, match="to the model's headers"):
        await ask()
    ask = await make(headers={"anthropic-workspace-id": "wrkspc_1"})
    assert (await ask()).content == "fine"


async def test_reasoning_in_tags_is_not_part_of_the_answer(claude, ask):
    claude.will(text("<thinking>Hm.</thinking>\nYes."))
    assert ((await ask()).content, ask.heard.thought) == ("Yes.", "Hm.")


async def test_a_ping_need_not_hold_json(claude, ask, monkeypatch):
    events, ping = claude._events, "event: ping\ndata: 2026-01-01 00:00:00\n\n"
    monkeypatch.setattr(claude, "_events", lambda *given: [ping, *events(*given)])
    assert (await ask()).content == "fine"


async def test_a_wrong_key_or_address_is_told_without_the_key(claude, make, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", API_KEY)  # The SDK must not reach for it.
    for key in ("sk-ant-wrong", None):
        with pytest.raises(ModelError, match="refused the API key") as caught:
            await (await make(api_key=key))()
        assert "sk-ant" not in str(caught.value)
    with pytest.raises(ModelError, match=r"127\.0\.0\.1:1 failed"):
        await (await make(base_url="http://127.0.0.1:1"))()
    assert (await (await make(base_url=f"{claude.url}/v1/"))()).content == "fine"


# Through the whole gateway


async def test_an_approval_across_a_restart_keeps_the_signed_thinking(world, claude):
    api = await world.start(models={"default": claude.settings | {"thinking": "on"}})
    claude.will(thought("Risky."), redacted(), use("shell", {"command": "echo ran >> m"}))
    run = await api.chat("go")
    assert (run["status"], world.marks("m")) == ("PAUSED", 0)
    await world.start()
    assert await api.decide(run) == 200
    assert (await api.reaches(run, "COMPLETED"))["content"] == "fine"
    assert [block["type"] for block in blocks(claude.requests[-1], *THINKING)] == list(THINKING)
    assert (world.marks("m"), claude.refusals) == (1, [])


async def test_a_turn_moves_to_the_other_provider_and_back(world, claude, monkeypatch):
    monkeypatch.setattr(router, "RETRY_WAITS", ())
    default = claude.settings | {"thinking": "on", "fallback": "spare"}
    api = await world.start(models={"default": default, "spare": world.model.settings})
    claude.will(thought("Claude's own."), use("current_time", {}))
    claude.will(text("Withdrawn"), then=[OVERLOADED.body])
    listing = [{"function": {"name": "list_files", "arguments": "{}"}}]
    chunks = [delta(reasoning_content="The spare's own."), delta("tool_calls", tool_calls=listing)]
    world.model.intercept = lambda request: Reply(raw=chunks)

    assert (await api.chat("go"))["content"] == "fine"
    [spare], last = world.model.requests, claude.requests[-1]
    assert len(texts(spare, "tool")) == 1 and "Claude's own" not in str(spare)
    assert [block["name"] for block in blocks(last, "tool_use")] == ["current_time", "list_files"]
    assert "Claude's own" in str(last) and "spare's own" not in str(last)
    assert "Withdrawn" not in str(last) and claude.refusals == []


async def test_anthropic_finishes_a_turn_that_another_provider_began(world, claude):
    spare = claude.settings | {"name": ON_A_BUDGET, "thinking": "on"}
    default = world.model.settings | {"fallback": "spare"}
    api = await world.start(models={"default": default, "spare": spare})
    world.model.on("go", Reply(calls=[("current_time", {})]), Reply("No credit", status=402))
    assert (await api.chat("go"))["content"] == "fine"
    assert len(blocks(claude.requests[-1], "tool_result")) == 1
