"""How a conversation looks in a terminal. All text passes `write`, which disarms it."""

import os
import re
import sys
from datetime import datetime

from sayso.runtime import cards
from sayso.runtime.values import Json, ToolCall

BOLD, DIM, RED, YELLOW = "1", "2", "31", "33"
GIST_LENGTH = 100
# What a terminal would obey, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Screen:
    def __init__(self) -> None:
        self._colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._mid_line = False
        self._answer = ""  # What is shown of the reply that is being written.

    def write(self, text: str, style: str = "") -> None:
        if text := _CONTROLS.sub(lambda found: cards.visible(found[0]), text.replace("\r\n", "\n")):
            self._mid_line = not text.endswith("\n")
            styled = f"\x1b[{style}m{text}\x1b[0m" if style and self._colour else text
            print(styled, end="", flush=True)

    def line(self, text: str = "", style: str = "") -> None:
        self.write("\n" * self._mid_line + text + "\n", style)

    def end_reply(self) -> None:
        self.write("\n" * self._mid_line)
        self._answer = ""

    def event(self, kind: str, data: Json) -> None:
        match kind:
            case "content_delta":
                self._show_answer(self._answer + data["delta"])
            case "snapshot":
                self._show_answer(data["content"])
            case "tool_call_start":
                arguments = " ".join(f"{name}={value}" for name, value in _arguments(data))
                self.line(f"→ {data['tool']} {_gist(arguments)}", DIM)
            case "tool_call_end":
                mark, style = ("✓", DIM) if data["ok"] else ("✗", RED)
                self.line(f"  {mark} {_gist(data['result'])}", style)
            case "plan_created":
                for step in data["steps"]:
                    self.line(f"{step['index'] + 1}. {_gist(step['description'])}", DIM)
            case "step_start":
                self.line(f"▸ Step {data['index'] + 1}: {_gist(data['description'])}", BOLD)
            case "step_end":
                self.line(f"  Step {data['index'] + 1} {data['status']}.", DIM)
            case "error" | "cancel":
                self.line(data["error"], RED if kind == "error" else DIM)

    def card(self, request: Json) -> None:
        """The whole call. A bar starts each of its lines, so that none can pass for ours."""
        title = cards.TITLES[request["kind"]]
        self.line(f"┌ {title}  {request['tool'] or ''}".rstrip(), f"{BOLD};{YELLOW}")
        for name, value in _arguments(request):
            self._barred(f"{' '.join(name.split())}:", DIM)
            for line in value.split("\n"):
                self._barred(f"  {line}")
        until = datetime.fromisoformat(request["expiresAt"]).astimezone()
        self.line(f"└ {request['reason']} Open until {until:%Y-%m-%d %H:%M}.", YELLOW)

    def _barred(self, text: str, style: str = "") -> None:
        self.write("│ ", YELLOW)
        self.write(f"{text}\n", style)

    def _show_answer(self, text: str) -> None:
        """A terminal cannot take text back, so a reply that replaces another starts below it."""
        if text.startswith(self._answer):
            self.write(text.removeprefix(self._answer))
        elif text.strip() != self._answer.strip():
            self.end_reply()
            self.write(text)
        self._answer = text


def _arguments(data: Json) -> list[tuple[str, str]]:
    return cards.shown(ToolCall(data["callId"] or "", data["tool"], data["arguments"] or {}))


def _gist(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= GIST_LENGTH else line[:GIST_LENGTH] + "…"
