"""Keep a tool call that is written as text out of a reply's live stream.

The gate errs towards holding text back, which only delays it until the reply has ended.
"""

import re
from collections.abc import Collection

from sayso.runtime.ports.model import Listener
from sayso.runtime.runs.written_calls import ARGUMENTS_KEY, MARK, MARKS

OPENING_CHARACTERS = 200  # So much of a JSON object is read before it is taken for an answer.
_MARK_STARTS = {mark[:end] for mark in MARKS for end in range(1, len(mark))}
_LAST_START = re.compile(r"(?:<\|[^<]{0,30}|[<\[][^<\[]{0,30}|`{1,3}\w{0,9})\Z")
_OPENING = re.compile(r"^(?:`{1,3}\w{0,12}(?:\n|\Z))?[\[<]?([\w.-]*)(?=(\W|\Z))", re.MULTILINE)
_OPENING_WORDS = ("Action", "functools", "tools")
_SUSPECT = re.compile(r"[<\[`\n]")


class Gate:
    """Passes a reply on as it is written, but holds back whatever may be a written call."""

    def __init__(self, listener: Listener, tools: Collection[str]) -> None:
        self._listener, self._tools = listener, tools
        self.think = listener.think
        self._held: list[str] = []
        self._in_line = self._shut = False  # `_in_line`: part of the current line has passed.

    def restart(self) -> None:
        self._held, self._in_line, self._shut = [], False, False
        self._listener.restart()

    def write(self, delta: str) -> None:
        if self._in_line and not self._held and not _SUSPECT.search(delta):
            self._listener.write(delta)
            return
        self._held.append(delta)
        if not self._shut:
            text = "".join(self._held)
            clear = self._clear_length(text)
            self._held = [text[clear:]] if clear < len(text) else []
            if clear:
                self._in_line = text[clear - 1] != "\n"
                self._listener.write(text[:clear])

    def release(self) -> None:
        """The reply has ended, and is no written call."""
        if self._held:
            self._listener.write("".join(self._held))
            self._held = []

    def _clear_length(self, text: str) -> int:
        mark = MARK.search(text)
        for line in _OPENING.finditer(text):
            if mark and mark.start() <= line.start():
                break
            if (line.start() or not self._in_line) and self._may_open_call(line, text):
                return line.start()
        if mark:
            self._shut = True
            return mark.start()
        start = _LAST_START.search(text[-40:])
        return len(text) - len(start[0]) if start and start[0] in _MARK_STARTS else len(text)

    def _may_open_call(self, line: re.Match[str], text: str) -> bool:
        """Also shuts the gate, once the line is likely to be a call."""
        word, following = line[1].removeprefix("functions."), line[2]
        if not following:
            names = (*self._tools, *_OPENING_WORDS, "functions.")
            return any(name.startswith(word) for name in names)
        if not word and following == "{":
            start = text[line.end() : line.end() + OPENING_CHARACTERS]
            names_tool = any(f'"{tool}"' in start for tool in self._tools)
            self._shut = names_tool or bool(ARGUMENTS_KEY.search(start))
            return self._shut or len(start) < OPENING_CHARACTERS
        self._shut = following in "({[>:" and (word in self._tools or word in _OPENING_WORDS)
        return self._shut
