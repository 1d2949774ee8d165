"""Answer the journal's calls in three stages: check, run, record."""

import asyncio
import logging
from dataclasses import replace

from sayso.runtime.approval import grants
from sayso.runtime.approval.decisions import Question
from sayso.runtime.approval.guard import Asker, Verdict, strictest
from sayso.runtime.errors import Refused
from sayso.runtime.ports.tool import Reading, Result, Tool, ToolError
from sayso.runtime.records import Outcome, Policy, Step
from sayso.runtime.runs.delegation import Delegate, Delegation
from sayso.runtime.runs.turn import Released, Turn
from sayso.runtime.tools.asking import AskUser
from sayso.runtime.tools.stored import StoreTool
from sayso.runtime.work import insist

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
QUICK_SECONDS = 0.02


async def run_calls(turn: Turn) -> Question | Delegation | None:
    """Reads go side by side, the rest in order, up to the first call that must be waited for."""
    reads: list[str] = []
    tasks: list[str] = []  # Delegations, which go side by side too.
    for step in [step for step in turn.journal.values() if step.outcome is None]:
        if not step.attempts and (step.basis or "").startswith("grant:"):  # It may be revoked now.
            step = turn.journal[step.call.id] = replace(step, approved=None, basis=None)
        checked = await _granted(turn, step, check(turn, step))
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
                return await _with_diff(turn, checked, step)
            await _run(turn, step.call.id)
    await _read(turn, reads)
    return Delegation(tuple(tasks), turn.tool_context) if tasks else None


def check(turn: Turn, step: Step) -> Tool | Outcome | Question:
    """The tool, if the call may run now, under today's rules."""
    call = step.call
    if (tool := turn.tools.get(call.tool)) is None:
        known = ", ".join(spec.name for spec in turn.offered) or "none"
        return Outcome(False, f"There is no tool called {call.tool!r}. The tools are: {known}.")
    if call.defect:
        return Outcome(False, f"{call.defect} The call did not run.")
    if step.attempts >= MAX_ATTEMPTS:
        return Outcome(False, f"The call was cut short {MAX_ATTEMPTS} times, and was given up.")
    try:
        reading = tool.read(call.arguments, turn.tool_context)
        verdict = _judge(turn, tool, reading)
    except ToolError as error:
        return Outcome(False, str(error))
    log.debug("Guard on %s: %s. %s", call.tool, verdict.action, verdict.reason)
    policy = verdict.policy
    if verdict.action == "deny":
        return Outcome(False, f"{verdict.reason}. It did not run.")
    if verdict.action == "allow" or (step.approved and step.approved.satisfies(policy)):
        if isinstance(tool, AskUser):
            return Question("question", "", Policy((turn.run.sender_id,)), step)
        return tool
    reasons = ["The rules became stricter" * bool(step.approved), verdict.reason, reading.caution]
    return Question("call", ". ".join(filter(None, reasons)) + ".", policy, step)


async def _granted(
    turn: Turn, step: Step, checked: Tool | Outcome | Question
) -> Tool | Outcome | Question:
    """A standing grant answers the question, where there is one."""
    if not isinstance(checked, Question) or checked.kind != "call":
        return checked
    policy = checked.policy
    grant = await turn.deps.store.read(lambda tx: grants.covering(tx, turn.run, step, policy))
    if grant is None:
        return checked
    step = replace(step, approved=grant.policy, basis=f"grant:{grant.id}")
    turn.journal[step.call.id] = step
    return check(turn, step)


def _judge(turn: Turn, tool: Tool, reading: Reading) -> Verdict:
    """A call that would permit others for good is judged as strictly as each of them."""
    guard, run = turn.deps.guard, turn.run
    askers = [Asker(run.sender, agent.id, agent.name) for agent in turn.agents]
    verdicts = [guard.judge(tool.spec, reading, asker, late=run.late) for asker in askers]
    if run.restored and not tool.spec.read_only:  # First, so that a card gives this reason.
        why = "This began before a restore from a backup, so it may have been done already"
        verdicts.insert(0, Verdict("ask", why))
    for name, arguments in reading.grants:
        if (other := turn.tools.get(name)) is None:
            raise ToolError(f"There is no tool called {name!r}.")
        inner = other.read(arguments, replace(turn.tool_context, read_outside=True))
        verdict = strictest([guard.judge(other.spec, inner, asker) for asker in askers])
        if inner.grants or verdict.policy.quorum > 1:
            raise ToolError(f"That call of {name} cannot be granted ahead. Leave it out.")
        verdicts += [Verdict("ask", "Approving also permits the calls listed, each time"), verdict]
    return strictest(verdicts)


async def _with_diff(turn: Turn, question: Question, step: Step) -> Question:
    tool = turn.tools[step.call.tool]
    return replace(question, diff=await tool.diff(step.call.arguments, turn.tool_context))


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
                _finish(turn, call_id, outcome)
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
        if not turn.deps.site.may_act:  # It was frozen since, and a person may have been asked.
            raise Released
        if outcome := await _attempt(turn, step):
            _finish(turn, call_id, outcome)


async def _attempt(turn: Turn, step: Step) -> Result | Outcome | ToolError | None:
    """Run a call once more. None if it is to be tried again."""
    call, tool = step.call, turn.tools[step.call.tool]
    unknown = "" if tool.spec.read_only else " Its outcome is unknown: it may have taken effect."
    try:
        async with asyncio.timeout(tool.timeout):
            result = await _result(turn, tool, step)
    except Released:
        raise
    except Refused as refusal:
        return Outcome(False, str(refusal))
    except ToolError as error:
        if error.tell:
            return error
        text, transient = str(error), error.transient
    except TimeoutError:
        text, transient = f"The call timed out after {tool.timeout:g} s.{unknown}", True
    except Exception as error:
        log.exception("The tool %s failed", call.tool)
        text, transient = f"The tool failed: {error!r}.{unknown}", False
    else:
        return Result(result) if isinstance(result, str) else result
    again = transient and tool.spec.repeatable and step.attempts + 1 < MAX_ATTEMPTS
    return None if again else Outcome(False, text)


async def _result(turn: Turn, tool: Tool, step: Step) -> str | Result:
    if not isinstance(tool, StoreTool):
        return await tool.run(step.call.arguments, turn.tool_context)
    arguments = tool.parse(step.call.arguments)
    return await insist(turn.deps, lambda work: tool.apply(arguments, work, turn.hold(work), step))


def _finish(turn: Turn, call_id: str, result: Result | Outcome | ToolError) -> None:
    """Its files enter the outbox in the commit that records it, so each goes once."""
    if isinstance(result, ToolError):
        turn.warn(str(result))
        result = Outcome(False, str(result))
    elif isinstance(result, Result):
        for file in result.files:
            turn.send_file(file)
        result = Outcome(True, result.text, result.images, result.links, result.loaded)
    turn.finish_call(call_id, result, ran=True)
