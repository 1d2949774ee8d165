"""Takes a tool call from the model's request to the point where it may start.

That is where the guard's rules and the workspace meet. A path can be judged only once the private
copy exists, and a call is contained only if a snapshot could be taken first.
"""

from dataclasses import replace

from sayso.runtime.core.errors import Refused
from sayso.runtime.core.records import Outcome
from sayso.runtime.execution import permission, writing
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.tool import Tool, ToolError
from sayso.runtime.runs.decisions import Question


async def check(turn: Turn, call_id: str) -> Tool | Outcome | Question:
    """Check a call against the rules, without looking for an approval. This changes no file."""
    step = turn.journal[call_id]
    if (tool := turn.tools.get(step.call.tool)) and tool.workspace_use != "none":
        await turn.workspace.open(turn.config.snapshots)
    if tool and tool.needs_verifying and not step.call.defect:
        try:
            await tool.verify(step.call.arguments, turn.tool_context)
        except ToolError as error:
            return Outcome(False, str(error))
    return permission.check(turn, step)


async def admit(turn: Turn, call_id: str, checked: Tool | Question) -> Tool | Outcome | Question:
    """Finish a call's checks, once every earlier call has ended. Returns the tool if it may run.

    Raises `Released` if the run must first wait for its turn in the workspace.
    """
    step = turn.journal[call_id]
    tool = turn.tools[step.call.tool]
    try:
        if step.proposal is None and (
            proposal := await tool.propose(step.call.arguments, turn.tool_context)
        ):
            # An approval that was given before these changes were known cannot be for them.
            step = turn.journal[call_id] = replace(
                step, proposal=proposal, approved=None, basis=None
            )
            result = await _check_again(turn, call_id)
        elif isinstance(checked, Question):
            result = await permission.apply_existing_approval(turn, checked)
        else:
            result = checked
        if tool.workspace_use != "changes":
            return result
        while not isinstance(result, Outcome):
            may_run, problem = isinstance(result, Tool), turn.workspace.problem
            if may_run:
                await writing.prepare(turn)
            await writing.take_snapshot(turn)
            # The snapshot may have taken long, so an approval's files are compared once more.
            if problem != turn.workspace.problem or (may_run and turn.journal[call_id].pins):
                turn.journal[call_id] = step
                result = await _check_again(turn, call_id)
            if may_run or not isinstance(result, Tool):
                break
    except (ToolError, Refused) as error:
        return Outcome(False, str(error))
    if isinstance(result, Tool):
        contained = permission.relies_on_containment(turn, step := turn.journal[call_id])
        turn.journal[call_id] = replace(step, contained=contained)
    return result


async def _check_again(turn: Turn, call_id: str) -> Tool | Outcome | Question:
    checked = permission.check(turn, turn.journal[call_id])
    if isinstance(checked, Question):
        return await permission.apply_existing_approval(turn, checked)
    return checked
