"""Detects tool calls that a model writes as text, because its server does not parse them.

Such text is never run and never shown, because a call that the model intends looks the same as one
that it repeats from a web page or a file. `find` checks a complete reply, and `StreamFilter` keeps
such text out of the live stream.
"""

import ast
import re
from collections.abc import Collection, Iterator, Mapping

from sayso.runtime.ports.model import Listener
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.tools.repair import tool_name

Tools = Mapping[str, ToolSpec]

# The markers with which common chat templates open a call.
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
# A marker that a sentence only mentions is followed by a word or by punctuation.
_MENTION = re.compile(
    r"""[<\[][^>\]\n]{0,40}[>\]](?: +([\w.-]+)|[,.;:)"'”…\u3000-\u9fff\uff00-\uffef])"""
)
_FENCED = re.compile(r"^ *(```|~~~)(?!tool_c).*\n((?s:.*?))(?:\1|\Z)", re.MULTILINE)
_OTHER_CODE = re.compile(r"(?<!`)(``?)(?!`)[^\n]+?\1|(?<=\n\n)(?: {4}.*\n?)+")

# A call without a marker starts a line, or for JSON a sentence. It counts only if it names a tool.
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
    """Return the index at which a call written as text begins, or None if there is none.

    Code counts as an example rather than a call, unless it is a code block that ends the reply.
    """
    blocks = list(_FENCED.finditer(text))
    prose = _OTHER_CODE.sub(_blank, _FENCED.sub(_blank, text))
    starts = [*_call_starts(prose, tools), *_python_call_start(prose, tools)]
    if blocks and not text[(last := blocks[-1]).end() :].strip():
        code = last[2].strip()
        # After a sentence, `read_file("a")` in a block is more likely the user's own function.
        may_be_python = not text[: last.start()].strip() or "default_api." in code
        if 0 in (
            *_call_starts(code, tools),
            *(_python_call_start(code, tools) if may_be_python else ()),
        ):
            starts.append(last.start())
    return min(starts, default=None)


def _blank(code: re.Match[str]) -> str:
    return "\0" * len(code[0].rstrip("\n")) + ("\n" if code[0].endswith("\n") else "")


def _call_starts(text: str, tools: Tools) -> Iterator[int]:
    def spec(name: str | None) -> ToolSpec | None:
        return tools.get(tool_name(name, tools)) if name else None

    for found in MARK.finditer(text):
        if not (mention := _MENTION.match(text, found.start())) or spec(mention[1]):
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


def _python_call_start(text: str, tools: Tools) -> Iterator[int]:
    """A call in Python's syntax counts only if the rest of the text is Python too."""
    found = next((f for f in _AS_PYTHON.finditer(text) if tool_name(f[1], tools) in tools), None)
    if found:
        try:
            # Python would warn about an unknown escape, so replace all escapes.
            ast.parse(re.sub(r"\\.", "x", text[found.start() :]))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        yield found.start()


OPENING_CHARACTERS = 200  # This much of a JSON object is read before it counts as an answer.
_MARK_STARTS = {mark[:end] for mark in MARKS for end in range(1, len(mark))}
_LAST_START = re.compile(r"(?:<\|[^<]{0,30}|[<\[][^<\[]{0,30}|`{1,3}\w{0,9})\Z")
_OPENING = re.compile(r"^(?:`{1,3}\w{0,12}(?:\n|\Z))?[\[<]?([\w.-]*)(?=(\W|\Z))", re.MULTILINE)
_OPENING_WORDS = ("Action", "functools", "tools")
_SUSPECT = re.compile(r"[<\[`\n]")


class StreamFilter:
    """A `Listener` that passes a reply on, but holds back text that may be a tool call.

    When in doubt it holds the text back, which only delays that text until the reply ends.
    """

    def __init__(self, listener: Listener, tools: Collection[str]) -> None:
        self._listener, self._tools = listener, tools
        self.think = listener.think
        self._held: list[str] = []
        # Whether part of the current line has been passed on, and whether all further text is held.
        self._in_line = self._holding_all = False

    def restart(self) -> None:
        self._held, self._in_line, self._holding_all = [], False, False
        self._listener.restart()

    def write(self, delta: str) -> None:
        if self._in_line and not self._held and not _SUSPECT.search(delta):
            self._listener.write(delta)
            return
        self._held.append(delta)
        if not self._holding_all:
            text = "".join(self._held)
            safe = self._safe_length(text)
            self._held = [text[safe:]] if safe < len(text) else []
            if safe:
                self._in_line = text[safe - 1] != "\n"
                self._listener.write(text[:safe])

    def release(self) -> None:
        """Pass on the held text, because the finished reply contains no call."""
        if self._held:
            self._listener.write("".join(self._held))
            self._held = []

    def _safe_length(self, text: str) -> int:
        """Return how much of the text's start is certainly not part of a call."""
        mark = MARK.search(text)
        for line in _OPENING.finditer(text):
            if mark and mark.start() <= line.start():
                break
            if (line.start() or not self._in_line) and self._may_open_call(line, text):
                return line.start()
        if mark:
            self._holding_all = True
            return mark.start()
        start = _LAST_START.search(text[-40:])
        return len(text) - len(start[0]) if start and start[0] in _MARK_STARTS else len(text)

    def _may_open_call(self, line: re.Match[str], text: str) -> bool:
        """Whether this line may start a call.

        If that is likely, also hold back all further text.
        """
        word, following = line[1].removeprefix("functions."), line[2]
        if not following:
            names = (*self._tools, *_OPENING_WORDS, "functions.")
            return any(name.startswith(word) for name in names)
        if not word and following == "{":
            start = text[line.end() : line.end() + OPENING_CHARACTERS]
            names_tool = any(f'"{tool}"' in start for tool in self._tools)
            self._holding_all = names_tool or bool(ARGUMENTS_KEY.search(start))
            return self._holding_all or len(start) < OPENING_CHARACTERS
        self._holding_all = following in "({[>:" and (word in self._tools or word in _OPENING_WORDS)
        return self._holding_all
