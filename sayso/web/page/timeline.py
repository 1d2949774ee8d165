"""Turns a stored turn's entries and events into the ordered parts that the chat page shows."""

import heapq
from dataclasses import dataclass

from sayso.runtime.core.records import Entry, Event
from sayso.runtime.core.states import WORKING
from sayso.runtime.core.values import Json, ToolCall
from sayso.runtime.queries.turns import StoredTurn


@dataclass(frozen=True, slots=True)
class Part:
    kind: str  # The name of the macro in `parts.html` that renders the part, or "markdown".
    values: Json


Parts = dict[str, Part]  # Parts by key. Setting a key again replaces that part in its position.


def parts(turn: StoredTurn) -> Parts:
    """Return the parts between the person's message and the answer."""
    found: Parts = {}
    messages = [entry for entry in turn.entries if entry.kind == "message"]
    # The first message is the person's own, and the last of a completed run is its answer.
    between = messages[1 : -1 if turn.run.finish_reason else None]
    shown = (event for event in turn.events if event.type not in ("phase", "model_call"))
    sources: list[list[Entry | Event]] = [[*between], [*shown]]
    for item in heapq.merge(*sources, key=lambda item: item.created_at):
        if isinstance(item, Entry):
            _add_entry(found, item)
        else:
            _add_event(found, item, turn)
    for decision in turn.decisions.values():
        # A question's card shows all that the call would. A call that awaits a sign-in has not run.
        awaits_sign_in = (decision.kind, decision.status) == ("connect", "pending")
        if decision.call and (decision.kind == "question" or awaits_sign_in):
            found.pop(f"call-{decision.call.id}", None)
    return found


def last_reply(turn: StoredTurn) -> str:
    """Return the model's latest text in the ledger.

    The streamed draft holds the same text until the next reply begins, and must not be shown twice.
    """
    messages = (entry.message for entry in reversed(turn.entries) if entry.kind == "message")
    return next((m.content.strip() for m in messages if m.role == "assistant"), "")


def _add_entry(found: Parts, entry: Entry) -> None:
    message, key = entry.message, f"entry-{entry.seq}"
    if message.role == "user":
        found[key] = Part("instruction", {"text": message.content})
    elif message.role == "assistant":
        found[key] = Part("markdown", {"text": message.content})


def _add_event(found: Parts, event: Event, turn: StoredTurn) -> None:
    data = event.data
    match event.type:
        case "tool_call_start":
            call = ToolCall(data["callId"], data["tool"], data["arguments"])
            state = "running" if turn.run.status in WORKING else "interrupted"
            found[f"call-{call.id}"] = Part("tool", {"call": call, "state": state})
        case "tool_call_end":
            if started := found.get(f"call-{data['callId']}"):
                state = "done" if data["ok"] else "failed"
                started.values.update(state=state, result=data["result"])
        case "notice":
            found[f"notice-{event.seq}"] = Part("notice", {"text": data["text"]})
        case "plan_created" if turn.run.plan:
            found["plan"] = Part("plan", {"steps": turn.run.plan.steps})
        case "approval_required":
            if decision := turn.decisions.get(data["approvalId"]):
                found[f"card-{decision.id}"] = Part("card", {"decision": decision})
