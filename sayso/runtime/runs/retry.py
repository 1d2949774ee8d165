"""A run that stopped after a side effect: what it had done, and how its retry goes on."""

from dataclasses import replace

import orjson

from sayso.runtime.records import Checkpoint, Entry, Run
from sayso.runtime.runs import plans
from sayso.runtime.states import Status
from sayso.runtime.values import ToolCall, new_id
from sayso.runtime.work import Work

MAX_LISTED, LABEL_CHARACTERS = 10, 80


def side_effects(work: Work, run: Run) -> list[ToolCall]:
    """The run's calls that were started and may have changed something."""
    return _side_effects(work, _entries(work, run))


def account(calls: list[ToolCall]) -> str:
    """For the person whose run has failed."""
    labels = ["…"] * (len(calls) > MAX_LISTED) + [_label(call) for call in calls[-MAX_LISTED:]]
    return (
        f"Before that, {len(calls)} of its calls had run: {', '.join(labels)}. "
        "A retry goes on from there."
    )


def take_over(work: Work, run: Run, fresh: Checkpoint) -> Checkpoint | None:
    """If this run retries one that stopped after a side effect, give it that run's history.

    Returns the checkpoint to start from. None means that the run starts from its message.
    """
    attempt = work.tx.runs.get(session_id=run.session_id, turn_id=run.replaces)
    if attempt is None or attempt.status not in (Status.FAILED, Status.CANCELLED):
        return None
    entries = _entries(work, attempt)
    same = (attempt.content, attempt.attachments) == (run.content, run.attachments)
    if not (same and _side_effects(work, entries)):
        return None
    while entries[-1].kind == "message" and entries[-1].message.role == "assistant":
        entries.pop()  # The start of an answer that was stopped.
    ids = {call.id: f"call_{new_id()[-20:]}" for entry in entries for call in entry.message.calls}
    for entry in entries:
        message = entry.message
        calls = tuple(replace(call, id=ids[call.id]) for call in message.calls)
        copy = replace(message, calls=calls, call_id=ids.get(message.call_id or ""))
        work.record(run, copy, entry.kind)
    last = attempt.checkpoint
    if last is None or (last.graph, last.behaviour) != (fresh.graph, fresh.behaviour):
        return fresh
    if plan := attempt.plan:
        for index, step in enumerate(plan.steps):
            if (step.status, step.result) == ("failed", attempt.error):
                plan = plans.changed(plan, index, status="running", result=None)
        plans.store(work, run, plan)
    return replace(last, visits=0)


def _entries(work: Work, run: Run) -> list[Entry]:
    work.save_entries()
    kinds = ("message", "aside", "summary")
    return work.tx.entries.find(session_id=run.session_id, run_id=run.id, kind=kinds, order="seq")


def _side_effects(work: Work, entries: list[Entry]) -> list[ToolCall]:
    tools = work.deps.tools
    started = {entry.message.call_id for entry in entries if entry.message.ran}
    return [
        call
        for entry in entries
        for call in entry.message.calls
        if call.id in started and (call.tool not in tools or tools[call.tool].has_effects)
    ]


def _label(call: ToolCall) -> str:
    first = next(iter(call.arguments.values()), "")
    text = " ".join((first if isinstance(first, str) else orjson.dumps(first).decode()).split())
    return f"{call.tool}({text[:LABEL_CHARACTERS]}{'…' * (len(text) > LABEL_CHARACTERS)})"
