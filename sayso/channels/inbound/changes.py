"""Edits and deletions, as platforms report them. `runtime/runs/edits.py` changes the runs.

An edited message that has no receipt was not for us before, and is taken as a new message.
"""

from dataclasses import replace

from sayso.channels import commands
from sayso.channels.inbound import multipart
from sayso.channels.port import Incoming
from sayso.runtime.admin.retention import RECEIPT_SECONDS
from sayso.runtime.core.records import IdempotencyKey, Run
from sayso.runtime.core.values import DEFAULT_TENANT, Address
from sayso.runtime.runs import edits
from sayso.runtime.runs.submissions import Submission, receipt_key
from sayso.runtime.unit_of_work import UnitOfWork

# An older message may have been answered, though its receipt is no longer kept.
EDITABLE_SECONDS = RECEIPT_SECONDS - 86_400


def is_stale(work: UnitOfWork, edited: Incoming) -> bool:
    """Whether this edit or a later one has been handled. Retries may come in any order."""
    last = work.tx.inbox.get(key=_edit_key(edited))
    if last is None or edited.edited_at is None:
        return False
    # Two live edits may share a time, where the platform counts in whole seconds.
    again = edited.backlog and edited.edited_at == last.created_at
    return again or edited.edited_at < last.created_at


def note(work: UnitOfWork, edited: Incoming) -> None:
    key, when = _edit_key(edited), edited.edited_at or edited.sent_at
    work.tx.inbox.put(IdempotencyKey(key=key, tenant=DEFAULT_TENANT, run_id=None, created_at=when))


def _edit_key(edited: Incoming) -> str:
    return f"{receipt_key(edited.address, edited.id)}/edited"


def waiting_run(work: UnitOfWork, edited: Incoming) -> Run | None:
    key = receipt_key(edited.address, edited.id)
    receipt = multipart.receipt_of_whole(work.tx, edited) or work.tx.inbox.get(key=key)
    return edits.unfinished(work, edited.address, edited.id, receipt.run_id) if receipt else None


def apply(
    work: UnitOfWork, run: Run, edited: Incoming, message: Submission, *, for_us: bool
) -> None:
    """`message` is what `edited` would be submitted as, without any quotation."""
    command = commands.named(edited)
    if multipart.receipt_of_whole(work.tx, edited):  # The other pieces' words cannot be told apart.
        edits.withdraw(work, run, edits.EDITED)
    elif run.client_message_id != edited.id:
        edits.revise_answer(work, run, edited.text)
    elif command == "plan" and run.graph == "plan":
        goal = "".join(edited.text.split(maxsplit=1)[1:])
        edits.revise(work, run, replace(message, content=goal, graph="plan"))
    elif run.graph or run.replaces:
        if command != ("retry" if run.replaces else run.graph):
            edits.withdraw(work, run, edits.EDITED)
    elif command or not for_us:
        edits.withdraw(work, run, edits.EDITED)
    else:
        edits.revise(work, run, message)


def run_of_comment(work: UnitOfWork, forward: Incoming) -> Run | None:
    """The unfinished run that a new forward's comment started, if that was stored without it."""
    address, comment, inbox = forward.address, forward.comment_id, work.tx.inbox
    if comment is None or forward.text or inbox.count(key=receipt_key(address, forward.id)):
        return None
    receipt = inbox.get(key=receipt_key(address, comment))
    run = receipt and receipt.run_id and edits.unfinished(work, address, comment, receipt.run_id)
    # A run that already shows a card is left for its person to decide.
    return run if run and run.client_message_id == comment and not run.decision_id else None


def add_forward(work: UnitOfWork, run: Run, forward: Incoming, message: Submission) -> bool:
    added = edits.add_forward(work, run, message)
    return added and work.first_sight(receipt_key(forward.address, forward.id))


def delete(work: UnitOfWork, chat: Address, message_id: str) -> None:
    key = receipt_key(chat, message_id)
    receipt = work.tx.inbox.get(key=f"{key}/piece") or work.tx.inbox.get(key=key)
    if receipt and (run := edits.unfinished(work, chat, message_id, receipt.run_id)):
        edits.withdraw(work, run, edits.DELETED)
    work.first_sight(key)  # In case the message itself comes later, as a retry.
    work.tx.overheard.delete(key=key)
