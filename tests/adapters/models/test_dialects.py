"""One request, worded for each chat-completions provider; and what their errors and ends mean."""

import asyncio
import json
import time
from dataclasses import replace
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sayso.adapters.models import schemas
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.openai.dialect import ChatDialect
from sayso.adapters.models.reply import CUT_OFF
from sayso.runtime.core.values import Message
from sayso.runtime.ports.model import ContextOverflow, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from tests.fakes import providers
from tests.fakes.model import Reply, call, delta
from tests.support.asking import FOREIGN, HI, LOOK, SYSTEM, answered, askers

DONE = b"data: [DONE]\n\n"
CLOSED = LOOK.parameters | {"required": ["at"], "additionalProperties": False}
TREE = {
    "$defs": {"Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}},
    "properties": {
        "root": {"$ref": "#/$defs/Node"},
        "tags": {"type": "array"},
        "kind": {"const": "tree"},
        "word": {"type": ["string", "null"], "pattern": "^(?=a)"},
        "size": {"anyOf": [{"type": "null"}, {"type": "integer"}]},
    },
    "required": ["root", "absent"],
}
ODD_TOOLS = [LOOK, ToolSpec("a.b", "", {}), ToolSpec("x" * 80, "", TREE)]


def looking(**more):
    function = {"name": "look", "arguments": "{}"}
    return delta("tool_calls", tool_calls=[{"function": function} | more])


@pytest.fixture
async def server():
    async with providers.FakeProvider() as server:
        yield server
    assert server.violations == []


@pytest.fixture
async def make(server):
    async with askers(server) as make:
        yield make


@pytest.fixture
async def ask(make):
    return await make()


@pytest.mark.parametrize(
    "provider",
    "openai dashscope gemini vllm llama_cpp openrouter wants_reasoning deepseek minimal".split(),
)
async def test_each_provider_takes_the_hardest_request_and_refuses_nothing_twice(
    server, make, provider
):
    server.rules = getattr(providers, provider)
    ask = await make(
        provider="dashscope" if provider == "dashscope" else "openai",
        thinking="high",
        max_tokens=500,
        parameters={"temperature": 0, "parallel_tool_calls": False},
    )
    server.on("hi", Reply(raw=[delta(reasoning_content="Mine."), looking()]))
    own = await ask()
    history = [HI, Message("user", ""), *answered(FOREIGN), *answered(own), Message("user", "so?")]
    for _ in range(2):
        server.refusals.clear()
        assert (await ask(*history, tools=ODD_TOOLS)).content == "echo: so?"
        assert (await ask(*history, tools=[], schema=CLOSED)).content == "echo: so?"
    assert server.refusals == []
    with_tools = server.requests[-2]
    assert len(with_tools["tools"]) == 3 and "theirs" not in str(with_tools)
    assert with_tools.get("max_tokens", with_tools.get("max_completion_tokens")) == 500


async def test_requests_at_once_learn_one_lesson_and_lose_no_tool(server, ask):
    server.rules = providers.gemini
    await asyncio.gather(*(ask(tools=ODD_TOOLS) for _ in range(8)))
    assert [len(request["tools"]) for request in server.requests] == [3] * 8


async def test_a_translated_name_comes_back_as_the_tools_own(server, ask):
    tools = [ToolSpec(name, "", {}) for name in ("a.b", "a/b", "a_b", "1st")]
    await ask(tools=tools)
    names = [tool["function"]["name"] for tool in server.requests[0]["tools"]]
    server.on("hi", Reply(calls=[call(name).calls[0] for name in names]))
    assert [made.tool for made in (await ask(tools=tools)).calls] == [t.name for t in tools]


async def test_a_model_without_tools_says_so_and_still_chats(server, make):
    server.rules, ask = providers.ollama, await make(thinking="on")
    with pytest.raises(ModelError, match="fake cannot call tools") as caught:
        await ask()
    assert not caught.value.transient
    assert (await ask(tools=[])).content == "echo: hi"


async def test_tools_that_may_not_be_called_are_sent_unless_the_server_refuses_that(server, ask):
    await ask(may_call=False)
    assert server.requests[-1]["tools"] and server.requests[-1]["tool_choice"] == "none"
    server.rules = providers.minimal
    await ask(may_call=False)
    assert not server.requests[-1].keys() & {"tools", "tool_choice"}
    await ask()
    assert server.requests[-1]["tools"]


async def test_a_refusal_that_teaches_nothing_is_not_repeated(server, make):
    server.rules = lambda request: "temperature must be at most 2"
    with pytest.raises(ModelError, match="at most 2"):
        await (await make(parameters={"temperature": 50}))()
    assert len(server.refusals) == 1


async def test_reasoning_keeps_its_effort_where_there_are_no_tools(server, make):
    server.rules, ask = providers.openai, await make(thinking="high")
    await ask()
    await ask(tools=[])
    assert [request["reasoning_effort"] for request in server.requests] == ["none", "high"]


@pytest.mark.parametrize(
    ("provider", "schema", "kind", "strict"),
    [
        ("openai", CLOSED, "json_schema", True),
        ("openai", LOOK.parameters, "json_schema", None),
        ("dashscope", CLOSED, "json_object", None),
        ("dashscope", {"type": "array"}, None, None),
        ("minimal", CLOSED, None, None),
    ],
)
async def test_a_schema_is_enforced_as_far_as_the_server_can(
    server, ask, provider, schema, kind, strict
):
    server.rules = getattr(providers, provider)
    await ask(tools=[], schema=schema)
    sent = server.requests[0].get("response_format", {})
    assert (sent.get("type"), sent.get("json_schema", {}).get("strict")) == (kind, strict)


async def test_dashscope_has_its_own_thinking_switch_and_regions(server, make):
    await (await make(provider="dashscope", thinking=False))()
    assert server.requests[0]["enable_thinking"] is False
    assert "reasoning_effort" not in server.requests[0]
    with pytest.raises(ModelError, match="api_key and region"):
        await (await make(provider="dashscope", api_key="from-elsewhere"))()


async def test_geminis_signature_goes_back_and_a_corrupt_one_is_replaced(server, ask):
    server.rules = providers.gemini
    for extra, kept in ((providers.SIGNATURE, True), ({"google": "corrupt"}, False)):
        server.on("hi", Reply(raw=[looking(extra_content=extra)]))
        await ask(HI, *answered(await ask()))
        sent = server.requests[-1]["messages"][2]["tool_calls"][0]["extra_content"]
        assert (sent == extra) is kept


async def test_openrouters_reasoning_details_go_back_whole(server, ask):
    server.rules = providers.openrouter
    words = {"type": "reasoning.text", "index": 0}
    hidden = {"type": "reasoning.encrypted", "index": 0, "data": "xyz"}
    chunks = [
        delta(reasoning="Let ", reasoning_details=[words | {"text": "Let ", "signature": ""}]),
        delta(reasoning_details=[words | {"text": "me."}]),
        delta(reasoning_details=[words | {"signature": "of Let me."}, hidden, hidden]),
    ]
    server.on("hi", Reply(raw=[*chunks, looking()]))
    reply = await ask()
    assert ask.heard.thought == "Let me."
    await ask(HI, *answered(reply))
    whole = words | {"text": "Let me.", "signature": "of Let me."}
    assert server.requests[-1]["messages"][2]["reasoning_details"] == [whole, hidden, hidden]
    assert server.refusals == []


async def test_geminis_signature_stays_with_its_call_through_openrouter(server, make):
    server.rules, ask = providers.openrouter_gemini, await make(name="google/gemini-3-pro")
    signed = {"type": "reasoning.encrypted", "id": "tool_look_abc", "data": "xyz"}
    server.on("hi", Reply(raw=[delta(reasoning_details=[signed]), looking(id="tool_look_abc")]))
    reply = await ask()
    copied = replace(reply, calls=(replace(reply.calls[0], id="call_new"),))
    await ask(HI, *answered(reply), *answered(copied))
    sent = server.requests[-1]["messages"][2]
    assert (sent["reasoning_details"], server.refusals) == ([signed], [])
    assert sent["tool_calls"][0].keys() == {"id", "type", "function"}
    await ask(HI, *answered(FOREIGN), HI)
    assert len(server.refusals) == 1


async def test_claude_is_cached_through_openrouter(server, make):
    for name in ("anthropic/claude-sonnet-5.6", "openai/gpt-6"):
        await (await make(name=name))()
    assert [r.get("cache_control") for r in server.requests] == [{"type": "ephemeral"}, None]


async def test_deepseek_gets_the_reasoning_of_plain_answers_back(server, make):
    server.rules, ask = providers.deepseek, await make(name="deepseek-v4-pro")
    server.on("hi", Reply(raw=[delta(reasoning_content="Hm."), delta("stop", content="Hello.")]))
    await ask(HI, await ask(), HI)
    assert (server.requests[-1]["messages"][2]["reasoning_content"], server.refusals) == ("Hm.", [])


@pytest.mark.parametrize("finish", ["stop", "tool_calls", "MALFORMED_FUNCTION_CALL", "OTHER"])
async def test_an_empty_reply_is_an_empty_message(server, ask, finish):
    server.on("hi", Reply(raw=[delta(finish), DONE]))
    assert await ask() == Message("assistant", model="fake")


def test_a_template_without_a_system_role_gets_the_prompt_from_the_user():
    dialect, request = ChatDialect("m", {}), Request([SYSTEM, HI])
    assert dialect.learn(Failure(400, "System role not supported"), request)
    messages = json.loads(dialect.body(request))["messages"]
    assert messages == [{"role": "user", "content": "Be brief.\n\nhi"}]


_KEYS = st.sampled_from("type properties items anyOf allOf required enum const $ref a".split())
_LEAVES = st.sampled_from(["object", "array", "#", "#/properties/a", "a", 1, None, True])
_JUNK = st.recursive(_LEAVES, lambda c: st.lists(c, max_size=3) | st.dictionaries(_KEYS, c))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(_KEYS, _JUNK))
def test_any_schema_can_be_made_plain_enough_for_gemini(schema):
    before, plain = json.dumps(schema), schemas.simplify(schema)
    request = {"messages": [], "tools": [{"function": {"parameters": plain}}]}
    assert providers.gemini(request) is None and json.dumps(schema) == before


# Ends and errors


@pytest.mark.parametrize(
    ("chunks", "told", "transient"),
    [
        ([delta(content="And then the")], "broke off", True),
        ([delta(content="```\ncode()")], "broke off", True),
        ([delta(content="<think>Hm.")], "broke off", True),
        ([delta(tool_calls=[{"function": {"name": "look"}}])], "broke off", True),
        ([delta("error", content="Half."), DONE], "broke off", True),
        ([delta(content="Half"), delta("content_filter"), DONE], "content filter", False),
        ([delta(reasoning="Hm"), delta("length"), DONE], "before it began to answer", True),
        ([delta("content_filter"), DONE], "content filter", True),
        ([delta(content="a"), {"error": {"code": 502, "message": "Gone"}}], "Gone", True),
        ([{"error": {"code": "data_inspection_failed", "message": "Unfit"}}], "Unfit", False),
    ],
)
async def test_half_a_reply_is_no_answer(server, ask, chunks, told, transient):
    await ask()
    server.on("hi", Reply(raw=chunks))
    with pytest.raises(ModelError, match=told) as caught:
        await ask()
    assert caught.value.transient is transient


async def test_a_stream_that_just_stops_is_whole_only_from_a_server_that_never_marks_ends(
    server, ask
):
    async def reply(words, *end):
        server.on("hi", Reply(raw=[delta(content=words), *end]))
        try:
            return (await ask()).content
        except ModelError as error:
            assert error.transient
            return None

    assert [await reply("It is 42."), await reply("It is 42."), await reply("42")] == [
        None,
        "It is 42.",
        "42",
    ]
    assert [await reply("42", DONE), await reply("It is 42.")] == ["42", None]


async def test_a_reply_at_the_output_limit_says_so_outside_its_code(server, ask):
    server.on("hi", Reply(raw=[delta("length", content="```\ncode("), DONE]))
    assert (await ask()).content == ask.heard.text == f"```\ncode(\n```\n\n{CUT_OFF}"


def explained(status, body, headers=None):
    return Failure.read(status, body, headers or {}, midway=False).to_model_error("m", "")


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (400, "This model's maximum context length is 8192 tokens."),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        (400, "Input tokens exceed the configured limit of 272000 tokens."),
        (429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 30601."),
        (500, "no user query found in messages"),
        (500, "the request exceeds the available context size"),
        (None, "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 9]"),
    ],
)
def test_each_providers_overflow_is_known(status, said):
    assert isinstance(explained(status, {"message": said}), ContextOverflow)


def test_rate_limits_pass_after_the_stated_wait_and_an_empty_account_does_not():
    assert explained(429, "Too many tokens a minute", {"retry-after-ms": "1500"}).wait == 1.5
    assert 50 < explained(503, None, {"retry-after": formatdate(time.time() + 60)}).wait <= 60
    assert explained(429, None, {"retry-after": "soon"}).wait is None
    assert (
        explained(429, [{"error": {"message": "m", "details": [{"retryDelay": "7s"}]}}]).wait == 7
    )
    quota = {"code": "insufficient_quota", "message": "You exceeded your current quota"}
    assert not explained(429, quota).transient
    assert explained(429, quota | {"message": "See error-code#token-limit"}).transient
