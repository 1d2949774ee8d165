"""Talk in a session, watch it, and control its runs."""

import contextlib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from quart import Blueprint, Response, request

from sayso.runtime import lookup, views, watching
from sayso.runtime.accept import Submission
from sayso.runtime.errors import Invalid
from sayso.runtime.records import Entry, Session
from sayso.runtime.values import Json, ToolCall
from sayso.web import uploads
from sayso.web.auth import bearer_only, caller, downstream_token
from sayso.web.http import (
    AGENT_ID,
    Body,
    answer,
    body,
    engine,
    frames,
    option,
    stream,
    whole_number,
)

routes = Blueprint("chat", __name__)

SESSION = f"/v1/chatbot/{AGENT_ID}/sessions/<session_id>"
MAX_NAME = 200
_MODES: dict[object, Any] = {True: "on", False: "off"}
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


class ChatRequest(Body):
    content: str | None = None
    client_message_id: Name | None = None
    attachments: list[uploads.Attachment] | None = Field(None, max_length=uploads.MAX_FILES)
    web_search: bool | Annotated[Literal["on", "off", "auto"], BeforeValidator(_lower)] | None = (
        None
    )
    workspace: Name | None = None
    replaces_turn_id: Name | None = None
    command: Literal["plan", "compact"] | None = None


class Target(Body):
    client_message_id: Name | None = None


class Instruction(Body):
    content: str


@routes.post(f"{SESSION}/chat")
async def chat(agent_id: int, session_id: str) -> Response:
    streaming, mode = option("stream", "false", "true") == "true", option("sse", "sync", "async")
    given = await uploads.body_with_files(ChatRequest)
    content, attachments = await _said(given, agent_id, session_id)
    submission = Submission(
        sender=caller(),
        agent=agent_id,
        session_id=None if session_id == "new" else session_id,
        content=content,
        attachments=attachments,
        client_message_id=given.client_message_id,
        web_search=_MODES.get(given.web_search, given.web_search),
        workspace=given.workspace,
        replaces=given.replaces_turn_id,
        graph=given.command,
        downstream_token=await downstream_token(),
    )
    if streaming and mode == "async":
        return answer(views.run(await engine().submit(submission)))
    run = await engine().submit_local(submission)
    if streaming:
        return stream(frames(engine().follow(run)), at_once=True)
    return answer(views.run(await engine().result(run)))


async def _said(given: ChatRequest, agent_id: int, session_id: str) -> tuple[str, tuple[Json, ...]]:
    """The text and the files. Whichever a retry or an edit leaves out, it keeps as they were."""
    if session_id != "new" and (given.attachments or given.replaces_turn_id):
        await _session(agent_id, session_id)  # Before anything is kept for it or read from it.
    content, attachments = given.content, await uploads.kept(given.attachments or (), caller())
    if turn_id := given.replaces_turn_id:
        old = await engine().read(lambda tx: tx.runs.get(session_id=session_id, turn_id=turn_id))
        if old and content is None:
            content = old.content
        if old and given.attachments is None:
            attachments = old.attachments
    return content or "", attachments


@routes.get(f"/api/v1/agents/{AGENT_ID}/chat/stream")
@bearer_only
async def chat_stream(agent_id: int) -> Response:
    conversation = request.args.get("conversationId") or None
    if conversation and len(conversation) > MAX_NAME:
        raise Invalid(f"conversationId is over {MAX_NAME} characters.")
    message = request.args.get("message", "")
    submission = Submission(
        sender=caller(),
        agent=agent_id,
        content=message,
        conversation=conversation,
        downstream_token=await downstream_token(),
    )
    run = await engine().submit_local(submission)
    return stream(frames(engine().follow(run)), at_once=True)


@routes.get(f"{SESSION}/sse/connect")
async def connect(agent_id: int, session_id: str) -> Response:
    seen = _last_event_id(await _session(agent_id, session_id))
    if seen is None:
        return stream(frames(watching.latest(engine().deps, session_id)))
    return stream(frames(watching.after(engine().deps, session_id, seen)))


@routes.get(f"{SESSION}/trace")
async def trace(agent_id: int, session_id: str) -> Response:
    seen = _last_event_id(await _session(agent_id, session_id))
    return stream(frames(_stored_only(watching.after(engine().deps, session_id, seen or 0))))


@routes.post(f"{SESSION}/<any(cancel, pause, resume):action>")
async def control(agent_id: int, session_id: str, action: str) -> Response:
    await _session(agent_id, session_id)
    act = {"cancel": engine().cancel, "pause": engine().pause, "resume": engine().resume}[action]
    return answer(
        views.run(await act(session_id, caller(), (await body(Target)).client_message_id))
    )


@routes.post(f"{SESSION}/steer")
async def steer(agent_id: int, session_id: str) -> Response:
    await _session(agent_id, session_id)
    instruction = (await body(Instruction)).content
    return answer(views.run(await engine().steer(session_id, caller(), instruction)))


@routes.get(f"{SESSION}/messages")
async def messages(agent_id: int, session_id: str) -> Response:
    session = await _session(agent_id, session_id)
    before = whole_number("before", request.args.get("before"))
    entries = await engine().read(lambda tx: lookup.history(tx, session, before=before))
    calls = {call.id: call for entry in entries for call in entry.message.calls}
    said = (e for e in entries if e.kind in ("message", "note") and e.message.content)
    return answer([_message(entry, calls) for entry in said])


def _message(entry: Entry, calls: dict[str, ToolCall]) -> Json:
    message = entry.message
    role = "system" if entry.kind == "note" else message.role
    view: Json = {"role": role, "content": message.content, "turnId": entry.turn_id}
    view |= {"runId": entry.run_id, "seq": entry.seq}
    if call := calls.get(message.call_id or ""):
        view |= {"tool": call.tool, "arguments": call.arguments, "ok": message.ok}
    return view


async def _session(agent_id: int, session_id: str) -> Session:
    by = caller()
    return await engine().read(lambda tx: lookup.session(tx, by, session_id, agent_id))


def _last_event_id(session: Session) -> int | None:
    seen = whole_number("Last-Event-ID", request.headers.get("Last-Event-ID"))
    if seen is not None and seen > session.last_event:
        raise Invalid(f"Last-Event-ID is beyond this session's last event, {session.last_event}.")
    return seen


async def _stored_only(events: watching.Events) -> watching.Events:
    async with contextlib.aclosing(events):
        async for event in events:
            if event.seq:
                yield event
