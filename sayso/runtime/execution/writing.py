"""Prepares a turn for a call that may change files, and records what the call changes.

Such a call needs the writer's turn, and runs between two snapshots. A turn without such a call does
none of this.
"""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import ChangedFiles
from sayso.runtime.execution.turn import Released, Turn
from sayso.runtime.ports.snapshots import Author
from sayso.runtime.ports.tool import Tool, ToolError
from sayso.runtime.runs import progress, writers
from sayso.runtime.unit_of_work import UnitOfWork

SETUP_FAILED = "The call did not run. Repeat it to go on without the setup."


async def prepare(turn: Turn) -> None:
    """Take the writer's turn, and set up a new copy. Raises `ToolError` if its `setup` fails.

    If another run has the turn, this run goes back to its queue, and `Released` is raised.
    """
    if turn.workspace.has_turn:
        return
    has_waited = turn.claim.checkpoint.awaits_workspace
    take_turn = partial(writers.take_turn_or_wait, key=turn.area.key, has_waited=has_waited)
    if await turn.commit(take_turn, has_progressed=False) != Status.RUNNING:
        raise Released
    if turn.area.kind == "copy":
        if progress.is_wanted(turn.run):  # The setup may take minutes.
            await turn.write(lambda work: progress.show(work, turn.lock_run(work)))
        try:
            await turn.config.snapshots.set_up(turn.tool_context)
        except ToolError as error:
            turn.warn(Text("The setup of the workspace {name} failed.", name=turn.area.name))
            raise ToolError(f"{error}\n{SETUP_FAILED}") from None
    turn.workspace.has_turn = True


async def take_snapshot(turn: Turn) -> None:
    """Take a snapshot before a change. If that fails, the turn's calls are not contained."""
    state = turn.workspace
    # Nobody else writes in a private folder, so the snapshot after the last call is enough there.
    is_current = state.has_watched and not state.problem and turn.area.kind != "shared"
    if not (is_current or state.no_copy):
        state.problem = await turn.config.snapshots.take(turn.area)


@contextlib.asynccontextmanager
async def recording(turn: Turn, tool: Tool) -> AsyncIterator[None]:
    """Record the files that a call of this tool changes."""
    snapshots, state, area = turn.config.snapshots, turn.workspace, turn.workspace.assigned
    if tool.workspace_use == "changes":
        async with snapshots.watch(area, Author.of(turn.tool_context), state.problem) as watch:
            yield
        state.problem, state.has_watched = watch.problem, True
    else:
        yield
        if tool.workspace_use == "none" or tool.spec.read_only or area.kind != "copy":
            return
        state.has_watched = False  # Such a tool, like `update_copy`, records its own changes.
    with contextlib.suppress(Conflict):  # `/diff` would name the cause.
        if (changed := await snapshots.changed_files(area, turn.run.root.run_id)) != state.changed:
            state.changed = changed
            turn.write_at_checkpoint(partial(_store_changed, changed))


def _store_changed(changed: ChangedFiles | None, work: UnitOfWork, run: Run) -> None:
    root = work.lock_run(run.root.run_id, run.root.session_id) if run.callers else run
    masked = changed and replace(changed, paths=tuple(map(work.secrets.mask, changed.paths)))
    work.change(root, changed=masked)
