"""Tool calls that a model writes as text, because its server does not parse them.

Such text is never run and never shown: nothing tells a call that the model meant from one that it
repeats out of a page or a file.
"""

import re
from collections.abc import Collection

from sayso.runtime.models import Restartable

# How the common chat templates open a call.
_MARKS = (
    *("<tool_call", "<toolcall", "<TOOLCALL", "<tool_use", "<tool_code", "<function_call"),
    *("<function=", "<function name=", "<invoke name=", "<minimax:tool_call", "<seed:tool_call"),
    *("<|tool_call", "<|python_tag|>", "<|function_call", "<|START_ACTION|>", "<|action_start|>"),
    *("<|channel|>commentary to=", "<start_function_call>", "<｜tool▁call", "<｜DSML｜"),
    *("[TOOL_CALLS]", "[TOOL_REQUEST]", "```tool_code", "```tool_call"),
)
_MARK = re.compile("|".join(map(re.escape, _MARKS)))
_MARK_STARTS = {mark[:end] for mark in _MARKS for end in range(1, len(mark))}
_LAST_START = re.compile(r"(?:[<\[][^<\[]{0,30}|`{1,3}\w{0,9})\Z")
_CODE = re.compile(r"```(?!tool_c).*?```|(?<!`)`[^`\n]+`", re.DOTALL)
# Without a mark, a call is a whole reply that names a tool: as JSON, as Python or in ReAct's form.
_FENCE = r"\s*(?:```\w*\s*)?"
_AS_JSON = re.compile(
    _FENCE + r"""\[?\s*\{.{0,120}?["'](?:name|tool|tool_name|function|action)["']\s*:\s*"""
    r"""["'](?:functions\.)?([\w.-]+)["']\s*(?:\}|,\s*["'](?:arg|param|input|\w+_input))""",
    re.DOTALL,
)
_AS_PYTHON = re.compile(_FENCE + r"\[?(?:functions\.)?([\w-]+)\((?:\)|\w+\s*=|\{)")
_AS_ACTION = re.compile(r"^Action: *([\w.-]+)\s+Action Input:", re.MULTILINE)
_OPENING_CHARACTERS = 200


def find(text: str, tools: Collection[str]) -> int | None:
    """Where a written call begins, if there is one. A mark that is quoted as code is none."""
    if _opens_with_call(text, tools) and text.rstrip().endswith(("}", "]", ")", "```")):
        return 0
    if (action := _AS_ACTION.search(text)) and action[1] in tools:
        return action.start()
    if not _MARK.search(text):
        return None
    prose = _CODE.sub(lambda code: " " * len(code[0]), text)
    found = _MARK.search(prose if prose.strip() else text)
    return found.start() if found else None


def _opens_with_call(text: str, tools: Collection[str]) -> bool:
    found = _AS_JSON.match(text) or _AS_PYTHON.match(text)
    return found is not None and found[1] in tools


class Gate:
    """Passes a reply on as it is written, but holds back whatever may be a written call."""

    def __init__(self, listener: Restartable, tools: Collection[str]) -> None:
        self._listener, self._tools = listener, tools
        self.think = listener.think
        self._held: list[str] = []
        self._begun = self._shut = False

    def restart(self) -> None:
        self._held, self._begun, self._shut = [], False, False
        self._listener.restart()

    def write(self, delta: str) -> None:
        if self._begun and not self._held and not _is_suspect(delta):
            self._listener.write(delta)
            return
        self._held.append(delta)
        if not self._shut:
            text = "".join(self._held)
            clear = self._clear_length(text)
            self._held = [text[clear:]] if clear < len(text) else []
            if clear:
                self._begun = True
                self._listener.write(text[:clear])

    def release(self) -> None:
        """The reply has ended, and is no written call."""
        if self._held:
            self._listener.write("".join(self._held))
            self._held = []

    def _clear_length(self, text: str) -> int:
        if not self._begun:
            self._shut = _opens_with_call(text, self._tools)
            if self._shut or (len(text) < _OPENING_CHARACTERS and self._may_open(text.lstrip())):
                return 0
        if mark := _MARK.search(text):
            self._shut = True
            return mark.start()
        start = _LAST_START.search(text[-40:])
        return len(text) - len(start[0]) if start and start[0] in _MARK_STARTS else len(text)

    def _may_open(self, text: str) -> bool:
        word = text.partition("(")[0]
        return text.startswith(("{", "[", "`")) or any(t.startswith(word) for t in self._tools)


def _is_suspect(delta: str) -> bool:
    return "<" in delta or "[" in delta or "`" in delta
