"""Runs the tool calls in a turn's journal: checks each call, runs it, and records its result.

A call with side effects is committed to the journal before it starts. After a crash, recovery can
therefore tell that the call may have happened.
"""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from sayso.runtime.core.errors import Refused, StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Outcome, Policy, Step
from sayso.runtime.core.values import Json
from sayso.runtime.execution import admission, caller, permission, writing
from sayso.runtime.execution.builtin_tools import AskUser
from sayso.runtime.execution.delegation import Delegate, Delegation
from sayso.runtime.execution.permission import MAX_ATTEMPTS
from sayso.runtime.execution.turn import Released, Turn
from sayso.runtime.ports.tool import Result, SignInRequired, Tool, ToolError
from sayso.runtime.runs import progress
from sayso.runtime.runs.decisions import Question
from sayso.runtime.runs.store_tool import StoreTool
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)
QUICK_SECONDS = 0.02  # A read that finishes within this time needs no checkpoint first.
Ending = Result | Outcome | ToolError | SignInRequired  # How an attempt at a call can end.


async def run_calls(turn: Turn) -> Question | Delegation | None:
    """Run the pending calls until one has to wait, and return what it waits for.

    Consecutive read-only calls run concurrently. All other calls run one at a time, in order.
    """
    reads: list[str] = []
    delegations: list[str] = []  # Sub-agents run concurrently too.
    pending = [call_id for call_id, step in turn.journal.items() if step.outcome is None]
    for call_id in pending:
        if turn.missing_sign_ins:
            break
        if turn.is_outdated:  # Even a read must not use a tool that was built from old settings.
            await turn.checkpoint()
        checked = await admission.check(turn, call_id)
        is_read = isinstance(checked, Tool) and checked.spec.read_only
        if not (isinstance(checked, Outcome) or is_read):
            if delegations and _uses_workspace(turn, call_id):
                break  # Do not prepare the workspace for a call that cannot start yet.
            # Finish the earlier reads first, so that the call's files are checked just before it
            # runs.
            await _run_reads(turn, reads)
            if turn.missing_sign_ins:
                return _sign_in_question(turn)
            reads, checked = [], await admission.admit(turn, call_id, checked)
        if isinstance(checked, AskUser):
            checked = Question("question", "", Policy((turn.run.sender_id,)), turn.journal[call_id])
        if isinstance(checked, Outcome):
            turn.finish_call(call_id, checked)
        elif isinstance(checked, Delegate):
            delegations.append(call_id)
        elif delegations:  # Later calls wait until the sub-agents have finished.
            break
        elif isinstance(checked, Tool) and checked.spec.read_only:
            reads.append(call_id)
        else:
            await _run_reads(turn, reads)
            reads = []
            if isinstance(checked, Question):
                return checked
            await _run_admitted(turn, call_id)
    await _run_reads(turn, reads)
    if turn.missing_sign_ins:
        return _sign_in_question(turn)
    return Delegation(tuple(delegations), turn.tool_context) if delegations else None


async def replay_approved(turn: Turn) -> None:
    """Run the stored calls that people have approved, up to the first call that may not run yet."""
    pending = {call_id: step for call_id, step in turn.journal.items() if step.outcome is None}
    for call_id, step in pending.items():
        checked = await admission.check(turn, call_id) if step.approved else None
        if isinstance(checked, Tool | Question):
            checked = await admission.admit(turn, call_id, checked)
            if isinstance(checked, Outcome):
                turn.finish_call(call_id, checked)
                continue
        if not isinstance(checked, Tool) or isinstance(checked, AskUser | Delegate):
            # Undo `admit`'s changes to the step. The graph checks it again, and asks or refuses.
            turn.journal[call_id] = step
            return
        await _run_admitted(turn, call_id)
        if turn.missing_sign_ins:
            return


def _sign_in_question(turn: Turn) -> Question:
    """Ask for the sign-in that the first such call needs. The others try again afterwards."""
    call_id, service = next(iter(turn.missing_sign_ins.items()))
    name, policy = turn.run.sender.name, Policy((turn.run.sender_id,))
    reason = Text(
        "{name} must sign in to {service} with their own account.", name=name, service=service
    )
    return Question("connect", reason, policy, turn.journal[call_id], service=service)


def _uses_workspace(turn: Turn, call_id: str) -> bool:
    return turn.tools[turn.journal[call_id].call.tool].workspace_use != "none"


async def _run_admitted(turn: Turn, call_id: str) -> None:
    async with writing.recording(turn, turn.tools[turn.journal[call_id].call.tool]):
        await _run_call(turn, call_id)
    await permission.update_plan_pins(turn, turn.journal[call_id])


async def _run_reads(turn: Turn, call_ids: list[str]) -> None:
    """Run read-only calls concurrently. They start at once, and only slow ones get a checkpoint."""
    if not call_ids:
        return
    attempts = {key: asyncio.create_task(_attempt(turn, turn.journal[key])) for key in call_ids}
    try:
        _, slow = await asyncio.wait(attempts.values(), timeout=QUICK_SECONDS)
        if slow or any(attempt.result() is None for attempt in attempts.values()):
            await turn.checkpoint(starting=call_ids)
        if slow and progress.is_wanted(turn.run):
            _, slow = await asyncio.wait(slow, timeout=progress.SLOW_SECONDS)
            if slow:
                await turn.write(lambda work: progress.show(work, turn.lock_run(work)))
        for call_id, attempt in attempts.items():
            if outcome := await attempt:
                _finish(turn, call_id, outcome)
    finally:
        for attempt in attempts.values():
            attempt.cancel()
    for call_id in call_ids:
        # Only the calls that failed with a transient error still lack an outcome. Retry those.
        await _run_call(turn, call_id)


async def _run_call(turn: Turn, call_id: str) -> None:
    """Run a call until it has an outcome. Each attempt is committed before it starts."""
    while (step := turn.journal[call_id]).outcome is None and call_id not in turn.missing_sign_ins:
        if step.attempts:
            await asyncio.sleep(0.2 * step.attempts)
        await turn.checkpoint(starting=[call_id])
        # If the lease expired during that commit, another node may have taken over the run.
        if not turn.services.node.may_act:
            raise Released
        if outcome := await _attempt(turn, step):
            _finish(turn, call_id, outcome)


async def _attempt(turn: Turn, step: Step) -> Ending | None:
    """Make one attempt at a call.

    Returns a `Result` on success, a failed `Outcome` for the model, a `ToolError` if the person
    must see the error too, `SignInRequired` if the call must wait for the person, or None if the
    call should be retried.
    """
    call, tool = step.call, turn.tools[step.call.tool]
    try:
        async with asyncio.timeout(tool.timeout):
            result = await _invoke(turn, tool, step)
    except Released:
        raise
    except SignInRequired as missing:
        return missing
    except Refused as refusal:
        return Outcome(False, str(refusal))
    except ToolError as error:
        if error.tell:
            return error
        problem = error
    except TimeoutError:
        problem = tool.broke_off(f"The call timed out after {tool.timeout:g} s.", transient=True)
    except Exception as error:
        log.exception("The tool %s failed", call.tool)
        problem = tool.broke_off(f"The tool failed: {error!r}.")
    else:
        return Result(result) if isinstance(result, str) else result
    should_retry = problem.transient and tool.spec.repeatable and step.attempts + 1 < MAX_ATTEMPTS
    return None if should_retry else Outcome(False, str(problem), failure=problem.failure)


async def _invoke(turn: Turn, tool: Tool, step: Step) -> str | Result:
    if not isinstance(tool, StoreTool):
        may_become = partial(permission.may_become, turn, step)
        context = replace(
            permission.context_for(turn, step),
            pins=step.pins or (),
            contained=step.contained,
            may_become=may_become,
            allows=partial(permission.allows, turn),
            audit=partial(_audit, turn, step),
            check_files=partial(permission.check_files, turn, step),
        )
        if tool.needs_caller:
            context = await caller.add_details(turn, step, context)
        return await tool.run(step.call.arguments, context)
    arguments = tool.parse(step.call.arguments)
    return await turn.write(lambda work: tool.apply(arguments, work, turn.lock_run(work), step))


async def _audit(turn: Turn, step: Step, kind: str, text: str, **facts: object) -> None:
    def job(work: UnitOfWork) -> None:
        run = turn.lock_run(work)
        about: Json = {"run": run.id, "call": step.call.id} | facts
        work.audit(kind, run.sender, text=text, **about)

    try:
        await turn.write(job)
    except (Released, StoreUnavailable):
        raise ToolError("The audit log could not record it.") from None


def _finish(turn: Turn, call_id: str, result: Ending) -> None:
    """Record a call's result.

    Its files and private messages enter the outbox in the same commit, so each is sent once.
    """
    if isinstance(result, SignInRequired):
        # The call certainly did not run, so recovery must not treat it as interrupted.
        turn.journal[call_id] = replace(turn.journal[call_id], attempts=0)
        turn.missing_sign_ins[call_id] = result.service
        return
    caller.send_private_texts(turn, call_id)
    if isinstance(result, ToolError):
        turn.warn(str(result))
        result = Outcome(False, str(result), failure=result.failure)
    elif isinstance(result, Result):
        for file in result.files:
            turn.send_file(file)
        result = Outcome(True, result.text, result.images, result.links, result.loaded)
    turn.finish_call(call_id, result, ran=True)
