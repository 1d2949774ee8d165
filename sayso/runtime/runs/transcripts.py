"""Conversations with clients that name no session, and send the whole transcript every time.

Receipts under digests of the transcript connect it with our runs:

- `reply`: we ended this transcript, with that run's answer or card. The session goes on from it.
- `next`: that run took the turn after this transcript. Another message there is an edit.
- `asked`: that run took this very request. The same request again may be a retry.
- `owed`: no client has been given that run's ending yet.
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
    earlier: Sequence[Message]  # What came before the new message.
    instructions: str  # The client's own. They are no part of the digests: many hold the time.
    before: str  # A digest of the sender, the agent and `earlier`,
    through: str  # and of that with the new message.
    idempotency_key: str | None = None
    retry: bool = False  # The client says that it is one.

    @property
    def request(self) -> str:
        return digest(self.through, self.instructions, self.idempotency_key)


def extended(transcript: str, role: str, text: str, files: Sequence[str] = ()) -> str:
    """The digest after one more message. Clients trim replies, so their spaces do not count."""
    return digest(transcript, role, "".join(text.split()) if role == "assistant" else text, files)


def take(work: UnitOfWork, transcript: Transcript, submission: Submission) -> Run:
    """The run that answers the new message."""
    work.tx.lock(f"requests/{transcript.request}")  # A client's retry may come at the same time.
    if repeated := _repeated(work, transcript):
        return repeated
    question = shown(work.tx, transcript)
    answers = question and question.kind == "question" and not submission.attachments
    if question and answers and notices.lock_pending(work, question.id):
        decisions.decide(work, question.id, submission.sender, "answer", submission.content)
        run = work.run(question.run_id, question.session_id)
    else:
        run = _admit(work, transcript, submission)
        work.note(f"next/{transcript.before}", run)
        work.note(f"owed/{run.id}", run)
    work.note(f"asked/{transcript.request}", run)
    return run


def replied(work: UnitOfWork, transcript: Transcript, text: str, runs: Sequence[Run]) -> None:
    """Note a reply that told of these runs, the one that it is about last."""
    if about := runs[-1] if runs else previous(work.tx, transcript):
        work.note(f"reply/{extended(transcript.through, 'assistant', text)}", about)
    work.tx.inbox.delete(key=tuple(f"owed/{run.id}" for run in runs if run.status in ENDED))


def previous(tx: Tx, transcript: Transcript) -> Run | None:
    """The run of the last reply, if we gave that reply."""
    return _noted(tx, f"reply/{transcript.before}")


def shown(tx: Tx, transcript: Transcript) -> Decision | None:
    """The open request whose card was the last reply. Its run may have gone on to another."""
    run = previous(tx, transcript)
    found = tx.decisions.get(id=run.decision_id) if run and run.decision_id else None
    seen = found and found.id[: cards.SHORT_ID] in transcript.earlier[-1].content
    return found if seen else None


def owed(tx: Tx, session_id: str) -> list[Run]:
    """Those that have rested, and whose ending no client has been given. Oldest first."""
    recent = tx.runs.find(session_id=session_id, order="-created_at", limit=RECENT_RUNS)
    return [run for run in reversed(recent) if run.rests and tx.inbox.count(key=f"owed/{run.id}")]


def history(work: UnitOfWork, transcript: Transcript) -> list[Entry]:
    """The ledger of the session that can take the new message. Empty if there is none."""
    run = previous(work.tx, transcript)
    if run is None or (session := work.session_if_kept(run.session_id)) is None:
        return []
    entries = [] if sessions.worn_out(work, session) else ledger.recent(work.tx, session, None)
    return entries if any(entry.run_id == run.id for entry in entries) else []


def _repeated(work: UnitOfWork, transcript: Transcript) -> Run | None:
    run = _noted(work.tx, f"asked/{transcript.request}")
    if run is None or run.refused:
        return None
    if transcript.idempotency_key or run.status in UNFINISHED:
        return run
    lately = work.now - work.session(run.session_id).active_at < RETRY_SECONDS
    unheard = transcript.retry or work.tx.inbox.count(key=f"owed/{run.id}")
    return run if lately and unheard else None


def _admit(work: UnitOfWork, transcript: Transcript, submission: Submission) -> Run:
    if entries := history(work, transcript):
        submission = replace(submission, session_id=entries[0].session_id)
        if edited := _noted(work.tx, f"next/{transcript.before}"):
            start = next((n for n, e in enumerate(entries) if e.run_id == edited.id), None)
            if start is not None:
                submission, entries = replace(submission, replaces=edited.turn_id), entries[:start]
    elif failed := _failed_lately(work, transcript):  # Its retry goes on where it stopped.
        submission = replace(submission, session_id=failed.session_id, replaces=failed.turn_id)
    if instructions := _news(work.secrets.mask(transcript.instructions), entries):
        submission = replace(submission, model_content=f"{instructions}\n\n{submission.content}")
    run = submissions.admit(work, submission)
    if submission.session_id is None:
        _retell(work, run, transcript.earlier)
    work.wake(run.session_id)
    return run


def _failed_lately(work: UnitOfWork, transcript: Transcript) -> Run | None:
    run = _noted(work.tx, f"asked/{transcript.request}")
    if run is None or run.status != Status.FAILED or run.refused:
        return None
    session = work.session(run.session_id)
    lately = work.now - session.active_at < RETRY_SECONDS
    return run if lately and not sessions.worn_out(work, session) else None


def _news(instructions: str, entries: Sequence[Entry]) -> str:
    """The instructions, unless they are the last that the model can still see."""
    said = (entry.message.content for entry in reversed(entries) if entry.message.role == "user")
    standing = next((text for text in said if text.startswith(_OPENING)), "")
    block = f"{_OPENING}{instructions or 'None any more.'}{_CLOSING}"
    return "" if standing.startswith(block) or not (instructions or standing) else block


def _retell(work: UnitOfWork, run: Run, earlier: Sequence[Message]) -> None:
    """Each exchange is a turn of its own, so that old ones can be summarised or left out."""
    if earlier:  # Nothing tells what those messages were made from.
        work.session(run.session_id).exposure = FULL_EXPOSURE
    turn = replace(run, id=new_id(), turn_id=new_id())
    for message in (message for message in earlier if message.content):
        if message.role == "user":
            turn = replace(run, id=new_id(), turn_id=new_id())
        work.record(turn, message)


def _noted(tx: Tx, key: str) -> Run | None:
    receipt = tx.inbox.get(key=key)
    return tx.runs.get(id=receipt.run_id) if receipt else None
