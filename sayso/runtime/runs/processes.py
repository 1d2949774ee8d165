"""The stored side of background commands: their records, and what the model is told about them.

A command may run only while its record says so. Any node can therefore stop it, by changing the
record. The node that runs it notices that within a second.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sayso.runtime.core.errors import Conflict, Forbidden
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.processes import BackgroundProcess
from sayso.runtime.core.records import Run, Session
from sayso.runtime.core.states import UNFINISHED, WORKING
from sayso.runtime.core.values import DEFAULT_TENANT, Message, Person, new_id
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.store import Containing, Tx, put_preference
from sayso.runtime.unit_of_work import UnitOfWork

STOPPED = "someone stopped it"
LOST = "It is gone, because Sayso was restarted or lost its node. Its outcome is unknown."
ELSEWHERE = (
    "It runs on another node of the cluster, so this turn's commands cannot connect to it. "
    "You can read it, or stop it and start it again here."
)
# A preference with this prefix names the session of each command whose end someone waits for. A
# node can thus find those that were lost without reading every session.
_AWAITED = "awaited process/"


def owner_id(node: LocalNode) -> str:
    """Return this node's value for `BackgroundProcess.node`."""
    return node.id or node.processes.instance


def is_lost(tx: Tx, node: LocalNode, record: BackgroundProcess) -> bool:
    """Whether the command ended with its node, which could not record that."""
    return not (record.ended or record.node == owner_id(node) or tx.nodes.count(id=record.node))


def find(session: Session | None, process_id: str) -> BackgroundProcess | None:
    return next((r for r in session.processes if r.id == process_id), None) if session else None


def sessions_with_records(tx: Tx, tenant: str, folder: str) -> list[Session]:
    """Return a conversation's sessions that have records. `/new` leaves them in an earlier one."""
    return tx.sessions.find(
        tenant=tenant, folder=folder, processes=Containing("run_id"), order="created_at"
    )


def awaited(tx: Tx) -> list[tuple[str, str]]:
    """Return the id and the session's id of each command whose end is to start a run."""
    rows = tx.preferences.find(tenant=DEFAULT_TENANT, name=Containing(_AWAITED))
    return [(row.name.removeprefix(_AWAITED), row.value) for row in rows]


def add(work: UnitOfWork, session_id: str, process_id: str, *, wake: bool) -> str:
    """Record a command of the session's working run. Returns the id of the session that has it."""
    work.lock_session(session_id)
    run = work.tx.runs.get(session_id=session_id, status=WORKING)
    if run and run.callers:
        run = work.lock_run(run.callers[0].run_id, run.callers[0].session_id)
    if run is None or run.status not in UNFINISHED:
        raise Conflict("The run has been stopped.")
    session = work.lock_session(run.session_id)
    session.processes += (BackgroundProcess(process_id, run.id, owner_id(work.node), wake),)
    if wake:
        put_preference(work.tx, _AWAITED + process_id, session.id)
    return session.id


def close(work: UnitOfWork, session: Session | None, process_id: str, ended: str | None) -> None:
    """Record how a command ended. With None, the model needs no notice and the record goes."""
    put_preference(work.tx, _AWAITED + process_id, None)
    if session:
        session.processes = tuple(
            replace(record, ended=ended) if record.id == process_id else record
            for record in session.processes
            if record.id != process_id or (ended and session.open)
        )


def stop(
    work: UnitOfWork,
    session: Session,
    by: Person,
    *,
    run_id: str | None = None,
    process_id: str | None = None,
    must_be_allowed: bool = True,
) -> list[Run]:
    """Stop the conversation's commands that this person may control, or only those that are named.

    Returns the run that started each. With `must_be_allowed`, raises `Forbidden` if there are only
    other people's commands.
    """
    stopped, others = [], []
    for holder, record, origin in _running(work, session):
        if run_id not in (None, record.run_id) or process_id not in (None, record.id):
            continue
        if by.id != origin.sender_id and by.role != "admin":
            others.append(origin)
            continue
        # A command is named by id only when the model itself stops it.
        close(work, holder, record.id, None if process_id else "Someone has stopped it.")
        work.tx.after_commit(partial(work.node.processes.kill, record.id, STOPPED))
        stopped.append(origin)
    if others and must_be_allowed and not stopped:
        name = others[0].sender.name
        raise Forbidden(Text("Only {name} or an admin can stop that command.", name=name))
    return stopped


def state(tx: Tx, node: LocalNode, record: BackgroundProcess) -> str | None:
    """Describe a command for the model, unless it is running on this node."""
    if record.ended or record.node == owner_id(node):
        return record.ended
    return LOST if is_lost(tx, node, record) else ELSEWHERE


def tell_model(work: UnitOfWork, run: Run) -> None:
    """Tell the model, once, which commands have ended, and tell it which are out of its reach."""
    session, lines = work.lock_session(run.session_id), []
    for record in session.processes:
        text = state(work.tx, work.node, record)
        if text is None or (text == LOST and record.wake):  # Its own run will tell that.
            continue
        lines.append(f"Background command {record.id}: {text}")
        if text != ELSEWHERE:
            close(work, session, record.id, None)
    if lines:
        # The notice gets no run's id, because a run's first entry is taken to be its request.
        notice = Message(
            "user", "\n".join(["[A notice from Sayso, which needs no answer.]", *lines])
        )
        work.record(replace(run, id=new_id()), notice, "aside")


def _running(
    work: UnitOfWork, session: Session
) -> Iterator[tuple[Session, BackgroundProcess, Run]]:
    """Yield each running command of the conversation, with its locked session and its run."""
    for found in sessions_with_records(work.tx, session.tenant, session.folder):
        if holder := work.lock_session_if_exists(found.id):
            for record in holder.processes:
                is_running = not (record.ended or is_lost(work.tx, work.node, record))
                if is_running and (origin := work.tx.runs.get(id=record.run_id)):
                    yield holder, record, origin
