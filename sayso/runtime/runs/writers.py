"""Lets only one run at a time, with its sub-agents, change a folder.

A run has the *writer's turn* from its first change until it ends or waits for a person. Nothing is
locked meanwhile: the turn is the run's `writes_in` field, so it survives restarts and spans nodes.
"""

from dataclasses import replace

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import ACTIVE, Status
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import results
from sayso.runtime.unit_of_work import UnitOfWork


def take_turn_or_wait(work: UnitOfWork, run: Run, *, key: str, has_waited: bool) -> None:
    """Give a run the turn in the folder with this `WorkArea.key`, or put it back in its queue."""
    assert run.checkpoint  # The run is being worked on.
    work.tx.lock(f"workspace/{key}")
    root = work.lock_run(run.root.run_id, run.root.session_id) if run.callers else run
    if not is_taken(work.tx, run, key):
        if root.pause_reason == "delegation":  # It keeps the turn when its sub-agent has ended.
            work.change(root, writes_in=key)
        work.move(run, Status.RUNNING, writes_in=key)
        return
    if not has_waited:
        why = Text("Another conversation is changing this workspace, so I wait for my turn.")
        results.warn(work, root, why)
    work.move(run, Status.QUEUED, checkpoint=replace(run.checkpoint, awaits_workspace=True))
    work.wake(run.session_id)


def is_taken(tx: Tx, run: Run, key: str) -> bool:
    """Whether a run of another session has the turn. One session's runs take turns anyway."""
    holders = tx.runs.find(status=(*ACTIVE, Status.PAUSED), writes_in=key)
    return any(holder.root.session_id != run.root.session_id for holder in holders)
