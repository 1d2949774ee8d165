"""Answer the journal's calls in three stages: check, run, record."""

import asyncio
import logging

from sayso.runtime.decisions import Question
from sayso.runtime.delegation import Delegate, Delegation
from sayso.runtime.ports.tool import Tool, ToolError
from sayso.runtime.records import Outcome, Step
from sayso.runtime.turn import Turn

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
QUICK_SECONDS = 0.02


async def run_calls(turn: Turn) -> Question | Delegation | None:
    """Reads go side by side, the rest in order, up to the first call that must be waited for."""
    reads: list[str] = []
    tasks: list[str] = []  # Delegations, which go side by side too.
    for step in [step for step in turn.journal.values() if step.outcome is None]:
        checked = check(turn, step)
        if isinstance(checked, Outcome):
            turn.finish_call(step.call.id, checked)
        elif isinstance(checked, Delegate):
            tasks.append(step.call.id)
        elif tasks:
            break
        elif isinstance(checked, Tool) and checked.spec.read_only:
            reads.append(step.call.id)
        else:
            await _read(turn, reads)
            reads = []
            if isinstance(checked, Question):
                return checked
            await _run(turn, step.call.id)
    await _read(turn, reads)
    return Delegation(tuple(tasks)) if tasks else None


def check(turn: Turn, step: Step) -> Tool | Outcome | Question:
    """The tool, if the call may run now, under today's rules."""
    call = step.call
    if (tool := turn.tools.get(call.tool)) is None:
        known = ", ".join(turn.tools) or "none"
        return Outcome(False, f"There is no tool called {call.tool!r}. The tools are: {known}.")
    if call.defect:
        return Outcome(False, f"{call.defect} The call did not run.")
    if step.attempts >= MAX_ATTEMPTS:
        return Outcome(False, f"The call was cut short {MAX_ATTEMPTS} times, and was given up.")
    try:
        reading = tool.read(call.arguments, turn.tool_context)
    except ToolError as error:
        return Outcome(False, str(error))
    verdict = turn.deps.guard.judge(tool.spec, reading, late=turn.run.late)
    log.debug("Guard on %s: %s. %s", call.tool, verdict.action, verdict.reason)
    policy = verdict.policy
    if verdict.action == "deny":
        return Outcome(False, f"{verdict.reason}. It did not run.")
    if verdict.action == "allow" or (step.approved and step.approved.satisfies(policy)):
        return tool
    voters = set(policy.approvers or turn.admins)
    voters -= set() if policy.self_approval else {turn.run.sender_id}
    if len(voters) < policy.quorum:
        why = f"{policy.quorum} must approve it, and only {len(voters)} may"
        return Outcome(False, f"Denied: {why}. The call did not run.")
    reasons = ["The rules became stricter" * bool(step.approved), verdict.reason, reading.caution]
    return Question("call", ". ".join(filter(None, reasons)) + ".", policy, step)


async def _read(turn: Turn, call_ids: list[str]) -> None:
    """A read need not wait for its intent to be stored, and a quick one is done before that."""
    if not call_ids:
        return
    attempts = {key: asyncio.create_task(_attempt(turn, turn.journal[key])) for key in call_ids}
    try:
        _, slow = await asyncio.wait(attempts.values(), timeout=QUICK_SECONDS)
        if slow or any(attempt.result() is None for attempt in attempts.values()):
            await turn.checkpoint(starting=call_ids)
        for call_id, attempt in attempts.items():
            if outcome := await attempt:
                turn.finish_call(call_id, outcome)
    finally:
        for attempt in attempts.values():
            attempt.cancel()
    for call_id in call_ids:
        await _run(turn, call_id)


async def _run(turn: Turn, call_id: str) -> None:
    while (step := turn.journal[call_id]).outcome is None:
        if step.attempts:
            await asyncio.sleep(0.2 * step.attempts)
        await turn.checkpoint(starting=[call_id])
        if outcome := await _attempt(turn, step):
            turn.finish_call(call_id, outcome)


async def _attempt(turn: Turn, step: Step) -> Outcome | None:
    """Run a call once more. None if it is to be tried again."""
    call, tool = step.call, turn.tools[step.call.tool]
    unknown = "" if tool.spec.read_only else " Its outcome is unknown: it may have taken effect."
    try:
        async with asyncio.timeout(tool.timeout):
            return Outcome(True, await tool.run(call.arguments, turn.tool_context))
    except ToolError as error:
        text, transient = str(error), error.transient
    except TimeoutError:
        text, transient = f"The call timed out after {tool.timeout:g} s.{unknown}", True
    except Exception as error:
        log.exception("The tool %s failed", call.tool)
        text, transient = f"The tool failed: {error!r}.{unknown}", False
    again = transient and tool.spec.repeatable and step.attempts + 1 < MAX_ATTEMPTS
    return None if again else Outcome(False, text)
