"""Applies an edited message, or a forward that arrives after its comment, to an unanswered run.

This module decides what the change means. `runtime/runs/edits.py` then changes the run.
"""

from dataclasses import replace

from sayso.channels import commands
from sayso.channels.port import Incoming
from sayso.runtime.admin.retention import IDEMPOTENCY_KEY_SECONDS
from sayso.runtime.chats import inbox
from sayso.runtime.core.records import ChatCursor
from sayso.runtime.runs import edits
from sayso.runtime.runs.submissions import Submission
from sayso.runtime.unit_of_work import UnitOfWork

# An older message may have been answered even though it is no longer in the inbox.
EDITABLE_SECONDS = IDEMPOTENCY_KEY_SECONDS - 86_400


def counts_as_new(work: UnitOfWork, edited: Incoming, source: ChatCursor | None) -> bool:
    """Return whether it is certain that no earlier version of the message was acted on.

    That is the case if an edit adds a mention of the bot, or if the original was missed.
    """
    if inbox.has_seen(work.tx, edited.address, edited.id):
        return False
    missed = source is not None and edited.sent_at > source.cursor_at
    recent = work.now - edited.sent_at < EDITABLE_SECONDS
    return (missed or recent) and not _is_stale(work, edited)


def apply_edit(work: UnitOfWork, edited: Incoming, submission: Submission, *, for_us: bool) -> None:
    """Revise or stop the message's run, if that run is still unanswered.

    `submission` is the edited message as it would be submitted, without any quotation.
    """
    if _is_stale(work, edited):
        return
    if (run := inbox.unanswered_run(work, edited.address, edited.id)) is None:
        return
    command = commands.command_name(edited)
    if inbox.is_piece(work.tx, edited.address, edited.id):
        # The text of this piece cannot be told apart from the text of the others.
        edits.withdraw(work, run, edits.EDITED)
    elif run.client_message_id != edited.id:  # The message answered or steered the run.
        edits.revise_answer(work, run, edited.text)
    elif command == "plan" and run.graph == "plan":
        goal = "".join(edited.text.split(maxsplit=1)[1:])
        edits.revise(work, run, replace(submission, content=goal, graph="plan"))
    elif run.graph or run.replaces:  # A command started the run.
        if command != ("retry" if run.replaces else run.graph):
            edits.withdraw(work, run, edits.EDITED)
    elif command or not for_us:
        edits.withdraw(work, run, edits.EDITED)
    else:
        edits.revise(work, run, submission)


def record_edit(work: UnitOfWork, edited: Incoming) -> None:
    if not _is_stale(work, edited):
        inbox.record_edit(work.tx, edited.address, edited.id, edited.edited_at or edited.sent_at)


def _is_stale(work: UnitOfWork, edited: Incoming) -> bool:
    """Return whether this edit or a later one has been handled. Edits may arrive in any order."""
    last_edit = inbox.last_edit_time(work.tx, edited.address, edited.id)
    if last_edit is None or edited.edited_at is None:
        return False
    # Two live edits may have the same time, if the platform counts in whole seconds.
    is_repeat = edited.backlog and edited.edited_at == last_edit
    return is_repeat or edited.edited_at < last_edit


def add_to_comment(work: UnitOfWork, forward: Incoming, submission: Submission) -> bool:
    """Add a new forward to the run that its comment started. Return False if that cannot be."""
    address, comment_id = forward.address, forward.comment_id
    if comment_id is None or forward.text or inbox.has_seen(work.tx, address, forward.id):
        return False
    run = inbox.run_of_comment(work, address, comment_id)
    if run is None or not edits.add_forward(work, run, submission):
        return False
    return inbox.mark_seen(work, address, forward.id)
