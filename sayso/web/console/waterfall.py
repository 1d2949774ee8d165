"""Turns a run's events into the bars of its timeline chart."""

from dataclasses import dataclass, field
from typing import Literal

from sayso.runtime.core.records import LAST_EVENTS
from sayso.runtime.core.values import Json, ToolCall
from sayso.runtime.queries.turns import StoredTurn

# A wait is drawn no longer than this share of the working time. Otherwise a wait of hours would
# make all other bars invisible.
WAIT_SHARE = 0.2


@dataclass(slots=True)
class Bar:
    kind: Literal["queued", "node", "model", "tool", "wait", "words", "verdict"]
    name: str  # For "words" it is what the agent said, and for "verdict" the decision's id.
    start: float
    end: float
    seq: int = 0
    data: Json = field(default_factory=dict)
    call: ToolCall | None = None
    left: float = 0  # The position and width are percentages of the timeline.
    width: float = 0
    shortened: bool = False  # Whether this is a wait that is drawn shorter than it was.


def bars(turn: StoredTurn, end: float) -> list[Bar]:
    """Return the bars, with each graph node before its calls. Unfinished bars extend to `end`."""
    run = turn.run
    found = [Bar("queued", "", run.created_at, end)]
    # What the agent wrote along with its calls, by the id of the first of those calls.
    messages = (entry.message for entry in turn.entries if entry.kind == "message")
    words = {m.calls[0].id: m.content.strip() for m in messages if m.calls}
    step: Bar | None = found[0]  # The current queue, node or wait bar. These never overlap.
    calls: dict[str, Bar] = {}
    node = ""
    for event in turn.events:
        at, data = event.created_at, event.data
        if event.type == "model_call":
            at -= data["seconds"]
        resumed = step and step.kind == "wait" and event.type in ("model_call", "tool_call_start")
        if event.type in ("phase", *LAST_EVENTS) or resumed:
            if step:
                step.end = max(at, step.start)
            node, step = data.get("phase", node), None
            if event.type == "paused":
                step = Bar("wait", data["pauseReason"] or "recovery", at, end)
            elif event.type not in LAST_EVENTS:
                step = Bar("node", node, at, end)
            if step:
                found.append(step)
        asked = turn.decisions.get(data.get("approvalId") or "")
        if said := words.pop(asked.call.id if asked and asked.call else data.get("callId", ""), ""):
            found.append(Bar("words", said, at, at))
        if event.type == "approval_resolved":
            found.append(Bar("verdict", data["approvalId"], at, at))
        elif event.type == "model_call":
            found.append(Bar("model", data["model"], at, event.created_at, event.seq, data))
        elif event.type == "tool_call_start":
            made = ToolCall(data["callId"], data["tool"], data["arguments"])
            calls[made.id] = Bar("tool", made.tool, at, end, event.seq, dict(data), made)
            found.append(calls[made.id])
        elif event.type == "tool_call_end" and (call := calls.get(data["callId"])):
            call.end = max(at, call.start)
            call.data |= data
    _set_positions(found, run.created_at, end)
    return found


def _set_positions(found: list[Bar], start: float, end: float) -> None:
    waits = [bar for bar in found if bar.kind == "wait"]
    longest = WAIT_SHARE * max(end - start - sum(w.end - w.start for w in waits), 1e-3)

    def position(moment: float) -> float:
        skipped = sum(max(min(moment, wait.end) - wait.start - longest, 0) for wait in waits)
        return moment - start - skipped

    total = max(position(end), 1e-6)
    for bar in found:
        bar.left = min(max(100 * position(bar.start) / total, 0), 100)
        bar.width = min(max(100 * position(bar.end) / total - bar.left, 0), 100)
        bar.shortened = bar.kind == "wait" and bar.end - bar.start > longest
