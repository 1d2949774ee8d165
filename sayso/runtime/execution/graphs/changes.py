"""The graphs that `/undo`, `/diff` and `/apply` run. None of them calls a model.

As runs, they wait for the session's earlier messages, survive a crash, and enter the history. So
the model learns of an undo in the same way as of any other turn.
"""

import asyncio
from dataclasses import replace
from functools import partial

from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text, as_text, sentences
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.states import FinishReason
from sayso.runtime.core.values import ToolCall, new_id
from sayso.runtime.core.workspaces import count_files
from sayso.runtime.execution.graphs.graph import End, Graph, Next, Progress, Wait
from sayso.runtime.execution.tool_calls import run_calls
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.snapshots import APPLY_TOOL, UNDO_TOOL
from sayso.runtime.ports.tool import ToolError

SHOWN_CHARACTERS = 2500  # A longer diff is sent as a file.
NAMED_FILES = 10


async def propose_undo(state: Progress, turn: Turn) -> Next:
    try:
        proposal = await turn.tools[UNDO_TOOL].propose({}, turn.tool_context)
    except ToolError as error:
        raise Conflict(str(error)) from None
    step = turn.step_for(ToolCall(f"call_{new_id()[-20:]}", UNDO_TOOL, {}))
    turn.journal[step.call.id] = replace(step, proposal=proposal)
    return undo


async def undo(state: Progress, turn: Turn) -> Next:
    if waiting := await run_calls(turn):
        return Wait(waiting, then=undo)
    [step] = turn.journal.values()
    assert step.outcome
    if step.attempts and not step.outcome.ok:
        raise Conflict(step.outcome.text)
    turn.journal.clear()  # The model did not make this call, so it does not enter the history.
    if not step.outcome.ok:
        return _reply(Text("Nothing was undone. {why}", why=cards.escape(step.outcome.text)))
    parts = [Text("I undid the last changes.")]
    if (changed := turn.workspace.changed or turn.run.changed) and changed.count:
        parts.append(_list_files(changed.paths, changed.count, changed.applied))
    return _reply(sentences(*parts, "`/undo` again brings them back."))


async def propose_apply(state: Progress, turn: Turn) -> Next:
    if turn.area.kind != "copy" or APPLY_TOOL not in turn.tools:
        return _reply(Text("This conversation has no private copy to apply."))
    call = ToolCall(f"call_{new_id()[-20:]}", APPLY_TOOL, {"summary": "Requested with /apply."})
    turn.journal[call.id] = turn.step_for(call)
    return apply


async def apply(state: Progress, turn: Turn) -> Next:
    if waiting := await run_calls(turn):
        return Wait(waiting, then=apply)
    [step] = turn.journal.values()
    assert step.outcome
    turn.journal.clear()
    text = cards.escape(step.outcome.text)
    return _reply(text if step.outcome.ok else Text("Nothing was applied. {why}", why=text))


async def show_diff(state: Progress, turn: Turn) -> Next:
    context = turn.tool_context
    try:
        last = await turn.config.snapshots.last_changes(
            turn.area, turn.mask, partial(turn.services.guard.may_read, turn.askers)
        )
    except Conflict as reason:
        return _reply(Text("There is no diff. {why}", why=as_text(reason)))
    if last.run_id is None:
        return _reply(Text("No run has changed a file here."))
    parts = [_list_files(last.paths, len(last.paths), last.applied)] if last.paths else []
    if last.hidden:
        files = count_files(last.hidden)
        parts.append(Text("Not shown, as ignored or git's own: {files}.", files=files))
    about = sentences(*parts) if parts else Text("Only folders changed.")
    if len(last.diff) > SHOWN_CHARACTERS:
        data = last.diff.encode() + b"\n"
        turn.send_file(await asyncio.to_thread(context.keep, "changes.diff", data, "text/x-diff"))
    elif last.diff:
        block = cards.code_block(reveal_hidden(last.diff), "diff")
        about = Text("{about}\n\n{diff}", about=about, diff=block)
    return _reply(about)


def _list_files(paths: tuple[str, ...], count: int, applied: int) -> Text:
    names = ", ".join(map(cards.escape, paths[:NAMED_FILES]))
    names += ", …" if count > NAMED_FILES else ""
    listed = Text("{files} changed: {names}.", files=count_files(count), names=names)
    if not applied:
        return listed
    return sentences(listed, Text("In the real folder: {files}.", files=count_files(applied)))


def _reply(text: str) -> End:
    return End(text, FinishReason.NORMAL)


UNDO = Graph(
    "undo",
    1,
    "Takes back the last run's changes",
    Progress,
    {propose_undo: [undo], undo: [undo, End]},
)
DIFF = Graph("diff", 1, "Shows the last run's changes", Progress, {show_diff: [End]})
APPLY = Graph(
    "apply",
    1,
    "Asks to apply a private copy's changes",
    Progress,
    {propose_apply: [apply, End], apply: [apply, End]},
)
