"""Turns a run's events into the bars of its timeline chart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from sayso.runtime.core.records import LAST_EVENTS, Event, Run
from sayso.runtime.core.values import Json

# A wait is drawn no longer than this share of the working time. Otherwise a wait of hours would
# make all other bars invisible.
WAIT_SHARE = 0.2


@dataclass(slots=True)
class Bar:
    kind: Literal["queued", "node", "model", "tool", "wait"]
    name: str
    start: float
    end: float
    seq: int = 0
    data: Json = field(default_factory=dict)
    left: float = 0  # The position and width are percentages of the timeline.
    width: float = 0
    shortened: bool = False  # Whether this is a wait that is drawn shorter than it was.


def bars(run: Run, events: Sequence[Event], end: float) -> list[Bar]:
    """Return the bars, with each graph node before its calls. Unfinished bars extend to `end`."""
    found = [Bar("queued", "", run.created_at, end)]
    step: Bar | None = found[0]  # The current queue, node or wait bar. These never overlap.
    calls: dict[str, Bar] = {}
    node = ""
    for event in events:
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
        if event.type == "model_call":
            found.append(Bar("model", data["model"], at, event.created_at, event.seq, data))
        elif event.type == "tool_call_start":
            calls[data["callId"]] = Bar("tool", data["tool"], at, end, event.seq, dict(data))
            found.append(calls[data["callId"]])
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
