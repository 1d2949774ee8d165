"""Turns a stored turn's entries and events into the ordered parts that the chat page shows."""

import heapq
import re
from dataclasses import dataclass, replace

from sayso.runtime.core.records import CallStatus, Entry, Event, Run
from sayso.runtime.core.states import ENDED, WORKING
from sayso.runtime.core.values import Json, ToolCall
from sayso.runtime.queries.turns import StoredTurn

# Events that were stored without a `status` give it only in the words of their result.
_STATUS_WORDS: dict[CallStatus, re.Pattern[str]] = {
    "denied": re.compile(r"\A(Denied\b|The \w+ was denied\.|Guard rule \d+ forbids )"),
    "unknown": re.compile(r"Its outcome is unknown"),
    "not_run": re.compile(r"\b(The call|It) did not run\b|\AThere is no tool called "),
}


@dataclass(frozen=True, slots=True)
class Part:
    kind: str  # The name of the macro in `parts.html` that renders the part, or "markdown".
    values: Json


Parts = dict[str, Part]  # Parts by key. Setting a key again replaces that part in its position.


def parts(turn: StoredTurn) -> Parts:
    """Return the parts between the person's message and the answer."""
    found: Parts = {}
    calls = {call.id: call for entry in turn.entries for call in entry.message.calls}
    shown = (event for event in turn.events if event.type not in ("phase", "model_call"))
    sources: list[list[Entry | Event]] = [[*messages_between(turn)], [*shown]]
    for item in heapq.merge(*sources, key=lambda item: item.created_at):
        if isinstance(item, Entry):
            _add_entry(found, item, calls)
        else:
            _add_event(found, item, turn)
    for decision in turn.decisions.values():
        # A question's card shows all that the call would. A call that awaits a sign-in has not run.
        awaits_sign_in = (decision.kind, decision.status) == ("connect", "pending")
        if decision.call and (decision.kind == "question" or awaits_sign_in):
            found.pop(f"call-{decision.call.id}", None)
    return found


def messages_between(turn: StoredTurn) -> list[Entry]:
    """Return the messages after the person's own and before the answer.

    A quick call ends before the message that made it is stored. So each message is given a time
    that is no later than its calls, and no later than the messages after it.
    """
    messages = [entry for entry in turn.entries if entry.kind == "message"]
    starts = [event for event in turn.events if event.type == "tool_call_start"]
    started = {event.data["callId"]: event.created_at for event in reversed(starts)}
    found, at = [], float("inf")
    for entry in reversed(messages[1 : -1 if turn.run.finish_reason else None]):
        times = (started[call.id] for call in entry.message.calls if call.id in started)
        at = min(at, entry.created_at, *times)
        found.append(replace(entry, created_at=at))
    return found[::-1]


def call_state(run: Run, data: Json) -> str:
    """Return a call's `CallStatus`, or "running". `data` joins the data of its events so far."""
    if "ok" not in data:
        in_sub_agent = data["tool"] == "delegate" and run.status not in ENDED
        return "running" if run.status in WORKING or in_sub_agent else "unknown"
    if status := data.get("status", "succeeded" if data["ok"] else None):
        return str(status)
    return next((s for s, words in _STATUS_WORDS.items() if words.search(data["result"])), "failed")


def last_reply(turn: StoredTurn) -> str:
    """Return the model's latest text in the ledger.

    The streamed draft holds the same text until the next reply begins, and must not be shown twice.
    """
    messages = (entry.message for entry in reversed(turn.entries) if entry.kind == "message")
    return next((m.content.strip() for m in messages if m.role == "assistant"), "")


def _add_entry(found: Parts, entry: Entry, calls: dict[str, ToolCall]) -> None:
    message, key = entry.message, f"entry-{entry.seq}"
    if message.role == "user":
        found[key] = Part("instruction", {"text": message.content})
    elif message.role == "assistant":
        found[key] = Part("markdown", {"text": message.content})
    elif not (message.ok or message.ran) and (call := calls.get(message.call_id or "")):
        # A call whose turn ended before it could start has no event for its end.
        values = found.setdefault(f"call-{call.id}", Part("tool", {"call": call})).values
        if "result" not in values:
            values.update(state="not_run", result=message.content)


def _add_event(found: Parts, event: Event, turn: StoredTurn) -> None:
    data = event.data
    match event.type:
        case "tool_call_start":
            call = ToolCall(data["callId"], data["tool"], data["arguments"])
            state = call_state(turn.run, data)
            found[f"call-{call.id}"] = Part("tool", {"call": call, "state": state})
        case "tool_call_end":
            if started := found.get(f"call-{data['callId']}"):
                started.values.update(state=call_state(turn.run, data), result=data["result"])
        case "notice":
            found[f"notice-{event.seq}"] = Part("notice", {"text": data["text"]})
        case "plan_created" if turn.run.plan:
            found["plan"] = Part("plan", {"steps": turn.run.plan.steps})
        case "approval_required":
            if decision := turn.decisions.get(data["approvalId"]):
                found[f"card-{decision.id}"] = Part("card", {"decision": decision})
