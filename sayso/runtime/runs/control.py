"""Stops, pauses, resumes and steers runs. These commands never wait in the session's queue."""

from collections.abc import Sequence

from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, NotFound, OverLimit
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import ENDED, SUSPENDED, WORKING, Status
from sayso.runtime.core.values import FULL_EXPOSURE, Json, Person
from sayso.runtime.core.workspaces import STEERED
from sayso.runtime.runs import lifecycle, processes
from sayso.runtime.unit_of_work import UnitOfWork

MAX_STEERING = 16


def current(work: UnitOfWork, session_id: str) -> Run | None:
    """Return the running run, or else the next queued run, or else the newest suspended run."""
    for status, order in (
        (WORKING, "position"),
        (Status.QUEUED, "position"),
        (SUSPENDED, "-position"),
    ):
        if runs := work.tx.runs.find(session_id=session_id, status=status, order=order, limit=1):
            return runs[0]
    return None


def cancel(
    work: UnitOfWork, session_id: str, by: Person, client_message_id: str | None = None
) -> Run:
    """Stop a run, and the conversation's background commands that this person may control.

    If the run is named, only its own commands are stopped. If there are commands but no unfinished
    run, this returns the run that started the latest of them.
    """
    session = work.lock_session(session_id)
    run = _find_run(work, session_id, client_message_id)
    only = run.id if run and client_message_id else None
    if (run is None or run.status in ENDED) and (
        origins := processes.stop(work, session, by, run_id=only)
    ):
        run = origins[-1]
        with work.language_of(run.address):
            text = tr("Background commands stopped: {count}.", count=len(origins))
        work.post(run.address, text, session_id=run.session_id)
    else:
        run = _check_control(run, by)
        processes.stop(work, session, by, run_id=only, must_be_allowed=False)
        lifecycle.cancel(work, run, Text("Stopped by {name}.", name=by.name))
    work.audit("stopped", by, tenant=run.tenant, run=run.id)
    return run


def pause(
    work: UnitOfWork, session_id: str, by: Person, client_message_id: str | None = None
) -> Run:
    """Pause a queued run at once, or a running run at its next checkpoint."""
    run = _run_to_control(work, session_id, by, client_message_id)
    if run.status == Status.RUNNING:
        work.move(run, Status.PAUSE_REQUESTED)
    elif run.status == Status.QUEUED:
        lifecycle.suspend(work, run)
    elif run.decision_id:
        raise Conflict("The run already rests: it waits for a decision.")
    elif run.pause_reason == "delegation":
        raise Conflict("The run already rests: it waits for its sub-agents.")
    return run


def resume(
    work: UnitOfWork, session_id: str, by: Person, client_message_id: str | None = None
) -> Run:
    work.lock_session(session_id)
    # A paused run has left the queue, so another run may be the current one.
    if client_message_id is None:
        where = {"session_id": session_id, "status": Status.PAUSED, "pause_reason": "user"}
        paused = work.tx.runs.find(order="-position", limit=1, **where)
        client_message_id = paused[0].client_message_id if paused else None
    run = _run_to_control(work, session_id, by, client_message_id)
    if run.status == Status.PAUSE_REQUESTED:
        work.move(run, Status.RUNNING)
    elif run.pause_reason == "user":
        work.requeue(run)
    elif run.decision_id:
        raise Conflict("The run waits for a decision, which resuming cannot give.")
    else:
        raise Conflict("The run is not paused.")
    return run


def steer(
    work: UnitOfWork,
    session_id: str,
    by: Person,
    instruction: str,
    attachments: Sequence[Json] = (),
) -> Run:
    """Add an instruction, which the model sees before its next call."""
    limit = work.limits.max_message_characters
    if attachments and not instruction.strip():
        instruction = "See the attached files."
    if not instruction.strip() or len(instruction) > limit:
        raise Invalid(
            Text("Give an instruction of at most {limit} characters.", limit=f"{limit:,}")
        )
    run = _run_to_control(work, session_id, by, None)
    if len(run.steering) >= MAX_STEERING:
        raise OverLimit(Text("{count} instructions already wait for this run.", count=MAX_STEERING))
    if work.lock_session(session_id).owner is None:
        instruction = f"{by.name}: {instruction}"
    secrets = work.secrets
    files = (secrets.mask_json(file) | {STEERED: True} for file in attachments)
    steering = (*run.steering, secrets.mask(instruction))
    work.move(run, run.status, steering=steering, attachments=(*run.attachments, *files))
    if attachments:
        work.lock_session(session_id).exposure |= FULL_EXPOSURE
    return run


def _run_to_control(
    work: UnitOfWork, session_id: str, by: Person, client_message_id: str | None
) -> Run:
    """Find the run, and check that it is unfinished and that this person may control it."""
    work.lock_session(session_id)
    return _check_control(_find_run(work, session_id, client_message_id), by)


def _find_run(work: UnitOfWork, session_id: str, client_message_id: str | None) -> Run | None:
    if client_message_id is None:
        return current(work, session_id)
    if run := work.tx.runs.get(session_id=session_id, client_message_id=client_message_id):
        return run
    raise NotFound("This session has no message with that clientMessageId.")


def _check_control(run: Run | None, by: Person) -> Run:
    if run is None:
        raise Conflict("Nothing is running or paused here.")
    if by.id != run.sender_id and by.role != "admin":
        raise Forbidden(Text("Only {name} or an admin can control this run.", name=run.sender.name))
    if run.status in ENDED:
        raise Conflict(Text("The run has already ended: it is {status}.", status=run.status))
    return run
