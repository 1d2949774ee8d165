"""Lets a retry continue from a run that stopped after a side effect, rather than repeat it."""

from dataclasses import replace
from typing import Any

import orjson

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Checkpoint, Entry, Run
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import ToolCall, new_id
from sayso.runtime.core.workspaces import own_files
from sayso.runtime.runs import results
from sayso.runtime.unit_of_work import UnitOfWork

MAX_LISTED, LABEL_CHARACTERS = 10, 80
RETRY_FORBIDDEN = (
    "That message was edited or deleted since. Send it again if you still want it done."
)


def side_effects(work: UnitOfWork, run: Run) -> list[ToolCall]:
    """Return the run's calls that were started and may have changed something."""
    calls = _side_effects(work, _entries(work, run))
    if not calls:
        return []
    # The ledger has the model's version of a call that people edited.
    approved = work.tx.decisions.find(
        session_id=run.root.session_id, kind="call", status="approved", order="created_at"
    )
    edited = {found.call.id: found.call for found in approved if found.edit and found.call}
    return [edited.get(call.id, call) for call in calls]


def describe_side_effects(calls: list[ToolCall]) -> str:
    """Tell the sender of a failed run which calls had already run."""
    labels = [_label(call) for call in calls[-MAX_LISTED:]]
    if len(calls) > MAX_LISTED:
        labels.insert(0, "…")
    return Text(
        "Before that, {count} of its calls had run: {calls}. A retry goes on from there.",
        count=len(calls),
        calls=", ".join(labels),
    )


def turn_to_replace(replaced: Run) -> str:
    """Return the turn that a retry or an edit replaces, skipping attempts that never began."""
    return replaced.replaces if replaced.replaces and not replaced.run_version else replaced.turn_id


def forbid_retry(work: UnitOfWork, run: Run) -> None:
    """Prevent retries of a run whose message was edited or deleted."""
    work.tx.runs.update(
        {"id": run.id}, notices=tuple(dict.fromkeys((*run.notices, RETRY_FORBIDDEN)))
    )


def continue_earlier_attempt(work: UnitOfWork, run: Run, fresh: Checkpoint) -> Checkpoint | None:
    """If this run retries one that stopped after a side effect, copy that run's history.

    Returns the checkpoint to start from. None means that the run starts from its message, with the
    steering instructions that the earlier attempt was given.
    """
    if not (attempts := _attempts(work, run)):
        return None
    attempt = attempts[-1]
    entries = _entries(work, attempt)
    stopped = attempts[0].status in (Status.FAILED, Status.CANCELLED)
    if not (stopped and _side_effects(work, entries)):
        user_messages = [
            e.message for e in entries if (e.kind, e.message.role) == ("message", "user")
        ]
        if steering := tuple(message.content for message in user_messages[1:]):
            work.move(run, run.status, steering=steering + run.steering)
        return None
    while entries[-1].kind == "message" and entries[-1].message.role == "assistant":
        entries.pop()  # Drop the final answer, or the part of it that was written.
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
                plan = plan.with_step(index, status="running", result=None)
        results.store_plan(work, run, plan)
    return replace(last, visits=0)


def _attempts(work: UnitOfWork, run: Run) -> list[Run]:
    """Return the run that this run retries, and its other retries that began, oldest first."""

    def begun(**where: Any) -> list[Run]:
        found = work.tx.runs.find(session_id=run.session_id, content=run.content, **where)
        same_files = (other for other in found if own_files(other) == own_files(run))
        return [other for other in same_files if other.run_version and other.id != run.id]

    attempts = later = begun(turn_id=run.replaces)
    while later := later and begun(replaces=tuple(other.turn_id for other in later)):
        attempts = attempts + later
    return sorted(attempts, key=lambda attempt: attempt.run_version)


def _entries(work: UnitOfWork, run: Run) -> list[Entry]:
    work.save_entries()
    kinds = ("message", "aside", "summary")
    return work.tx.entries.find(session_id=run.session_id, run_id=run.id, kind=kinds, order="seq")


def _side_effects(work: UnitOfWork, entries: list[Entry]) -> list[ToolCall]:
    tools = work.config.tools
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
    if len(text) > LABEL_CHARACTERS:
        text = text[:LABEL_CHARACTERS] + "…"
    return f"{call.tool}({text})"
