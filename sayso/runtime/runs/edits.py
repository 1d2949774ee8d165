"""A chat message that its sender edits or deletes before it has been answered.

A run that has not begun takes the new words. One that has begun is stopped, with its open card,
and starts over from the new words only if it has made no call, so that nothing runs twice. Of a
run that has failed or been stopped, the old words can no longer be retried.
"""

from dataclasses import replace

from sayso.runtime.core.errors import Refused
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import UNFINISHED, Status
from sayso.runtime.core.values import Address, Json
from sayso.runtime.runs import lifecycle, retry, sessions
from sayso.runtime.runs.run_files import STEERED
from sayso.runtime.runs.submissions import Submission, admit, new_run, receipt_key, with_quotation
from sayso.runtime.unit_of_work import UnitOfWork

DELETED = "Stopped, as its message was deleted."
EDITED = "Stopped, as its message was edited. Send it again if you still want it done."
RESTARTED = "Starting again, as the message was edited."
EXTENDED = "Starting again, as a forwarded message came with this one."


def unfinished(work: UnitOfWork, chat: Address, message_id: str, run_id: str | None) -> Run | None:
    """The unanswered run that rests on a message. `run_id` is the one in the message's receipt.

    A command's receipt names no run, though `/plan` starts one.
    """
    where: Json = {"id": run_id} if run_id else {"client_message_id": message_id}
    for run in work.tx.runs.find(**where):
        if run.address and (run.address.channel, run.address.chat) == (chat.channel, chat.chat):
            work.session_if_kept(run.session_id)
            now = work.tx.runs.get(id=run.id)
            return now if now and now.status != Status.COMPLETED else None
    return None


def withdraw(work: UnitOfWork, run: Run, why: str) -> None:
    """Stop the run. If the model has not seen its words, they are not kept."""
    if run.status in UNFINISHED:
        if run.checkpoint is None:
            _retitle(work, run, "")
            work.move(run, run.status, content="", model_content="", attachments=(), links=())
        lifecycle.cancel(work, run, why)
    retry.take_back(work, run)


def revise(work: UnitOfWork, run: Run, edited: Submission) -> None:
    """Bring an unfinished run in line with its message, which now reads as `edited`."""
    if _is_unchanged(work, run, edited):
        return
    if run.status not in UNFINISHED or not _is_acceptable(work, edited):
        withdraw(work, run, EDITED)
    elif run.checkpoint is None:
        _reword(work, run, _with_context(run, edited))
    elif _has_made_calls(work, run):
        withdraw(work, run, EDITED)
    else:
        _restart(work, run, edited)


def add_forward(work: UnitOfWork, run: Run, forward: Submission) -> bool:
    """Make a forward part of the unfinished run of its comment. False if it is too late."""
    if run.checkpoint is not None and _has_made_calls(work, run):
        return False
    whole = replace(
        forward,
        content=run.content,
        client_message_id=run.client_message_id,
        model_content=with_quotation(run.model_content, forward.quoted),
        attachments=run.attachments + forward.attachments,
        position=run.position,
    )
    if run.checkpoint is None:
        _reword(work, run, whole)
    else:
        again = admit(work, whole)
        lifecycle.cancel(work, run, EXTENDED, announce=False)
        _hand_over(work, run, again)
    return True


def revise_answer(work: UnitOfWork, run: Run, text: str) -> None:
    """Stop a run if the typed answer to one of its questions no longer reads as it did."""
    text = work.secrets.mask(text.strip())
    questions = work.tx.decisions.find(session_id=run.session_id, kind="question")
    if all(vote.reason != text for question in questions for vote in question.votes):
        withdraw(work, run, EDITED)


def _is_unchanged(work: UnitOfWork, run: Run, edited: Submission) -> bool:
    """Platforms also report a link's preview, a pin or a new thread as a change."""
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
    """The edited message, with the quotation and the quoted files that the first version had."""
    before = run.model_content.removesuffix(run.content)
    return replace(
        edited,
        model_content=before + edited.content if run.model_content.endswith(run.content) else None,
        attachments=edited.attachments + tuple(f for f in run.attachments if f.get("quoted")),
    )


def _reword(work: UnitOfWork, run: Run, edited: Submission) -> None:
    new = new_run(work, work.session(run.session_id), edited)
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
        again = admit(work, replace(edited, address=run.address, position=run.position))
    except Refused:  # The budget is used up, say. The old words must stop all the same.
        work.undo()
        withdraw(work, work.run(run.id, run.session_id), EDITED)
        return
    lifecycle.cancel(work, run, RESTARTED)
    _hand_over(work, run, again)


def _hand_over(work: UnitOfWork, run: Run, again: Run) -> None:
    """From now on the message's id names the new run."""
    assert run.address
    message_id = run.client_message_id
    work.tx.runs.update({"id": run.id}, client_message_id=run.message_id)
    work.tx.runs.update({"id": again.id}, outside=run.outside or again.outside)
    work.tx.inbox.update({"key": receipt_key(run.address, message_id)}, run_id=again.id)
    work.wake(again.session_id)


def _retitle(work: UnitOfWork, run: Run, content: str) -> None:
    session = work.session(run.session_id)
    if session.title == sessions.title(run.content):
        session.title = sessions.title(content)
