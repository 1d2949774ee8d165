"""Routes to send messages, watch a session's events, and control its runs."""

import contextlib
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sayso.runtime.core import views
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.records import Entry, Session
from sayso.runtime.core.values import Json, ToolCall
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import lookup, streams
from sayso.runtime.runs.submissions import Submission
from sayso.web import http, run_stream, schemas, uploads
from sayso.web.auth import (
    Downstream,
    bearer_only,
    caller,
    downstream_token,
    read_as_caller,
)
from sayso.web.http import AGENT_ID, Body, Envelope, EventStream, engine, envelope, sse_frames
from sayso.web.pagination import Limit
from sayso.web.router import ANY_CASE, Header, Routes
from sayso.web.schemas import Schema

routes = Routes("chat")

SESSION = f"/v1/chatbot/{AGENT_ID}/sessions/<session_id>"
_MODES = {"true": "on", "false": "off"}
Name = Annotated[str, Field(min_length=1, max_length=200)]
LastEvent = Annotated[int | None, Header("Last-Event-ID"), Field(ge=0)]
Before = Annotated[
    int | None, Field(ge=1, lt=2**53, description="The `seq` of the oldest message that you have.")
]


def _mode(value: object) -> str:
    word = str(value).strip().lower()
    return _MODES.get(word, word)


Mode = Literal["on", "off", "auto"]
WebSearch = Annotated[Mode, BeforeValidator(_mode, json_schema_input_type=bool | Mode)]


class ChatRequest(uploads.WithFiles):
    content: str | None = None
    client_message_id: Name | None = None
    web_search: WebSearch | None = None
    workspace: Name | None = None
    replaces_turn_id: Name | None = None
    keep_attachments: bool = False  # Keep the replaced turn's files, besides any new files.
    command: Literal["plan", "compact", "diff", "undo", "apply"] | None = None


class Target(Body):
    client_message_id: Name | None = None


class Instruction(uploads.WithFiles):
    content: str


class Message(Schema):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    turn_id: str
    run_id: str
    seq: int
    tool: str | None = None
    arguments: Json | None = None
    ok: bool | None = None


@routes.post(f"{SESSION}/chat")
async def chat(
    agent_id: int,
    session_id: str,
    body: ChatRequest,
    stream: bool = False,
    sse: Annotated[Literal["sync", "async"], ANY_CASE] = "sync",
    downstream: Downstream = None,
    seen: LastEvent = None,
) -> Envelope[schemas.Run] | EventStream:
    """Send a message. The session id `new` creates a session.

    By default the request waits until the run ends or is suspended. With `stream`, the response is
    an event stream. With `sse=async` as well, the queued run is returned at once. To resume a
    stream, repeat the request with `Last-Event-ID`.
    """
    key = None
    # A repeated `clientMessageId` already finds its run, so such a request needs no stream key.
    if stream and sse == "sync" and body.client_message_id is None:
        key = run_stream.key(agent_id, session_id, body.content)
        if seen is not None:
            return await run_stream.resume(key, seen)
    content, attachments = await _content_and_files(body, agent_id, session_id)
    submission = Submission(
        sender=caller(),
        agent=agent_id,
        session_id=None if session_id == "new" else session_id,
        content=content,
        attachments=attachments,
        client_message_id=body.client_message_id,
        web_search=body.web_search,
        workspace=body.workspace,
        replaces=body.replaces_turn_id,
        graph=body.command,
        stream_key=key,
        downstream_token=await downstream_token(downstream),
    )
    if stream and sse == "async":
        return envelope(views.run(await engine().submit(submission)))
    run = await engine().submit_local(submission)
    if stream:
        return (
            run_stream.from_start(run) if seen is None else await run_stream.from_event(run, seen)
        )
    return envelope(views.run(await engine().streams.result(run)))


async def _content_and_files(
    body: ChatRequest, agent_id: int, session_id: str
) -> tuple[str, tuple[Json, ...]]:
    """Return the message's text and files. A retry or an edit keeps whichever it leaves out."""
    session = None
    if session_id != "new" and (body.attachments or body.replaces_turn_id):
        session = await _session(agent_id, session_id)  # Check access before storing any file.
    content, attachments = body.content, await uploads.store(body.attachments or (), caller())
    if session and (turn_id := body.replaces_turn_id):
        replaced = await engine().read(lambda tx: lookup.run_of_turn(tx, session, turn_id))
        if replaced and content is None:
            content = replaced.content
        if replaced and (body.attachments is None or body.keep_attachments):
            attachments = replaced.attachments + attachments
    return content or "", attachments


@routes.get(f"/api/v1/agents/{AGENT_ID}/chat/stream")
@bearer_only
async def chat_stream(
    agent_id: int,
    message: str,
    conversation_id: Name | None = None,
    downstream: Downstream = None,
    seen: LastEvent = None,
) -> EventStream:
    """Send a message to a named conversation, and stream the run's events.

    With `Last-Event-ID`, nothing is sent and the run's stream is resumed. Once the run has ended
    and every event has been seen, the status is 204, which stops an `EventSource`.
    """
    key = run_stream.key(agent_id, conversation_id, message)
    if seen is not None:
        return await run_stream.resume(key, seen)
    submission = Submission(
        sender=caller(),
        agent=agent_id,
        content=message,
        conversation=conversation_id,
        stream_key=key,
        downstream_token=await downstream_token(downstream),
    )
    return run_stream.from_start(await engine().submit_local(submission))


@routes.get(f"{SESSION}/sse/connect")
async def connect(agent_id: int, session_id: str, seen: LastEvent = None) -> EventStream:
    """Stream a session's events, from `Last-Event-ID` or else from its latest run."""
    _check_seen(await _session(agent_id, session_id), seen)
    if seen is None:
        return http.stream(sse_frames(engine().streams.latest(session_id)))
    return http.stream(sse_frames(engine().streams.after(session_id, seen)))


@routes.get(f"{SESSION}/trace")
async def trace(agent_id: int, session_id: str, seen: LastEvent = None) -> EventStream:
    """Stream a session's stored events, from `Last-Event-ID` or else from the start."""
    _check_seen(await _session(agent_id, session_id), seen)
    return http.stream(sse_frames(_stored_only(engine().streams.after(session_id, seen or 0))))


@routes.post(f"{SESSION}/<any(cancel, pause, resume):action>")
async def run(agent_id: int, session_id: str, action: str, body: Target) -> Envelope[schemas.Run]:
    """Control the current run, or the one with this `clientMessageId`."""
    await _session(agent_id, session_id)
    control = {"cancel": engine().cancel, "pause": engine().pause, "resume": engine().resume}[
        action
    ]
    return envelope(views.run(await control(session_id, caller(), body.client_message_id)))


@routes.post(f"{SESSION}/steer")
async def steer(agent_id: int, session_id: str, body: Instruction) -> Envelope[schemas.Run]:
    """Add an instruction, with any files, to the current run."""
    await _session(agent_id, session_id)
    files = await uploads.store(body.attachments or (), caller())
    return envelope(views.run(await engine().steer(session_id, caller(), body.content, files)))


@routes.get(f"{SESSION}/messages")
async def messages(
    agent_id: int, session_id: str, before: Before = None, limit: Limit = lookup.MAX_LISTED
) -> Envelope[list[Message]]:
    """Read the latest messages of the current branch, oldest first."""
    session = await _session(agent_id, session_id)
    entries = await engine().read(lambda tx: _read_page(tx, session, before, limit))
    calls = {call.id: call for entry in entries for call in entry.message.calls}
    return envelope([_message(entry, calls) for entry in _visible_entries(entries)[-limit:]])


def _read_page(tx: Tx, session: Session, before: int | None, limit: int) -> list[Entry]:
    """Read enough entries to fill a page, and to include the call of each tool result on it."""
    entries: list[Entry] = []
    while older := lookup.history(tx, session, before=before, limit=limit):
        entries, before = older + entries, older[0].seq
        if any(entry.message.role != "tool" for entry in _visible_entries(entries)[:-limit]):
            break
    return entries


def _visible_entries(entries: list[Entry]) -> list[Entry]:
    return [e for e in entries if e.kind in ("message", "note") and e.message.content]


def _message(entry: Entry, calls: dict[str, ToolCall]) -> Json:
    message = entry.message
    role = "system" if entry.kind == "note" else message.role
    view: Json = {"role": role, "content": message.content, "turnId": entry.turn_id}
    view |= {"runId": entry.run_id, "seq": entry.seq}
    if call := calls.get(message.call_id or ""):
        view |= {"tool": call.tool, "arguments": call.arguments, "ok": message.ok}
    return view


async def _session(agent_id: int, session_id: str) -> Session:
    return await read_as_caller(lookup.session, session_id, agent_id)


def _check_seen(session: Session, seen: int | None) -> None:
    if seen is not None and seen > session.last_event:
        raise Invalid(f"Last-Event-ID is beyond this session's last event, {session.last_event}.")


async def _stored_only(events: streams.Events) -> streams.Events:
    async with contextlib.aclosing(events):
        async for event in events:
            if event.seq:
                yield event
