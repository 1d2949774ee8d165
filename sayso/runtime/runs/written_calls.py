"""Find tool calls that a model writes as text, because its server does not parse them.

Such text is never run and never shown: nothing tells a call that the model meant from one that it
repeats out of a page or a file.
"""

import ast
import re
from collections.abc import Iterator, Mapping

from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.tools.repair import tool_name

Tools = Mapping[str, ToolSpec]

# How the common chat templates open a call.
MARKS = (
    *("<tool_call", "<toolcall", "<TOOLCALL", "<tool_use", "<tool_code", "<function_call"),
    *("<function=", "<function name=", "<invoke name=", "<minimax:tool_call", "<seed:tool_call"),
    *("<|tool_call", "<|python_tag|>", "<|function_call", "<|START_ACTION|>", "<|action_start|>"),
    *("<|channel|>commentary to=", "<|start|>assistant to=", "<start_function_call>"),
    *(
        "<｜tool▁call",
        "<｜DSML｜",
        "[TOOL_CALLS]",
        "[TOOL_REQUEST]",
        "```tool_code",
        "```tool_call",
    ),
)
MARK = re.compile(f"(?:{'|'.join(map(re.escape, MARKS))})(?!_error|_id|_res|_output)")
ARGUMENTS_KEY = re.compile(r"""["'](?:arguments|args|parameters|params|(?:\w+_)?input)["']\s*:""")
# A mark that a sentence talks about is followed by a word or by punctuation.
_TALK = re.compile(
    r"""[<\[][^>\]\n]{0,40}[>\]](?: +([\w.-]+)|[,.;:)"'”…\u3000-\u9fff\uff00-\uffef])"""
)
_FENCED = re.compile(r"^ *(```|~~~)(?!tool_c).*\n((?s:.*?))(?:\1|\Z)", re.MULTILINE)
_OTHER_CODE = re.compile(r"(?<!`)(``?)(?!`)[^\n]+?\1|(?<=\n\n)(?: {4}.*\n?)+")

# Calls without a mark begin a line, or in JSON a sentence, and count only if they name a tool.
_AS_JSON = re.compile(
    r"(?:^|(?<=[.:!] )|(?<=[。：]))(?:<\w+>\s{0,9}|functools)?"
    r"(?:\[\s{0,9})?\{(?:.+\n?|\n(?= +\S))*",
    re.MULTILINE,
)
_NAME_KEY = re.compile(
    r"""["'](?:name|tool|tool_name|function|action)["']\s*:\s*["']([\w.-]+)["'](?!,\s*.descr)"""
)
_AS_XML = re.compile(r"^<([\w.-]+)(?: ?/>|>\s*</?([\w-]+)>| +([\w-]+)=)", re.MULTILINE)
_NAME_THEN_JSON = re.compile(r"""^(?:to=)?([\w.-]+)(?:\[ARGS\]|\s)?\{\s*["'}]""", re.MULTILINE)
_AS_ACTION = re.compile(r"^Action: *([\w.-]+)\s+Action Input:", re.MULTILINE)
_AS_PYTHON = re.compile(r"^\[?(?:print\()?([\w.-]+)\(", re.MULTILINE)


def find(text: str, tools: Tools) -> int | None:
    """Where a written call begins, if there is one.

    Code is an example and no call, except for a code block that ends the reply.
    """
    blocks = list(_FENCED.finditer(text))
    prose = _OTHER_CODE.sub(_blank, _FENCED.sub(_blank, text))
    starts = [*_calls(prose, tools), *_python_call(prose, tools)]
    if blocks and not text[(last := blocks[-1]).end() :].strip():
        code = last[2].strip()
        # After a sentence, `read_file("a")` in a block is more likely the user's own function.
        may_be_python = not text[: last.start()].strip() or "default_api." in code
        if 0 in (*_calls(code, tools), *(_python_call(code, tools) if may_be_python else ())):
            starts.append(last.start())
    return min(starts, default=None)


def _blank(code: re.Match[str]) -> str:
    return "\0" * len(code[0].rstrip("\n")) + "\n" * code[0].endswith("\n")


def _calls(text: str, tools: Tools) -> Iterator[int]:
    def spec(name: str | None) -> ToolSpec | None:
        return tools.get(tool_name(name, tools)) if name else None

    for found in MARK.finditer(text):
        if not (talk := _TALK.match(text, found.start())) or spec(talk[1]):
            yield found.start()
    for found in _AS_JSON.finditer(text) if "{" in text else ():
        named = next((name for name in _NAME_KEY.finditer(found[0]) if spec(name[1])), None)
        alone = named and found[0].strip("{}[] \n") == named[0]
        if alone or (named and ARGUMENTS_KEY.search(found[0])):
            yield found.start()
    for found in _AS_XML.finditer(text):
        inner, tool = found[2] or found[3], spec(found[1])
        if tool and inner in (None, found[1], *tool.parameters.get("properties", ())):
            yield found.start()
    for form in (_NAME_THEN_JSON, _AS_ACTION):
        yield from (found.start() for found in form.finditer(text) if spec(found[1]))


def _python_call(text: str, tools: Tools) -> Iterator[int]:
    """A call in Python's syntax counts only if the rest of the text is Python too."""
    found = next((f for f in _AS_PYTHON.finditer(text) if tool_name(f[1], tools) in tools), None)
    if found:
        try:
            # Python would warn of an unknown escape, and here any escape will do.
            ast.parse(re.sub(r"\\.", "x", text[found.start() :]))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        yield found.start()
