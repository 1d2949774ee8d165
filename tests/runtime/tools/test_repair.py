"""A call is mended where only one reading is possible, and left alone otherwise."""

import pytest

from sayso.runtime.core.values import ToolCall
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.tools.repair import repair_call
from tests.fakes.model import call, texts

PROPERTIES = {
    "query": {"type": "string"},
    "max_count": {"type": "integer"},
    "ratio": {"type": "number"},
    "exact": {"type": "boolean"},
    "labels": {"type": "array", "items": {"type": "string"}},
    "order": {"type": "string", "enum": ["asc", "desc"]},
    "either": {"type": ["string", "integer"]},
    "page": {"anyOf": [{"$ref": "#/$defs/page"}, {"type": "null"}]},
    "until": {"type": "string", "nullable": True},
    "level": {"allOf": [{"enum": [1, 2]}]},
    "anything": {},
    "circle": {"$ref": "#/properties/circle"},
}
PAGE = {"type": "object", "properties": {"size": {"type": "integer"}}}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["query"],
    "$defs": {"page": PAGE},
}
SPECS = {name: ToolSpec(name, "", SCHEMA) for name in ("read_file", "a__find", "a__get", "b__get")}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("read_file<|channel|>commentary", "read_file"),
        ("functions.read_file:0", "read_file"),
        (" ReadFile ", "read_file"),
        ("a.find", "a__find"),
        ("find", "a__find"),
        ("get", "get"),
        ("read_files", "read_files"),
    ],
)
def test_names(written, meant):
    assert repair_call(ToolCall("id", written, {}), SPECS).tool == meant


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"max_count": "5", "ratio": " 0.5"}, {"max_count": 5, "ratio": 0.5}),
        ({"maxCount": 5.0, "exact": "True"}, {"max_count": 5, "exact": True}),
        ({"query": 42, "order": "DESC"}, {"query": "42", "order": "desc"}),
        ({"labels": '["red", 7]'}, {"labels": ["red", "7"]}),
        ({"labels": "red", "exact": None}, {"labels": ["red"]}),
        ({"page": '{"size": "3"}'}, {"page": {"size": 3}}),
        ({"max_count": "5.0", "exact": "TRUE"}, {"max_count": 5, "exact": True}),
        ({"level": "2", "page": "None"}, {"level": 2, "page": None}),
        ({"arguments": {"query": "x"}}, {"query": "x"}),
    ],
)
def test_arguments(written, meant):
    assert repr(repair_call(ToolCall("id", "a__find", written), SPECS).arguments) == repr(meant)


@pytest.mark.parametrize(
    "written",
    [
        {"query": "5", "either": "5", "anything": "true", "circle": "1"},
        {"query": None, "page": None},
        {"query": '{"a": 1}'},
        {"query": 1.10},
        {"max_count": "5.5"},
        {"max_count": "010"},
        {"max_count": "1" * 30},
        {"exact": 1},
        {"exact": "yes"},
        {"labels": "red, green"},
        {"labels": "red; green"},
        {"labels": "None", "query": "None", "until": None},
        {"query": "a", "Query": "b"},
    ],
)
def test_what_is_right_or_ambiguous_stays(written):
    assert repr(repair_call(ToolCall("id", "a__find", written), SPECS).arguments) == repr(written)


async def test_the_guard_and_the_card_see_the_mended_call(world):
    rule = {"tool": "write_file", "match": {"path": "7"}, "action": "deny"}
    api = await world.start(guard=[rule])
    world.model.intercept = lambda request: None if texts(request, "tool") else reply
    reply = call("functions.WriteFile", path=7, content="x")
    assert "forbids" in (await api.chat("go"))["content"]
    reply = call("functions.WriteFile", Path=8, content="x")
    await api.chat("go")
    [request] = await api.pending()
    assert (request["tool"], request["arguments"]) == ("write_file", {"path": "8", "content": "x"})
