"""Whether a call may run now: by today's rules, an approval or a grant. Otherwise, what to ask."""

import asyncio
import logging
from dataclasses import replace

from sayso.runtime.approvals import grants, pins
from sayso.runtime.approvals.guard import Asker, Verdict, strictest
from sayso.runtime.core.i18n import Text, sentences, with_full_stop
from sayso.runtime.core.records import Outcome, Step
from sayso.runtime.core.values import FULL_EXPOSURE, Json, Pin, ToolCall
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.tool import CallInfo, Tool, ToolError
from sayso.runtime.runs.decisions import Question

log = logging.getLogger(__name__)
MAX_ATTEMPTS = 3


def check(turn: Turn, step: Step) -> Tool | Outcome | Question:
    """The tool if the rules allow the call, its result if it cannot run, or else the question."""
    call = step.call
    if (tool := turn.tools.get(call.tool)) is None:
        known = ", ".join(spec.name for spec in turn.offered) or "none"
        return Outcome(False, f"There is no tool called {call.tool!r}. The tools are: {known}.")
    if call.defect:
        return Outcome(False, f"{call.defect} The call did not run.")
    if step.attempts >= MAX_ATTEMPTS:
        return Outcome(False, f"The call was cut short {MAX_ATTEMPTS} times, and was given up.")
    try:
        reading = tool.describe_call(call.arguments, turn.tool_context)
        verdict = _judge(turn, tool, reading)
    except ToolError as error:
        return Outcome(False, str(error))
    log.debug("Guard on %s: %s. %s", call.tool, verdict.action, verdict.reason)
    if verdict.action == "deny":
        return Outcome(False, f"{verdict.reason}. It did not run.")
    if verdict.action == "allow":
        return tool
    step = replace(step, covers_session=reading.covers_session and verdict.rule is None)
    later = "Approving also allows this tool's later calls in this conversation"
    reason = _sentences(verdict.reason, reading.caution, later * step.covers_session)
    return Question("call", reason, verdict.policy, step)


async def answered(turn: Turn, question: Question) -> Tool | Outcome | Question:
    """The tool, if an approval or a grant answers the question for the files as they are now.

    The journal's step is updated either way, with what let it run or with what is being asked.
    """
    assert question.step
    before, tool = question.step, turn.tools[question.step.call.tool]
    try:
        now = await pinned(turn, before)
    except ToolError as error:
        return Outcome(False, str(error))
    step, changed = replace(before, approved=None, basis=None, pins=now), list[pins.Change]()
    # A grant is looked up again until the call has started, because it may have been revoked.
    by_grant = (before.basis or "").startswith("grant:") and not before.attempts
    approval = None if by_grant else before.approved
    stricter = approval is not None and not approval.satisfies(question.policy)
    if approval and not stricter:
        changed = pins.changes(before.pins, now, await _shown_at(turn, before))
        if not changed:
            turn.journal[step.call.id] = replace(before, pins=now)
            return tool
    for grant in await turn.services.store.read(
        lambda tx: grants.covering(tx, turn.config.people, turn.run, step, question.policy)
    ):
        if not (lapsed := pins.changes(grant.pins, now, grant.created_at, grant=True)):
            turn.journal[step.call.id] = replace(
                step, approved=grant.policy, basis=f"grant:{grant.id}"
            )
            return tool
        changed = changed or lapsed

    turn.journal[step.call.id] = step
    try:
        diffs = [await tool.diff(step.call.arguments, turn.tool_context)]
    except ToolError as error:
        if _may_learn_why(turn, tool, step):  # Nobody is asked about a call that cannot work.
            return Outcome(False, f"{error} The call did not run.")
        diffs = [f"Nothing, because the call will fail. {error}"]
    why = "The rules became stricter" * stricter
    if changed:
        diffs.append(turn.mask(await asyncio.to_thread(pins.diff, changed)))
        why = Text(
            "This call was approved before, but {files} changed since then",
            files=pins.names(changed),
        )
    reason = sentences(with_full_stop(why), question.reason) if why else question.reason
    return replace(question, reason=reason, step=step, diff="\n".join(filter(None, diffs)) or None)


def may_become(turn: Turn, step: Step, arguments: Json) -> bool:
    """Whether a running call may go on with arguments that neither model nor person chose."""
    tool, context = turn.tools[step.call.tool], turn.tool_context
    verdict = _judge(turn, tool, tool.describe_call(arguments, context))
    if verdict.action != "ask":
        return verdict.action == "allow"
    if step.approved:
        return step.approved.satisfies(verdict.policy)
    # A call that only a rule's pattern allowed must stay within the rules' patterns.
    return verdict.rule is None and bool(tool.describe_call(step.call.arguments, context).harmless)


async def pinned(turn: Turn, step: Step) -> tuple[Pin, ...]:
    """The files of the call, and of the calls that approving it would grant."""
    call, context = step.call, turn.tool_context
    granted = turn.tools[call.tool].describe_call(call.arguments, context).grants
    found: list[Pin] = []
    for name, arguments in ((call.tool, call.arguments), *granted):
        found += await turn.tools[name].pins(arguments, context)
    return tuple(found)


async def pass_on_change(turn: Turn, step: Step) -> None:
    """After a file tool's call that was approved in a plan, together with other calls.

    Its change to the file was approved too, so it does not void the approval of those others.
    """
    written = [pin for pin in step.pins or () if not pin.script]
    others = [s for s in (*turn.permits, *turn.journal.values()) if s.pins and s.outcome is None]
    if not (written and step.basis and others and step.outcome and step.outcome.ok):
        return
    now = {pin.path: pin for pin in await pinned(turn, step)}
    after = {(pin.path, pin.digest): now[pin.path] for pin in written if pin.path in now}

    def updated(other: Step) -> Step:
        if other.basis != step.basis or other.outcome or not other.pins:
            return other
        kept = (replace(after.get((p.path, p.digest), p), script=p.script) for p in other.pins)
        return replace(other, pins=tuple(kept))

    turn.permits = list(map(updated, turn.permits))
    turn.journal |= {call_id: updated(other) for call_id, other in turn.journal.items()}


def _may_learn_why(turn: Turn, tool: Tool, step: Step) -> bool:
    """A failed edit tells what a file does not hold, so the model must be free to read it."""
    if (read := tool.describe_call(step.call.arguments, turn.tool_context).reveals) is None:
        return True
    return isinstance(check(turn, turn.step_for(ToolCall(step.call.id, *read))), Tool)


async def _shown_at(turn: Turn, step: Step) -> float:
    """When the card was made. It matters only for an approval that recorded no files."""
    if step.pins is not None:
        return 0
    request = (step.basis or "").removeprefix("request:")
    decision = await turn.services.store.read(lambda tx: tx.decisions.get(id=request))
    return decision.created_at if decision else 0


def _judge(turn: Turn, tool: Tool, reading: CallInfo) -> Verdict:
    """A call that would permit others for good is judged as strictly as each of them."""
    guard, run = turn.services.guard, turn.run
    askers = [Asker(run.sender, agent.id, agent.name) for agent in turn.claim.agents]
    verdicts = [guard.judge(tool.spec, reading, asker, late=run.late) for asker in askers]
    if run.restored and not tool.spec.read_only:  # First, so that a card gives this reason.
        why = "This began before a restore from a backup, so it may have been done already"
        verdicts.insert(0, Verdict("ask", why))
    for name, arguments in reading.grants:
        if (other := turn.tools.get(name)) is None:
            raise ToolError(f"There is no tool called {name!r}.")
        later = replace(turn.tool_context, exposure=FULL_EXPOSURE)
        inner = other.describe_call(arguments, later)
        verdict = strictest([guard.judge(other.spec, inner, asker) for asker in askers])
        if inner.grants or verdict.policy.quorum > 1:
            raise ToolError(f"That call of {name} cannot be granted ahead. Leave it out.")
        verdicts += [Verdict("ask", "Approving also permits the calls listed, each time"), verdict]
    return strictest(verdicts)


def _sentences(*parts: str | None) -> str:
    return sentences(*(with_full_stop(part) for part in parts if part))
