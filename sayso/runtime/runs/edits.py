"""Handles a chat message that its sender edits or deletes before it has been answered.

A run that has not begun takes the new text. A run that has begun is stopped, and its open card is
withdrawn. It restarts with the new text only if it has made no tool call, so that nothing runs
twice. A run that has already failed or been stopped can no longer be retried with the old text.
"""

from dataclasses import replace

from sayso.runtime.core.errors import Refused
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import UNFINISHED, Status
from sayso.runtime.core.values import Address, Json
from sayso.runtime.core.workspaces import STEERED
from sayso.runtime.runs import lifecycle, retry, titles
from sayso.runtime.runs.submissions import (
    Submission,
    admit,
    chat_message_key,
    new_run,
    with_quotation,
)
from sayso.runtime.unit_of_work import UnitOfWork

DELETED = "Stopped, as its message was deleted."
EDITED = "Stopped, as its message was edited. Send it again if you still want it done."
RESTARTED = "Starting again, as the message was edited."
EXTENDED = "Starting again, as a forwarded message came with this one."


def unanswered_run(
    work: UnitOfWork, chat: Address, message_id: str, run_id: str | None
) -> Run | None:
    """Lock and return a message's run, unless it has been answered.

    `run_id` comes from the message's idempotency key. A command's key names no run, although
    `/plan` starts one, so that run is found by the message's id.
    """
    where: Json = {"id": run_id} if run_id else {"client_message_id": message_id}
    for run in work.tx.runs.find(**where):
        if run.address and (run.address.channel, run.address.chat) == (chat.channel, chat.chat):
            work.lock_session_if_exists(run.session_id)
            current = work.tx.runs.get(id=run.id)
            return current if current and current.status != Status.COMPLETED else None
    return None


def withdraw(work: UnitOfWork, run: Run, why: str) -> None:
    """Stop the run. If the model has not seen the message yet, delete its text too."""
    if run.status in UNFINISHED:
        if run.checkpoint is None:
            _retitle(work, run, "")
            work.move(run, run.status, content="", model_content="", attachments=(), links=())
        lifecycle.cancel(work, run, why)
    retry.forbid_retry(work, run)


def revise(work: UnitOfWork, run: Run, edited: Submission) -> None:
    """Update, restart or stop a run whose message has been edited."""
    if _is_unchanged(work, run, edited):
        return
    if run.status not in UNFINISHED or not _is_acceptable(work, edited):
        withdraw(work, run, EDITED)
    elif run.checkpoint is None:
        _replace_content(work, run, _with_context(run, edited))
    elif _has_made_calls(work, run):
        withdraw(work, run, EDITED)
    else:
        _restart(work, run, edited)


def add_forward(work: UnitOfWork, run: Run, forward: Submission) -> bool:
    """Add a forwarded message to the run of the comment sent with it. False if that is too late."""
    if run.checkpoint is not None and _has_made_calls(work, run):
        return False
    combined = replace(
        forward,
        content=run.content,
        client_message_id=run.client_message_id,
        model_content=with_quotation(run.model_content, forward.quoted),
        attachments=run.attachments + forward.attachments,
        position=run.position,
    )
    if run.checkpoint is None:
        _replace_content(work, run, combined)
    else:
        restarted = admit(work, combined)
        lifecycle.cancel(work, run, EXTENDED, announce=False)
        _reassign_message(work, run, restarted)
    return True


def revise_answer(work: UnitOfWork, run: Run, text: str) -> None:
    """Stop a run if a typed answer to one of its questions has been edited."""
    text = work.secrets.mask(text.strip())
    questions = work.tx.decisions.find(session_id=run.session_id, kind="question")
    if all(vote.reason != text for question in questions for vote in question.votes):
        withdraw(work, run, EDITED)


def _is_unchanged(work: UnitOfWork, run: Run, edited: Submission) -> bool:
    """Whether the text and files are the same. Platforms also report previews and pins as edits."""
    secrets = work.secrets
    names = [secrets.mask(file["name"]) for file in edited.attachments]
    kept = [file["name"] for file in run.attachments if not (file.get("quoted") or STEERED in file)]
    return run.content == secrets.mask(edited.content) and kept == names


def _is_acceptable(work: UnitOfWork, edited: Submission) -> bool:
    fits = len(edited.content) <= work.limits.max_message_characters
    return fits and bool(edited.content.strip() or edited.attachments)


def _has_made_calls(work: UnitOfWork, run: Run) -> bool:
    journal = run.checkpoint.journal if run.checkpoint else ()
    if any(step.attempts or step.outcome or step.child for step in journal):
        return True
    entries = work.tx.entries.find(session_id=run.session_id, run_id=run.id)
    return any(entry.message.role == "tool" for entry in entries)


def _with_context(run: Run, edited: Submission) -> Submission:
    """Return the edited message with the original version's quotation and quoted files."""
    before = run.model_content.removesuffix(run.content)
    return replace(
        edited,
        model_content=before + edited.content if run.model_content.endswith(run.content) else None,
        attachments=edited.attachments + tuple(f for f in run.attachments if f.get("quoted")),
    )


def _replace_content(work: UnitOfWork, run: Run, edited: Submission) -> None:
    new = new_run(work, work.lock_session(run.session_id), edited)
    _retitle(work, run, new.content)
    work.move(
        run,
        run.status,
        content=new.content,
        model_content=new.model_content,
        attachments=new.attachments,
        links=new.links,
        outside=run.outside or new.outside,
    )


def _restart(work: UnitOfWork, run: Run, edited: Submission) -> None:
    edited = _with_context(run, edited)
    try:
        restarted = admit(work, replace(edited, address=run.address, position=run.position))
    except Refused:  # For example, the budget is used up. The old run must stop anyway.
        work.undo()
        withdraw(work, work.lock_run(run.id, run.session_id), EDITED)
        return
    lifecycle.cancel(work, run, RESTARTED)
    _reassign_message(work, run, restarted)


def _reassign_message(work: UnitOfWork, run: Run, restarted: Run) -> None:
    """Make the message's id refer to the new run."""
    assert run.address
    message_id = run.client_message_id
    work.tx.runs.update({"id": run.id}, client_message_id=run.message_id)
    work.tx.runs.update({"id": restarted.id}, outside=run.outside or restarted.outside)
    work.tx.inbox.update({"key": chat_message_key(run.address, message_id)}, run_id=restarted.id)
    work.wake(restarted.session_id)


def _retitle(work: UnitOfWork, run: Run, content: str) -> None:
    session = work.lock_session(run.session_id)
    if not session.named and titles.comes_from(session.title, run.content):
        session.title = titles.from_message(content)
