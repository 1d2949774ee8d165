"""Admits a coding agent. It may act without asking, so its start is itself a guarded call."""

from dataclasses import replace
from functools import partial

from sayso.runtime.approvals import call_audit
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Outcome, Step
from sayso.runtime.core.values import Json, ToolCall
from sayso.runtime.execution import admission, writing
from sayso.runtime.execution.coding import prompts
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.coding_agents import START_TOOL
from sayso.runtime.ports.tool import Tool
from sayso.runtime.runs.decisions import Question


async def admit(turn: Turn, name: str, earlier: Step | None) -> Step | Question:
    """Return the admitted call, or the question that people must decide first.

    `earlier` is what this returned before the run last waited. Its approval lasts for the run, but
    today's rules, the writer's turn and the snapshot are checked again.
    """
    arguments: Json = {"name": name, "task": turn.run.content}
    arguments |= {"delegated": True} if turn.run.callers else {}
    call = ToolCall(f"start_{turn.run.id}", START_TOOL, arguments)
    if call.id not in turn.journal:
        turn.journal[call.id] = earlier if earlier and earlier.call == call else turn.step_for(call)
    checked = await _check(turn, call.id)
    if isinstance(checked, Outcome) and checked.text.endswith(writing.SETUP_FAILED):
        prompts.tell(turn, checked.text.removesuffix(writing.SETUP_FAILED).strip())
        checked = await _check(turn, call.id)
    if isinstance(checked, Question):
        return replace(checked, once=checked.once or not checked.contained)
    step = turn.journal.pop(call.id)  # No model made this call, so it does not enter the history.
    audit = partial(call_audit.record_call, step=step)
    if isinstance(checked, Outcome):
        turn.write_at_checkpoint(partial(audit, kind="refusal", status=checked.status))
        why = checked.text
        raise Forbidden(Text("The coding agent {name} was not started. {why}", name=name, why=why))
    turn.write_at_checkpoint(partial(audit, kind="execution"))
    return step


async def _check(turn: Turn, call_id: str) -> Tool | Outcome | Question:
    checked = turn.journal[call_id].outcome or await admission.check(turn, call_id)
    if isinstance(checked, Outcome):
        return checked
    return await admission.admit(turn, call_id, checked)
