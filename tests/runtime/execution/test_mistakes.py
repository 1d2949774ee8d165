"""Models that make mistakes: empty replies, calls written as text, and calls that cannot work."""

import pytest

from sayso.runtime.execution import text_calls
from sayso.runtime.execution.text_calls import StreamFilter
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.runs import lifecycle
from tests.fakes.model import Reply, call, texts
from tests.runtime.execution.test_agent_types import become, planner
from tests.support.api import at

TOOLS = {
    "shell": ToolSpec("shell", "", {"properties": {"command": {}}}),
    "current_time": ToolSpec("current_time", "", {}),
}
WRITTEN = [
    '<tool_call>\n{"name": "shell", "arguments": {"command": "ls"}}\n</tool_call>',
    "<tool_call>shell<arg_key>command</arg_key><arg_value>ls</arg_value></tool_call>",
    "<function=shell><parameter=command>ls</parameter></function>",
    '<function_calls><invoke name="shell"></invoke></function_calls>',
    '[TOOL_CALLS]shell[ARGS]{"command": "ls"}',
    '<|python_tag|>{"name": "shell", "parameters": {}}',
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>shell<｜tool▁sep｜>{}",
    '<｜DSML｜function_calls><｜DSML｜invoke name="shell">',
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.shell:0",
    "<|channel|>commentary to=functions.shell <|message|>{}",
    '```tool_code\nprint(shell(command="ls"))\n```',
    "<|start|>assistant to=functions.shell<|channel|>commentary json<|message|>{}",
    "<shell>\n<command>ls</command>\n</shell>",
    '<tools>{"name": "shell", "arguments": {}}</tools>',
    'functools[{"name": "shell", "arguments": {}}]',
    'shell[ARGS]{"command": "ls"}',
    'shell{"command": "ls"}',
    "Action: shell\nAction Input: ls",
    '{"name": "shell", "arguments": {"command": "ls"}};\n\nThat lists them.',
    '{"name": "shell", "arguments": {"command": "l',
    '{"arguments": {"command": "' + "ls " * 99 + '"}, "name": "shell"}',
    '{"name": "shell", "arguments": {"command": "ls"}}',
    '```json\n[{"type": "function", "function": {"name": "shell", "arguments": "{}"}}]\n```',
    '[shell(command="ls")]',
    "current_time()",
    'shell("dir C:\\users")',
]
FOUND_AT_THE_END = [  # These may be streamed before they are withdrawn.
    '```xml\n<tool_call>{"name": "shell"}</tool_call>\n```',
    'I will look: {"name": "shell", "arguments": {}}',
    '{"name": "CurrentTime"}',
    'print(default_api.shell(command="ls"))',
    '```python\nshell(command="ls")\n```',
    'shell\n{"command": "ls"}',
]
ANSWERS = [
    "Qwen writes `<tool_call>` before a call.",
    'Like this:\n```\n<tool_call>{"name": "shell"}</tool_call>\n```\nThe server parses it.',
    '{"name": "Ann", "arguments": 3}',
    "shell(command=…) runs a command.",
    "a < b, and x[0] is `1`. <b>Bold</b> [link](https://a.example) <tool",
    "current",
    "Qwen wraps each call in <tool_call> tags, and Mistral uses [TOOL_CALLS].",
    "模型用<tool_call>标签。",
    "The error says <tool_use_error>no</tool_use_error>",
    '[{"id": 1, "name": "shell"}, {"id": 2, "name": "pearl"}]',
    '{"name": "shell", "description": "Runs it", "parameters": {}}',
    "current_time() returns the time in your zone (Europe/Berlin)",
    "```\nAction: shell\nAction Input: ls\n```\nThat is ReAct.",
    "Use ``<tool_call>{}``, or\n~~~\n<tool_call>{}\n~~~\nor\n\n    <tool_call>{}\n\nas you like.",
    'Call your function:\n```python\nshell("ls")\n```',
    "<shell>\n<colour>white</colour></shell>",
    "Action: none\n\nshell: zsh\n",
]


class Heard(list):
    write = think = list.append
    restart = list.clear


def streamed(text, size):
    gate = StreamFilter(heard := Heard(), TOOLS)
    for start in range(0, len(text), size):
        gate.write(text[start : start + size])
    if text_calls.find(text, TOOLS) is None:
        gate.release()
    return "".join(heard)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_written_call_is_held_back_however_the_stream_is_cut(size):
    for text in WRITTEN:
        assert streamed(f"Let me look.\n{text}", size) == "Let me look.\n", text
        assert streamed(text, size) == "", text
    for text in ANSWERS:
        assert streamed(text, size) == text


@pytest.mark.parametrize("text", FOUND_AT_THE_END)
def test_rarer_styles_are_found_in_the_whole_reply(text):
    assert text_calls.find(text, TOOLS) is not None


def in_turn(world, *replies):
    left = list(replies)
    world.model.intercept = lambda request: left.pop(0) if len(left) > 1 else left[0]


@pytest.mark.parametrize("kind", ["react", "plan_execute", "chatbot"])
async def test_a_written_call_is_asked_for_again_and_then_explained(world, kind):
    api = await world.start()
    await become(world, kind)
    in_turn(world, Reply(WRITTEN[0]), Reply("In words."))
    frames = await api.frames(at("new", "chat?stream=true"), {"content": "go"})
    assert frames[-1].data["content"] == "In words." and "<tool_call>" not in str(frames)
    assert "as text" in texts(world.model.requests[-1], "user")[-1]
    in_turn(world, Reply(WRITTEN[0]))
    assert "does not parse tool calls" in (await api.chat("go"))["error"]


async def test_one_empty_reply_is_tried_again_and_two_are_a_failure(world):
    api = await world.start()
    in_turn(world, Reply(" \n"), Reply("It is 4."))
    assert (await api.chat("go"))["content"] == "It is 4."
    in_turn(world, Reply(""))
    assert "empty" in (await api.chat("go"))["error"] and len(world.model.requests) == 4


@pytest.mark.parametrize("readable", [True, False])
async def test_an_edit_that_cannot_work_asks_nobody_unless_that_would_reveal_the_file(
    world, readable
):
    api = await world.start(guard=[] if readable else [{"tool": "read_file", "action": "deny"}])
    world.model.on("go", call("edit_file", path="app.ini", old="a", new="b"), "done")
    run = await api.chat("go")
    assert run["status"] == ("COMPLETED" if readable else "PAUSED")
    assert ("No such file" in str(world.model.requests)) == readable


async def test_a_plan_s_summary_keeps_the_tools_and_invites_no_failure(world):
    (world.folder / "ws").mkdir()
    api = await world.start(workspaces={"ws": {"path": "ws"}})
    await become(world, "plan_execute", workspace="ws")
    planner(world, {"one": [], "two": []})
    await api.chat("go")
    step, summary = world.model.requests[-2:]
    assert (summary["tools"], summary["tool_choice"]) == (step["tools"], "none")
    assert "not done" not in texts(summary, "user")[-1]
    assert "'ws'" not in texts(summary, "system")[0]  # A model takes the name for a folder.


@pytest.mark.parametrize(
    ("answer", "news"),
    [
        ("**NOTHING_TO_REPORT**.", ""),
        ("[nothing\\_to\\_report]", ""),
        ("Status: Nothing to report!", ""),
        ("「NOTHING_TO_REPORT」。", ""),
        ("Volume 12 is full.\n\n`NOTHING_TO_REPORT`", "Volume 12 is full."),
        ("Nothing to report on A, but B is down.", "Nothing to report on A, but B is down."),
    ],
)
def test_the_word_for_silence_is_never_shown_and_swallows_no_news(answer, news):
    assert lifecycle.strip_nothing_to_report(answer) == news
