"""Sessions for OpenAI-style clients, which name no session and send the whole transcript each time.

Idempotency keys connect the digests of a transcript to runs. There are four kinds of key:

- `reply/DIGEST`: this transcript ends with that run's answer or card. Its session continues.
- `next/DIGEST`: that run was the turn after this transcript. Another message there is an edit.
- `asked/DIGEST`: that run handled this exact request. The same request again may be a retry.
- `owed/RUN`: no client has received that run's result yet.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sayso.runtime.approvals import cards, notices
from sayso.runtime.core.records import Decision, Entry, Run
from sayso.runtime.core.states import ENDED, UNFINISHED, Status
from sayso.runtime.core.values import FULL_EXPOSURE, Message, digest, new_id
from sayso.runtime.history import ledger
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import decisions, sessions, submissions
from sayso.runtime.runs.submissions import Submission
from sayso.runtime.unit_of_work import UnitOfWork

RETRY_SECONDS = 3600
RECENT_RUNS = 20
_OPENING, _CLOSING = "[Standing instructions from the sender]\n", "\n[End of the instructions]"


@dataclass(frozen=True, slots=True, kw_only=True)
class Transcript:
    """The conversation that a client sent with its request."""

    earlier: Sequence[Message]  # The messages before the new one.
    # The client's system message. `before` and `through` leave it out, because it often holds the
    # time.
    instructions: str
    before: str  # A digest of the sender, the agent and `earlier`.
    through: str  # The same digest, extended with the new message.
    idempotency_key: str | None = None
    retry: bool = False  # Whether the client says that this request is a retry.

    @property
    def request(self) -> str:
        """A digest of the whole request."""
        return digest(self.through, self.instructions, self.idempotency_key)


def extend_digest(transcript: str, role: str, text: str, files: Sequence[str] = ()) -> str:
    """Return the digest after one more message.

    Clients trim replies, so their spaces are ignored.
    """
    return digest(transcript, role, "".join(text.split()) if role == "assistant" else text, files)


def submit_transcript(work: UnitOfWork, transcript: Transcript, submission: Submission) -> Run:
    """Return the run that answers the transcript's new message, creating it if needed."""
    work.tx.lock(f"requests/{transcript.request}")  # A client's retry may arrive at the same time.
    if repeated := _retried_run(work, transcript):
        return repeated
    question = shown_decision(work.tx, transcript)
    answers = question and question.kind == "question" and not submission.attachments
    if question and answers and notices.lock_pending(work, question.id):
        decisions.decide(work, question.id, submission.sender, "answer", submission.content)
        run = work.lock_run(question.run_id, question.session_id)
    else:
        run = _admit(work, transcript, submission)
        work.set_idempotency_key(f"next/{transcript.before}", run)
        work.set_idempotency_key(f"owed/{run.id}", run)
    work.set_idempotency_key(f"asked/{transcript.request}", run)
    return run


def record_reply(work: UnitOfWork, transcript: Transcript, text: str, runs: Sequence[Run]) -> None:
    """Record a reply that reported on these runs. The last run is its main subject."""
    if subject := runs[-1] if runs else previous_run(work.tx, transcript):
        work.set_idempotency_key(
            f"reply/{extend_digest(transcript.through, 'assistant', text)}", subject
        )
    work.tx.inbox.delete(key=tuple(f"owed/{run.id}" for run in runs if run.status in ENDED))


def previous_run(tx: Tx, transcript: Transcript) -> Run | None:
    """Return the run behind the transcript's last reply, if Sayso gave that reply."""
    return _run_for_key(tx, f"reply/{transcript.before}")


def shown_decision(tx: Tx, transcript: Transcript) -> Decision | None:
    """Return the open decision whose card was the last reply.

    The run may have a newer one by now.
    """
    run = previous_run(tx, transcript)
    found = tx.decisions.get(id=run.decision_id) if run and run.decision_id else None
    seen = found and found.id[: cards.SHORT_ID] in transcript.earlier[-1].content
    return found if seen else None


def undelivered_runs(tx: Tx, session_id: str) -> list[Run]:
    """Return the once-suspended runs whose results no client has received, oldest first."""
    recent = tx.runs.find(session_id=session_id, order="-created_at", limit=RECENT_RUNS)
    return [run for run in reversed(recent) if run.rests and tx.inbox.count(key=f"owed/{run.id}")]


def history(work: UnitOfWork, transcript: Transcript) -> list[Entry]:
    """Return the ledger of the session that can continue the transcript, or an empty list."""
    run = previous_run(work.tx, transcript)
    if run is None or (session := work.lock_session_if_exists(run.session_id)) is None:
        return []
    entries = [] if sessions.why_unusable(work, session) else ledger.recent(work.tx, session, None)
    return entries if any(entry.run_id == run.id for entry in entries) else []


def _retried_run(work: UnitOfWork, transcript: Transcript) -> Run | None:
    """Return the earlier run, if this request is only a retry of the request that started it."""
    run = _run_for_key(work.tx, f"asked/{transcript.request}")
    if run is None or run.refused:
        return None
    if transcript.idempotency_key or run.status in UNFINISHED:
        return run
    is_recent = work.now - work.lock_session(run.session_id).active_at < RETRY_SECONDS
    is_undelivered = transcript.retry or work.tx.inbox.count(key=f"owed/{run.id}")
    return run if is_recent and is_undelivered else None


def _admit(work: UnitOfWork, transcript: Transcript, submission: Submission) -> Run:
    if entries := history(work, transcript):
        submission = replace(submission, session_id=entries[0].session_id)
        if edited := _run_for_key(work.tx, f"next/{transcript.before}"):
            start = next((n for n, e in enumerate(entries) if e.run_id == edited.id), None)
            if start is not None:
                submission, entries = replace(submission, replaces=edited.turn_id), entries[:start]
    elif failed := _recently_failed_run(work, transcript):  # Its retry continues where it stopped.
        submission = replace(submission, session_id=failed.session_id, replaces=failed.turn_id)
    else:
        # A front end may serve many people with one token. A named conversation is not searched
        # from any other.
        submission = replace(submission, conversation=f"openai-{new_id()}")
    if instructions := _new_instructions(work.secrets.mask(transcript.instructions), entries):
        submission = replace(submission, model_content=f"{instructions}\n\n{submission.content}")
    run = submissions.admit(work, submission)
    if submission.session_id is None:
        _import_history(work, run, transcript.earlier)
    work.wake(run.session_id)
    return run


def _recently_failed_run(work: UnitOfWork, transcript: Transcript) -> Run | None:
    run = _run_for_key(work.tx, f"asked/{transcript.request}")
    if run is None or run.status != Status.FAILED or run.refused:
        return None
    session = work.lock_session(run.session_id)
    is_recent = work.now - session.active_at < RETRY_SECONDS
    return run if is_recent and not sessions.why_unusable(work, session) else None


def _new_instructions(instructions: str, entries: Sequence[Entry]) -> str:
    """Return the instructions to add, or "" if the model can still see the same instructions."""
    user_texts = (
        entry.message.content for entry in reversed(entries) if entry.message.role == "user"
    )
    current = next((text for text in user_texts if text.startswith(_OPENING)), "")
    block = f"{_OPENING}{instructions or 'None any more.'}{_CLOSING}"
    return "" if current.startswith(block) or not (instructions or current) else block


def _import_history(work: UnitOfWork, run: Run, earlier: Sequence[Message]) -> None:
    """Copy the client's earlier messages into a new session's ledger.

    Each exchange becomes its own turn, so that old ones can be summarised or left out.
    """
    if earlier:  # The sources of those messages are unknown.
        work.lock_session(run.session_id).exposure = FULL_EXPOSURE
    turn = replace(run, id=new_id(), turn_id=new_id())
    for message in (message for message in earlier if message.content):
        if message.role == "user":
            turn = replace(run, id=new_id(), turn_id=new_id())
        work.record(turn, message)


def _run_for_key(tx: Tx, key: str) -> Run | None:
    stored = tx.inbox.get(key=key)
    return tx.runs.get(id=stored.run_id) if stored else None
