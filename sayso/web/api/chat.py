"""Routes to send messages, watch a session's events, and control its runs."""

import contextlib
from typing import Annotated, Literal
from urllib.parse import parse_qsl, quote, unquote, urlencode

from pydantic import BeforeValidator, Field
from quart import g

from sayso.runtime.core import clock, views
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.records import Session
from sayso.runtime.core.values import Json, digest, iso_time
from sayso.runtime.queries import lookup, streams
from sayso.runtime.runs.submissions import Submission
from sayso.web import http, run_stream, schemas, tickets, uploads
from sayso.web.auth import (
    Downstream,
    accepts_ticket,
    bearer_only,
    caller,
    downstream_token,
    read_as_caller,
    with_ticket,
)
from sayso.web.http import AGENT_ID, Body, Envelope, EventStream, engine, envelope, sse_frames
from sayso.web.router import ANY_CASE, Header, Routes
from sayso.web.schemas import Schema

routes = Routes("chat")

SESSION = f"/v1/chatbot/{AGENT_ID}/sessions/<session_id>"
_MODES = {"true": "on", "false": "off"}
Name = Annotated[str, Field(min_length=1, max_length=200)]
LastEvent = Annotated[int | None, Header("Last-Event-ID"), Field(ge=0)]
Position = Annotated[
    int | None, Field(ge=0, description="Stands in for `Last-Event-ID` if that header is absent.")
]
Ticket = Annotated[
    str | None, Field(description="From `POST /api/v1/stream-tickets`, in place of the token.")
]


def _mode(value: object) -> str:
    word = str(value).strip().lower()
    return _MODES.get(word, word)


Mode = Literal["on", "off", "auto"]
WebSearch = Annotated[Mode, BeforeValidator(_mode, json_schema_input_type=bool | Mode)]


class ChatRequest(uploads.WithFiles):
    content: str | None = None
    client_message_id: Name | None = None
    conversation_id: Name | None = Field(
        None, description="With the session id `new`, continues the conversation of this name."
    )
    web_search: WebSearch | None = None
    workspace: Name | None = None
    replaces_turn_id: Name | None = None
    keep_attachments: bool = False  # Keep the replaced turn's files, besides any new files.
    command: Literal["plan", "compact", "diff", "undo", "apply"] | None = None


class Target(Body):
    client_message_id: Name | None = None


class Instruction(uploads.WithFiles):
    content: str


class StreamAddress(Body):
    path: str = Field(max_length=30_000, description="The stream's path, with any query.")


class StreamTicket(Schema):
    url: str = Field(description="The path and query, with the ticket added.")
    ticket: str
    expires_at: schemas.Timestamp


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
    if body.conversation_id and session_id != "new":
        raise Invalid("With conversationId, use the session id `new`.", field="conversationId")
    key = None
    # A repeated `clientMessageId` already finds its run, so such a request needs no stream key.
    if stream and sse == "sync" and body.client_message_id is None:
        named = [body.conversation_id] if body.conversation_id else []
        key = run_stream.key(agent_id, session_id, body.content, *named)
        if seen is not None:
            return await run_stream.resume(key, seen)
    content, attachments = await _content_and_files(body, agent_id, session_id)
    submission = Submission(
        sender=caller(),
        agent=agent_id,
        session_id=None if session_id == "new" else session_id,
        conversation=body.conversation_id,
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
@with_ticket
async def chat_stream(
    agent_id: int,
    message: str,
    conversation_id: Name | None = None,
    downstream: Downstream = None,
    seen: LastEvent = None,
    last_event_id: Position = None,
    ticket: Ticket = None,
) -> EventStream:
    """Send a message to a named conversation, and stream the run's events.

    With `Last-Event-ID`, nothing is sent and the run's stream is resumed. Once the run has ended
    and every event has been seen, the status is 204, which stops an `EventSource`.
    """
    key = run_stream.key(agent_id, conversation_id, message)
    if (seen := last_event_id if seen is None else seen) is not None:
        return await run_stream.resume(key, seen)
    submission = Submission(
        sender=caller(),
        agent=agent_id,
        content=message,
        conversation=conversation_id,
        client_message_id=ticket and digest(ticket),  # A ticket sends its message only once.
        stream_key=key,
        downstream_token=await downstream_token(downstream),
    )
    return run_stream.from_start(await engine().submit_local(submission))


@routes.get(f"{SESSION}/sse/connect")
@with_ticket
async def connect(
    agent_id: int,
    session_id: str,
    seen: LastEvent = None,
    last_event_id: Position = None,
    ticket: Ticket = None,
) -> EventStream:
    """Stream a session's events, from `Last-Event-ID` or else from its latest run."""
    seen = last_event_id if seen is None else seen
    _check_seen(await _session(agent_id, session_id), seen)
    if seen is None:
        return http.stream(sse_frames(engine().streams.latest(session_id)))
    return http.stream(sse_frames(engine().streams.after(session_id, seen)))


@routes.get(f"{SESSION}/trace")
@with_ticket
async def trace(
    agent_id: int,
    session_id: str,
    seen: LastEvent = None,
    last_event_id: Position = None,
    ticket: Ticket = None,
) -> EventStream:
    """Stream a session's stored events, from `Last-Event-ID` or else from the start."""
    seen = last_event_id if seen is None else seen
    _check_seen(await _session(agent_id, session_id), seen)
    return http.stream(sse_frames(_stored_only(engine().streams.after(session_id, seen or 0))))


@routes.post("/api/v1/stream-tickets")
@bearer_only
async def create_stream_ticket(body: StreamAddress) -> Envelope[StreamTicket]:
    """Get a URL that opens one event stream without a token, for the next minute.

    The stream then stays open for as long as the caller's token is valid.
    """
    path, _, query = body.path.partition("?")
    if not accepts_ticket(path := unquote(path)):
        raise Invalid(
            "Give the path of a stream: it ends in /sse/connect, /trace or /chat/stream.",
            field="path",
        )
    ticket = tickets.Ticket(int(clock.now()) + tickets.SECONDS, g.token_hash, caller().tenant)
    text = tickets.issue(engine().config.cipher, ticket, path, query)
    pairs = [pair for pair in parse_qsl(query) if pair[0] != tickets.PARAMETER]
    url = f"{quote(path)}?{urlencode([*pairs, (tickets.PARAMETER, text)])}"
    return envelope({"url": url, "ticket": text, "expiresAt": iso_time(ticket.expires_at)})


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
