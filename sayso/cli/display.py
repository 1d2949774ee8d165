"""Prints a conversation in a terminal.

All untrusted text goes through `Display.write`, which makes its control characters harmless.
"""

import os
import re
import sys
from datetime import datetime

from sayso.runtime.approvals import cards
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.values import Json, ToolCall

BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "31", "32", "33"
SUMMARY_LENGTH, LONG_LINES = 100, 20
_DIFF = {"+": GREEN, "-": RED, "@": DIM}
_LIGHT = str.maketrans("┏┃┣┗", "┌│├└")  # Only real cards may have the heavy frame.
# Terminal control characters, and the Unicode marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Display:
    def __init__(self) -> None:
        self._colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._mid_line = False
        self._answer = ""  # The part of the current reply that has been printed.

    def write(self, text: str, style: str = "") -> None:
        if text := _CONTROLS.sub(lambda found: reveal_hidden(found[0]), text.replace("\r\n", "\n")):
            self._print(text.translate(_LIGHT), style)

    def line(self, text: str = "", style: str = "") -> None:
        self.write(f"\n{text}\n" if self._mid_line else f"{text}\n", style)

    def end_reply(self) -> None:
        self._end_line()
        self._answer = ""

    def event(self, kind: str, data: Json) -> None:
        match kind:
            case "content_delta":
                self._show_answer(self._answer + data["delta"])
            case "snapshot":
                self._show_answer(data["content"])
            case "tool_call_start" | "tool_call_end" if data["tool"] == "ask_user":
                pass  # `question` shows this call.
            case "tool_call_start":
                arguments = " ".join(f"{name}={value}" for name, value in _arguments(data))
                self.line(f"→ {data['tool']} {_shorten(arguments)}", DIM)
            case "tool_call_end":
                mark, style = ("✓", DIM) if data["ok"] else ("✗", RED)
                self.line(f"  {mark} {_shorten(data['result'])}", style)
            case "file":
                self.line(
                    f"↓ {_one_line(data['name'])} ({data['size']:,} bytes). /save keeps it.", BOLD
                )
            case "notice":
                self.line(data["text"], YELLOW)
            case "plan_created":
                for step in data["steps"]:
                    self.line(f"{step['index'] + 1}. {_shorten(step['description'])}", DIM)
            case "step_start":
                self.line(f"▸ Step {data['index'] + 1}: {_shorten(data['description'])}", BOLD)
            case "step_end":
                self.line(f"  Step {data['index'] + 1} {data['status']}.", DIM)
            case "error" | "cancel":
                self.line(data["error"], RED if kind == "error" else DIM)

    def card(self, request: Json) -> None:
        """Print a whole call. Each line starts with a bar, so that no value can imitate a label."""
        title = cards.TITLES[request["kind"]]
        self._framed(
            "┏", f"{title}  {_one_line(request['tool'] or '')}".rstrip(), f"{BOLD};{YELLOW}"
        )
        for line in (request["summary"] or "").splitlines():
            self._framed("┃", _one_line(line), BOLD)
        call = cards.beside_diff(_call(request), request["diff"], request["summary"])
        for name, value in cards.displayed_arguments(call):
            self._framed("┃", f"{' '.join(name.split())}:", DIM)
            for line in (lines := value.split("\n")):
                self._framed("┃", f"  {line}")
            if len(lines) > LONG_LINES:  # The value's start may have scrolled off the screen.
                self._framed("┃", f"(That was {len(lines)} lines.)", YELLOW)
        if request["diff"]:
            self._framed("┣", "What it changes", YELLOW)
            for line in reveal_hidden(request["diff"]).rstrip("\n").split("\n"):
                self._framed("┃", f"  {line}", _DIFF.get(line[:1], ""))
        if editors := dict.fromkeys(request["editedBy"]):
            self._framed("┣", _one_line(f"Edited by {', '.join(editors)}"), YELLOW)
        if request["quorum"] > 1:
            agreed = ", ".join(f"{vote['name']} ({vote['by']})" for vote in request["votes"])
            votes = f"{len(request['votes'])} of {request['quorum']} approvals"
            self._framed("┣", _one_line(f"{votes}: {agreed or 'nobody yet'}"), YELLOW)
        for warning in request["warnings"]:
            self._framed("┣", _one_line(warning), RED)
        if "task" in request["offers"]:
            self._framed("┣", cards.task_offer(), DIM)
        until = datetime.fromisoformat(request["expiresAt"]).astimezone()
        self._framed(
            "┗", f"{_one_line(request['reason'])} Open until {until:%Y-%m-%d %H:%M}.", YELLOW
        )

    def question(self, request: Json) -> None:
        """Print the agent's question. It has no frame, because the model wrote all of it."""
        asked = request["arguments"]
        self.line(f"The agent asks: {reveal_hidden(asked['question'])}", BOLD)
        for number, choice in enumerate(asked.get("choices") or (), 1):
            self.line(f"  {number}. {_one_line(choice)}")
        if request["reason"]:
            self.line(_one_line(request["reason"]), DIM)

    def _end_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def _framed(self, edge: str, text: str, style: str = "") -> None:
        self._end_line()
        self._print(f"{edge} ", YELLOW)
        self.write(f"{text}\n", style)

    def _print(self, text: str, style: str) -> None:
        self._mid_line = not text.endswith("\n")
        print(f"\x1b[{style}m{text}\x1b[0m" if style and self._colour else text, end="", flush=True)

    def _show_answer(self, text: str) -> None:
        """Print the new part of a reply. Text cannot be erased, so a replacement starts below."""
        if text.startswith(self._answer):
            self.write(text.removeprefix(self._answer))
        elif text.strip() != self._answer.strip():
            self.end_reply()
            self.write(text)
        self._answer = text


def _arguments(data: Json) -> list[tuple[str, str]]:
    return cards.displayed_arguments(_call(data))


def _call(data: Json) -> ToolCall:
    return ToolCall(data["callId"] or "", data["tool"], data["arguments"] or {})


def _one_line(text: str) -> str:
    return reveal_hidden(" ".join(text.split()))


def _shorten(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SUMMARY_LENGTH else line[:SUMMARY_LENGTH] + "…"
