"""Read a session's history as people saw it, without the text that was added for the model."""

from sayso.runtime.core import views
from sayso.runtime.core.records import Entry, Run, Session
from sayso.runtime.core.values import Json, ToolCall, iso_time
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.queries import lookup


def read_page(tx: Tx, session: Session, before: int | None, limit: int) -> list[Json]:
    """Return the latest messages of the current branch, oldest first, as clients see them."""
    entries: list[Entry] = []
    # Read enough entries to fill the page, and to include the call of each tool result on it.
    while older := lookup.history(tx, session, before=before, limit=limit):
        entries, before = older + entries, older[0].seq
        if any(entry.message.role != "tool" for entry in _visible(entries)[:-limit]):
            break
    calls = {call.id: call for entry in entries for call in entry.message.calls}
    shown = _visible(entries)[-limit:]
    runs = {run.id: run for run in tx.runs.find(id=tuple({entry.run_id for entry in shown}))}
    last = {entry.run_id: entry.seq for entry in shown}
    found = []
    for entry in shown:
        view = _view(entry, calls.get(entry.message.call_id or ""))
        # History that an OpenAI client brought along has no run.
        if run := runs.get(entry.run_id):
            if _opens(tx, entry, run):
                view |= {"content": run.content, "attachments": views.attachments(run)}
                view |= {"sender": run.sender_id, "clientMessageId": run.client_message_id}
                view |= {"planId": run.plan_id}
            elif entry.seq == last[run.id] and _closes(entry, run):
                view |= {"attachments": views.files(run)}
        found.append(view)
    return found


def _visible(entries: list[Entry]) -> list[Entry]:
    return [e for e in entries if e.kind in ("message", "note") and e.message.content]


def _view(entry: Entry, call: ToolCall | None) -> Json:
    message = entry.message
    role = "system" if entry.kind == "note" else message.role
    view: Json = {"role": role, "content": message.content, "attachments": []}
    view |= {"turnId": entry.turn_id, "runId": entry.run_id, "seq": entry.seq}
    view |= {"createdAt": iso_time(entry.created_at)}
    if call:
        view |= {"tool": call.tool, "arguments": call.arguments, "ok": message.ok}
    return view


def _opens(tx: Tx, entry: Entry, run: Run) -> bool:
    """Whether the entry is the message that started its run, and not a later instruction."""
    if entry.message.role != "user":
        return False
    if entry.message.content == run.model_content and not run.attachments:
        return True
    own: Json = {"session_id": run.session_id, "run_id": run.id, "seq": Above(run.after_entry)}
    return tx.entries.pluck("seq", order="seq", limit=1, kind="message", **own) == [entry.seq]


def _closes(entry: Entry, run: Run) -> bool:
    """Whether the entry is its run's answer, or the note that says why there is none."""
    message = entry.message
    is_answer = (message.role, message.content) == ("assistant", run.answer) and not message.calls
    return entry.kind == "note" or is_answer
