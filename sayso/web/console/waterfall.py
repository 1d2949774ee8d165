"""A run's events as bars on one line of time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from sayso.runtime.core.records import LAST_EVENTS, Event, Run
from sayso.runtime.core.values import Json

WAIT_SHARE = 0.2  # A wait is drawn no longer than this part of the work, or hours would dwarf it.


@dataclass(slots=True)
class Bar:
    kind: Literal["queued", "node", "model", "tool", "wait"]
    name: str
    start: float
    end: float
    seq: int = 0
    data: Json = field(default_factory=dict)
    left: float = 0  # In hundredths of the line,
    width: float = 0
    shortened: bool = False  # and whether that is less than its time.


def bars(run: Run, events: Sequence[Event], end: float) -> list[Bar]:
    """Each node before its calls. What has not ended runs to `end`."""
    found = [Bar("queued", "", run.created_at, end)]
    step: Bar | None = found[0]  # The queue, a node or a wait: one at a time.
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
            found += [step] if step else []
        if event.type == "model_call":
            found.append(Bar("model", data["model"], at, event.created_at, event.seq, data))
        elif event.type == "tool_call_start":
            calls[data["callId"]] = Bar("tool", data["tool"], at, end, event.seq, dict(data))
            found.append(calls[data["callId"]])
        elif event.type == "tool_call_end" and (call := calls.get(data["callId"])):
            call.end = max(at, call.start)
            call.data |= data
    _place(found, run.created_at, end)
    return found


def _place(found: list[Bar], start: float, end: float) -> None:
    waits = [bar for bar in found if bar.kind == "wait"]
    longest = WAIT_SHARE * max(end - start - sum(w.end - w.start for w in waits), 1e-3)

    def along(moment: float) -> float:
        saved = sum(max(min(moment, wait.end) - wait.start - longest, 0) for wait in waits)
        return moment - start - saved

    whole = max(along(end), 1e-6)
    for bar in found:
        bar.left = min(max(100 * along(bar.start) / whole, 0), 100)
        bar.width = min(max(100 * along(bar.end) / whole - bar.left, 0), 100)
        bar.shortened = bar.kind == "wait" and bar.end - bar.start > longest
