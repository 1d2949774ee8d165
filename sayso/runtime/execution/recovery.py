"""Recovers runs after a crash, a change of settings, or repeated failures of the worker.

`review` finds anything that a person must decide before a run resumes. `fail_stuck_run` ends a run
that no worker can claim.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import orjson

from sayso.runtime.approvals import cards
from sayso.runtime.core.i18n import Text, as_text, sentences, tr, translate
from sayso.runtime.core.records import Checkpoint, Policy, Step
from sayso.runtime.core.states import ACTIVE, WORKING, Status
from sayso.runtime.core.values import Address
from sayso.runtime.ports.tool import Tool
from sayso.runtime.runs import lifecycle
from sayso.runtime.runs.decisions import Question
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

MAX_CRASHES = 3


def review(
    checkpoint: Checkpoint,
    fresh: Checkpoint,
    tools: Mapping[str, Tool],
    crashes: int,
    *,
    runs_calls: bool = True,
) -> tuple[Checkpoint, Question | None]:
    """Check whether a run can safely resume from its checkpoint.

    Returns the checkpoint to store, and the question that a person must answer first, if any. The
    returned checkpoint records the current definitions, so each change is asked about only once.
    """
    reasons: list[str] = []
    if crashes >= MAX_CRASHES:
        reasons.append(
            Text("The gateway has stopped {count} times at this point of the run.", count=crashes)
        )
    if checkpoint.behaviour != fresh.behaviour:
        reasons.append("The agent's type, prompt or tools have changed since this run began.")
    elif checkpoint.graph != fresh.graph:
        reasons.append("This run began under another version of the agent's graph.")
    journal, interrupted = [], None
    for step in checkpoint.journal:
        tool = tools.get(step.call.tool)
        definition = tool.identity if tool else None
        changed = step.definition != definition
        if step.outcome is None and step.attempts and (changed or not _is_repeatable(tool)):
            interrupted = interrupted or step
        if step.outcome is None and changed:
            how = "has changed" if tool else "has gone missing"
            reasons.append(
                Text(
                    "The tool {tool} {change} since the call was made.",
                    tool=step.call.tool,
                    change=as_text(how),
                )
            )
            step = replace(step, definition=definition, approved=None, basis=None)
        journal.append(step)
    updated = replace(checkpoint, behaviour=fresh.behaviour, journal=tuple(journal))
    if checkpoint.graph != fresh.graph:
        updated = replace(updated, graph=fresh.graph, node="", state={})  # The graph starts over.
    if interrupted and runs_calls:
        return updated, _outcome_question(interrupted, reasons)
    return updated, Question("change", sentences(*reasons), Policy()) if reasons else None


async def fail_stuck_run(transactions: Transactions, session_id: str, error: BaseException) -> None:
    """Fail the run at the head of a session's queue, after workers have repeatedly failed on it.

    This tells the sender, and lets later runs proceed. The stored run may itself be damaged, so
    each further attempt reads less of it.
    """

    def find_first(work: UnitOfWork) -> list[str]:
        run_ids = partial(
            work.tx.runs.pluck, "id", order="position", limit=1, session_id=session_id
        )
        return run_ids(status=WORKING) or run_ids(status=Status.QUEUED)

    def fail(work: UnitOfWork, **reset: object) -> None:
        if reset:
            work.tx.runs.update({"id": run_id}, **reset)
        run = work.lock_run(run_id, session_id)
        if run.status in ACTIVE and not work.node.defer_to_other_node(work.tx, run):
            lifecycle.fail(work, run, text)

    def mark_failed(work: UnitOfWork) -> None:
        ended = {"error": text, "checkpoint": None, "downstream_token": None}
        work.tx.runs.update({"id": run_id, "status": ACTIVE}, status=Status.FAILED, **ended)
        [stored] = work.tx.runs.pluck("address", id=run_id)
        with contextlib.suppress(ValueError, TypeError):
            with work.language_of(address := Address(**orjson.loads(stored))):
                reply = tr("⚠️ I could not answer that. {why}", why=cards.escape(translate(text)))
            work.post(address, reply, session_id=session_id)

    if not (found := await transactions.write_with_retry(find_first)):
        return
    [run_id] = found
    text = Text(
        "Sayso itself failed ({error}). See its log for run {run}.",
        error=type(error).__name__,
        run=run_id,
    )
    for job in (fail, partial(fail, checkpoint=None, plan=None, steering=(), reserved=None)):
        with contextlib.suppress(Exception):
            await transactions.write_with_retry(job)
            return
    await transactions.write_with_retry(mark_failed)


def _is_repeatable(tool: Tool | None) -> bool:
    return tool is not None and tool.spec.repeatable


def _outcome_question(step: Step, reasons: list[str]) -> Question:
    reason = "The gateway stopped while this call ran, so it may have done all, part or none of it."
    return Question("outcome", sentences(reason, *reasons), step.approved or Policy(), step)
