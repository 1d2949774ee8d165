"""Gives a running tool the details about its caller, and a way to write to them in private."""

from dataclasses import replace
from functools import partial

from sayso.runtime.approvals import private_messages
from sayso.runtime.approvals.private_messages import MAX_CHARACTERS
from sayso.runtime.core.records import Run, Step
from sayso.runtime.core.values import WEB, digest, fix_surrogates
from sayso.runtime.execution.turn import Turn
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Tx, with_retry
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.runs import results
from sayso.runtime.unit_of_work import UnitOfWork

MAX_MESSAGES = 5  # For one call.


async def add_details(turn: Turn, step: Step, context: ToolContext) -> ToolContext:
    """Return the context for one attempt at a call. Earlier attempts' messages are dropped."""
    run, texts = turn.run, list[str]()
    turn.private_texts[step.call.id] = texts

    def send_private(text: str) -> None:
        if not isinstance(text, str) or not text.strip() or len(text) > MAX_CHARACTERS:
            raise ToolError(f"A private message must be text of 1 to {MAX_CHARACTERS} characters.")
        if len(texts) >= MAX_MESSAGES:
            raise ToolError(f"One call can send at most {MAX_MESSAGES} private messages.")
        texts.append(fix_surrogates(text))

    def read(tx: Tx) -> ToolContext:
        return replace(
            context,
            accounts=identity.accounts(tx, run.tenant, run.sender_id),
            private=_is_private(tx, run),
            approved_by=_approvers(tx, step),
            call_id=digest(run.id, step.call.id),
            send_private=send_private,
        )

    return await with_retry(partial(turn.services.store.read, read))


def send_private_texts(turn: Turn, call_id: str) -> None:
    """Send a finished call's private messages. They commit with its result, so each leaves once."""
    texts, sender, root = tuple(turn.private_texts.pop(call_id, ())), turn.run.sender, turn.run.root
    if not texts:
        return

    def send(work: UnitOfWork, run: Run) -> None:
        for text in texts:
            private_messages.send(work, sender, text, root.run_id)
        if sender.channel == WEB:
            own_run = work.lock_run(root.run_id, root.session_id) if run.callers else run
            results.warn(
                work,
                own_run,
                "You have a private message. Read it in the console, under Your account.",
            )

    turn.write_at_checkpoint(send)


def _is_private(tx: Tx, run: Run) -> bool:
    """Whether the person's own run answers them alone. A sub-agent's answer ends up there too."""
    root = tx.runs.get(id=run.root.run_id) if run.callers else run
    if root and root.address:
        return root.address.private
    return bool(tx.sessions.count(id=run.root.session_id, owner=run.sender_id))


def _approvers(tx: Tx, step: Step) -> tuple[str, ...]:
    source, _, key = (step.basis or "").partition(":")
    if source == "request" and (decision := tx.decisions.get(id=key)):
        return tuple(vote.person_id for vote in decision.votes)
    if source == "grant" and (grant := tx.grants.get(id=key)) and grant.given_by:
        return (grant.given_by,)
    return ()
