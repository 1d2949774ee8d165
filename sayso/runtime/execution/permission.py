"""Decides whether a tool call may run now, by the guard's rules, an approval or a grant."""

import asyncio
import logging
from dataclasses import replace

from sayso.runtime.approvals import changed_files, grants, pins
from sayso.runtime.approvals.guard import Guard, Verdict, strictest
from sayso.runtime.core import call_words
from sayso.runtime.core.errors import Conflict, Refused
from sayso.runtime.core.i18n import Text, sentences, with_full_stop
from sayso.runtime.core.records import Edit, Outcome, Policy, Step
from sayso.runtime.core.values import FULL_EXPOSURE, Json, Person, Pin, ToolCall, digest
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.snapshots import UNDO_TOOL, AllChanges
from sayso.runtime.ports.tool import CallInfo, NotRun, Tool, ToolContext, ToolError
from sayso.runtime.runs.decisions import Question

log = logging.getLogger(__name__)
MAX_ATTEMPTS = 3


def check(turn: Turn, step: Step) -> Tool | Outcome | Question:
    """Check a call against the guard's rules.

    Returns the tool if the call is allowed, a failed `Outcome` if it cannot run, or a `Question` if
    it needs approval. `apply_existing_approval` then looks for an existing approval or grant.
    """
    call = step.call
    if (tool := turn.tools.get(call.tool)) is None:
        known = ", ".join(spec.name for spec in turn.offered_tools) or "none"
        return Outcome(False, f"There is no tool called {call.tool!r}. The tools are: {known}.")
    if call.defect:
        return Outcome(False, f"{call.defect} The call did not run.")
    if step.attempts >= MAX_ATTEMPTS:
        text = f"The call was cut short {MAX_ATTEMPTS} times, and was given up."
        return Outcome(False, text, failure="unknown")
    try:
        info, verdict = _assess(turn, tool, step)
    except ToolError as error:
        return Outcome(False, str(error))
    log.debug("Guard on %s: %s. %s", call.tool, verdict.action, verdict.reason)
    if verdict.action == "deny":
        return Outcome(False, f"{verdict.reason}. It did not run.", failure="denied")
    no_copy = turn.workspace.no_copy if tool.workspace_use != "none" else None
    if verdict.action == "allow" and not no_copy:
        return tool
    covers_session = info.covers_session and verdict.rule is None and not step.edit
    step = replace(step, covers_session=covers_session)
    later = "Approving also allows this tool's later calls in this conversation"
    asks = verdict.reason if verdict.action == "ask" else None
    reasons = [with_full_stop(part) for part in (asks, info.caution) if part]
    reasons += [with_full_stop(later)] if step.covers_session else []
    if why := no_copy or (tool.workspace_use == "changes" and turn.workspace.why_not_contained):
        reasons.append(why)
    return Question(
        "call",
        sentences(*reasons),
        verdict.policy if asks else Policy(),
        step,
        summary=info.summary,
        contained=info.contained and not turn.run.restored,
        once=info.applies is not None or bool(no_copy),
    )


def verdict_for(turn: Turn, step: Step, person: Person) -> Verdict:
    """Judge a call as if it were made for this person. Raises `ToolError` for bad arguments."""
    tool = turn.tools[step.call.tool]
    return _judge(turn, tool, _describe(turn, tool, step), person)


def verdicts_on_new_parts(turn: Turn, old: Step, new: Step) -> list[Verdict]:
    """Judge by itself each command or granted call that an edit has changed or added."""
    guard, known = turn.services.guard, _parts(turn, old)
    return [
        verdict
        for key, (tool, part) in _parts(turn, new).items()
        if key not in known
        for asker in turn.askers
        for verdict in guard.judge_alone(tool.spec, part, asker, in_copy=turn.area.kind == "copy")
    ]


def _parts(turn: Turn, step: Step) -> dict[str, tuple[Tool, CallInfo]]:
    """Split a call and the calls that it grants into single commands, keyed by what each does.

    A compound command that is no plain chain is a part too, since it may write a file, for example.
    """
    tool = turn.tools[step.call.tool]
    calls = [(tool, info := _describe(turn, tool, step))]
    later = replace(turn.tool_context, exposure=FULL_EXPOSURE)
    for name, arguments in info.grants:
        if other := turn.tools.get(name):
            calls.append((other, other.describe_call(arguments, later)))
    found = {}
    for tool, call in calls:
        parts = list(call.chain) or [call]
        if call.compound and not call.chain:
            parts += [replace(call, arguments=inner, compound=False) for inner in call.inner]
        for part in parts:
            what = part.arguments.get("command", part.arguments) if part.inner else part.arguments
            if part is call and call.compound and call.understood:
                what = None  # Only becoming such a command is new. The commands in it follow.
            rights = [part.arguments[name] for name in part.rights]
            found[digest(tool.spec.name, what, rights)] = tool, part
    return found


def relies_on_containment(turn: Turn, step: Step) -> bool:
    """Whether a call that may run now is allowed only because it is contained."""
    verdict = _assess(turn, turn.tools[step.call.tool], step)[1]
    return verdict.contained if verdict.action == "allow" else step.contained


async def apply_existing_approval(turn: Turn, question: Question) -> Tool | Outcome | Question:
    """Return the tool if an approval or a grant covers the call, with its files as they are now.

    Otherwise return the question with a diff added, or a failed `Outcome` if the call cannot work.
    The journal's step is updated with the approval, or with the files that are being asked about.
    """
    assert question.step
    before, tool = question.step, turn.tools[question.step.call.tool]
    area = turn.area.key if tool.workspace_use != "none" else None
    step = replace(before, approved=None, basis=None, area=area, contained=False)
    was_asked = (before.basis or "").startswith("request:")
    if not was_asked and (by_task := await _allow_for_task(turn, question, step)):
        turn.journal[step.call.id] = by_task
        return tool
    try:
        current_files = await current_pins(turn, before)
    except ToolError as error:
        return Outcome(False, str(error))
    info = tool.describe_call(before.call.arguments, context_for(turn, before))
    for_grant = for_approval = current_files
    has_rights, is_unlisted = _has_rights(turn, info), False
    if info.lists_changes or has_rights:
        agents_changes = await _agents_changes(turn)
        opening = question.summary or with_full_stop(call_words.describe(step.call.tool, ""))
        question = replace(question, summary=changed_files.add_to(opening, agents_changes))
        current_files = (*current_files, changed_files.pin(agents_changes))
        if has_rights:
            for_grant = for_approval = current_files
            if not agents_changes.is_complete:  # Only a card of its own can warn of that.
                question = replace(question, once=True)
                is_unlisted = not changed_files.is_among(before.pins)
        elif changed_files.is_among(before.pins) and not before.attempts:
            # The settings open the network for every command, so only its own card is bound.
            for_approval = current_files
    step, changed = replace(step, pins=current_files), list[pins.Change]()
    # A grant is looked up again until the call has started, because it may have been revoked.
    by_grant = (before.basis or "").startswith("grant:") and not before.attempts
    # An approval for a private copy does not hold for the real folder, nor the reverse.
    is_elsewhere = before.area != area and bool(before.area or turn.workspace.no_copy)
    approval = None if by_grant or is_elsewhere or is_unlisted else before.approved
    stricter = approval is not None and not approval.satisfies(question.policy)
    if approval and not stricter:
        changed = pins.changes(before.pins, for_approval, await _requested_at(turn, before))
        if not changed:
            turn.journal[step.call.id] = replace(before, pins=for_approval)
            return tool
    covering = await turn.services.store.read(
        lambda tx: grants.find_covering(tx, turn.config.people, turn.run, step, question.policy)
    )
    for grant in () if question.once or step.edit else covering:
        # A schedule may run in another conversation than its own card's, with no changed files.
        bound = changed_files.without_empty_pin(for_grant) if grant.schedule_id else for_grant
        if not (grant_changes := pins.changes(grant.pins, bound, grant.created_at, grant=True)):
            turn.journal[step.call.id] = replace(
                step, approved=grant.policy, basis=f"grant:{grant.id}", pins=for_grant
            )
            return tool
        changed = changed or grant_changes

    turn.journal[step.call.id] = step
    try:
        diffs = [await tool.diff(step.call.arguments, context_for(turn, step))]
    except (ToolError, Refused) as error:
        if _may_see_failure(turn, tool, step):  # Do not ask anyone about a call that cannot work.
            return Outcome(False, f"{error} The call did not run.")
        diffs = [f"Nothing, because the call will fail. {error}"]
    why = "The rules became stricter" if stricter else ""
    if changed:
        diffs.append(turn.mask(await asyncio.to_thread(pins.diff, changed)))
        why = Text(
            "This call was approved before, but {files} changed since then",
            files=pins.names(changed),
        )
    reason = sentences(with_full_stop(why), question.reason) if why else question.reason
    return replace(question, reason=reason, step=step, diff="\n".join(filter(None, diffs)) or None)


def context_for(turn: Turn, step: Step) -> ToolContext:
    """Return the turn's context, with what is stored for this call."""
    context = turn.tool_context
    return replace(context, proposal=step.proposal) if step.proposal else context


def may_become(turn: Turn, step: Step, arguments: Json) -> bool:
    """Whether a running call may continue with other arguments, for example after a redirect."""
    tool, context = turn.tools[step.call.tool], turn.tool_context
    verdict = _judge(turn, tool, tool.describe_call(arguments, context))
    if verdict.action != "ask":
        return verdict.action == "allow"
    if step.approved:
        return step.approved.satisfies(verdict.policy)
    # If only a rule's pattern allowed the call, the new arguments must match a rule too.
    return verdict.rule is None and bool(tool.describe_call(step.call.arguments, context).harmless)


def allows(turn: Turn, tool: str, arguments: Json) -> bool:
    """Whether the rules would let this call run without asking."""
    if tool not in turn.tools:
        return False
    try:
        step = turn.step_for(ToolCall("", tool, arguments))
        return _assess(turn, turn.tools[tool], step)[1].action == "allow"
    except ToolError:
        return False


async def current_pins(turn: Turn, step: Step) -> tuple[Pin, ...]:
    """Return the current state of the files that the call, or a call it would grant, uses."""
    call, context = step.call, turn.tool_context
    granted = turn.tools[call.tool].describe_call(call.arguments, context).grants
    found: list[Pin] = []
    for name, arguments in ((call.tool, call.arguments), *granted):
        found += await turn.tools[name].pins(arguments, context)
    return tuple(found)


async def needs_own_card(turn: Turn, step: Step) -> bool:
    """Whether a plan cannot cover this call, because its card must list the agent's files."""
    info = turn.tools[step.call.tool].describe_call(step.call.arguments, turn.tool_context)
    return _has_rights(turn, info) and await _agents_changes(turn) != AllChanges()


async def check_files(turn: Turn, step: Step) -> None:
    """Raise `ToolError` if the files that a starting call's approval is bound to have changed."""
    if not step.pins:
        return
    now = await current_pins(turn, step)
    if changed_files.is_among(step.pins):
        now = (*now, changed_files.pin(await _agents_changes(turn)))
    if changed := pins.changes(step.pins, now, 0):
        raise NotRun(
            f"The call did not run, because {pins.names(changed)} changed just before. Stop any "
            "background command that keeps changing files, and call again."
        )


async def update_plan_pins(turn: Turn, step: Step) -> None:
    """Update the pins of the calls that were approved together with this finished call.

    This call's change to a file was part of the same approved plan, so it must not invalidate the
    approval of the other calls.
    """
    written = [pin for pin in step.pins or () if not pin.script]
    others = [s for s in (*turn.permits, *turn.journal.values()) if s.pins and s.outcome is None]
    if not (written and step.basis and others and step.outcome and step.outcome.ok):
        return
    current_files = {pin.path: pin for pin in await current_pins(turn, step)}
    after = {
        (pin.path, pin.digest): current_files[pin.path]
        for pin in written
        if pin.path in current_files
    }

    def updated(other: Step) -> Step:
        if other.basis != step.basis or other.outcome or not other.pins:
            return other
        kept = (replace(after.get((p.path, p.digest), p), script=p.script) for p in other.pins)
        return replace(other, pins=tuple(kept))

    turn.permits = list(map(updated, turn.permits))
    turn.journal |= {call_id: updated(other) for call_id, other in turn.journal.items()}


def _has_rights(turn: Turn, info: CallInfo) -> bool:
    """Whether the call, or a call that it would grant, names hosts or credentials."""
    context = turn.tool_context
    granted = (turn.tools[name].describe_call(given, context) for name, given in info.grants)
    return any(each.rights for each in (info, *granted))


async def _agents_changes(turn: Turn) -> AllChanges:
    if turn.workspace.no_copy:
        return AllChanges(is_complete=False)
    try:
        return await turn.config.snapshots.all_changes(turn.area)
    except Conflict:
        return AllChanges(is_complete=False)


async def _allow_for_task(turn: Turn, question: Question, step: Step) -> Step | None:
    """Return the step as allowed, if it is contained and its task has been allowed."""
    if not question.contained or _assess(turn, turn.tools[step.call.tool], step)[1].is_explicit:
        return None
    grant = await turn.services.store.read(
        lambda tx: grants.find_for_task(tx, turn.config.people, turn.run)
    )
    if grant is None:
        return None
    return replace(step, approved=grant.policy, basis=f"grant:{grant.id}", pins=(), contained=True)


def _may_see_failure(turn: Turn, tool: Tool, step: Step) -> bool:
    """Whether the model may see why a call would fail. A failed edit reveals the file's content."""
    if (read := tool.describe_call(step.call.arguments, context_for(turn, step)).reveals) is None:
        return True
    return allows(turn, *read)


async def _requested_at(turn: Turn, step: Step) -> float:
    """Return when the card was created. Only an approval that recorded no files needs this."""
    if step.pins is not None:
        return 0
    request = (step.basis or "").removeprefix("request:")
    decision = await turn.services.store.read(lambda tx: tx.decisions.get(id=request))
    return decision.created_at if decision else 0


def _assess(turn: Turn, tool: Tool, step: Step) -> tuple[CallInfo, Verdict]:
    """Describe and judge a call."""
    info = _describe(turn, tool, step)
    verdict = _judge(turn, tool, info)
    return info, _judge_edited(turn, tool, info, verdict, step.edit) if step.edit else verdict


def _describe(turn: Turn, tool: Tool, step: Step) -> CallInfo:
    """Describe a call. It is not contained if its changes could not be undone."""
    info, state = tool.describe_call(step.call.arguments, context_for(turn, step)), turn.workspace
    if info.contained and (state.no_copy or (state.problem and not tool.spec.read_only)):
        info = replace(info, contained=False)
    return info


def _assess_part(turn: Turn, name: str, arguments: Json) -> Verdict:
    if name not in turn.tools:
        raise ToolError(f"This agent does not have the tool {name}. The call did not run.")
    return _assess(turn, turn.tools[name], turn.step_for(ToolCall("", name, arguments)))[1]


def _judge_edited(turn: Turn, tool: Tool, info: CallInfo, own: Verdict, edit: Edit) -> Verdict:
    """An edited call always asks, under its edit's policy at least, and no editor may be denied."""
    always = Verdict(
        "ask", Text("An edited call always needs approval"), edit.policy, is_explicit=True
    )
    for_editors = (_judge(turn, tool, info, editor) for editor in edit.editors)
    verdict = strictest([always, own, *(v for v in for_editors if v.action == "deny")])
    return replace(verdict, reason=own.reason) if verdict.action == own.action else verdict


def _judge(turn: Turn, tool: Tool, info: CallInfo, person: Person | None = None) -> Verdict:
    """Return the strictest verdict for any agent in the chain, and any call that this grants."""
    guard, run, askers = turn.services.guard, turn.run, turn.askers
    if person:  # The operator may edit in any tenant, and that tenant's rules then apply.
        askers = [replace(asker, person=replace(person, tenant=run.tenant)) for asker in askers]
    if tool.spec.name == UNDO_TOOL and info.applies is None:
        guard = Guard()  # A person typed the command, and it only takes back their own changes.
    facts = {"late": run.late, "in_copy": turn.area.kind == "copy"}
    verdicts = [guard.judge(tool.spec, info, asker, **facts) for asker in askers]
    if run.restored and not tool.spec.read_only:  # First, so that the card gives this reason.
        why = "This began before a restore from a backup, so it may have been done already"
        verdicts.insert(0, Verdict("ask", why))
    for name, arguments in info.includes:
        verdicts.append(_assess_part(turn, name, arguments))
    for name, arguments in info.grants:
        if (other := turn.tools.get(name)) is None:
            raise ToolError(f"There is no tool called {name!r}.")
        later = replace(turn.tool_context, exposure=FULL_EXPOSURE)
        inner = other.describe_call(arguments, later)
        verdict = strictest([guard.judge(other.spec, inner, asker) for asker in askers])
        if inner.grants or inner.applies is not None or verdict.policy.quorum > 1:
            raise ToolError(f"That call of {name} cannot be granted ahead. Leave it out.")
        verdicts += [Verdict("ask", "Approving also permits the calls listed, each time"), verdict]
    return strictest(verdicts)
