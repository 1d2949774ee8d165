"""Routes to list, read, search, rename, archive and delete sessions."""

from typing import Annotated, Literal

from pydantic import Field

from sayso.runtime.admin import model_titles, sessions
from sayso.runtime.core import views
from sayso.runtime.core.values import Json, iso_time
from sayso.runtime.ports.search import MAX_QUERY_CHARACTERS
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import listings, lookup, search
from sayso.runtime.queries.messages import read_page
from sayso.runtime.runs import titles
from sayso.web import schemas
from sayso.web.api.chat import SESSION, Name
from sayso.web.auth import caller, read_as_caller, write_as_caller
from sayso.web.http import AGENT_ID, Body, Envelope, engine, envelope
from sayso.web.pagination import Limit
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("sessions")

PAGE = 50
Role = Literal["system", "user", "assistant", "tool"]
SessionCursor = Annotated[
    str,
    Field(
        pattern=r"^([0-9]{1,12}(\.[0-9]{1,20})?(_.{1,200})?)?$",
        description="The `cursor` of the last session of the previous page.",
    ),
]
SearchCursor = Annotated[
    str, Field(pattern=search.CURSOR, description="The `cursor` of the previous page.")
]
Before = Annotated[
    int | None, Field(ge=1, lt=2**53, description="The `seq` of the oldest message that you have.")
]
ConversationId = Annotated[
    Name | None, Field(description="Lists only the caller's conversation with this name.")
]
Mine = Annotated[bool, Field(description="Leaves out other people's sessions, which admins see.")]


class Session(Schema):
    """One conversation with one agent."""

    session_id: str
    agent_id: int
    conversation_id: str | None = Field(description="The name that its owner's client gave it.")
    owner: str | None = Field(description="Null for a group chat.")
    title: str
    archived: bool
    open: bool = Field(description="False once it accepts no more messages.")
    turns: int
    workspace: str | None
    last_event_id: int = Field(description="Stream from here to get only what happens next.")
    created_at: Timestamp
    active_at: Timestamp
    cursor: str = Field(description="Pass it as `before` to list the sessions that follow.")


class MessageFile(Schema):
    name: str
    media_type: str | None
    size: int | None
    url: str | None = Field(description="Null if the file was not kept.")


class UnfinishedRun(schemas.Run):
    message: str = Field(description="What the person wrote.")
    attachments: list[MessageFile]


class SessionDetails(Session):
    unfinished_runs: list[UnfinishedRun]


class SessionChange(Body):
    title: str | None = Field(None, description=f"Up to {titles.MAX_LENGTH} characters.")
    archived: bool | None = None


class Message(Schema):
    role: Role
    content: str = Field(description="For a person's message, exactly what they wrote.")
    attachments: list[MessageFile] = Field(description="The person's files, or the agent's.")
    turn_id: str
    run_id: str
    seq: int
    created_at: Timestamp
    sender: str | None = Field(None, description="Only on the message that starts a turn.")
    client_message_id: str | None = None
    plan_id: str | None = None
    tool: str | None = None
    arguments: Json | None = None
    ok: bool | None = None


class MessageHit(Schema):
    session_id: str
    agent_id: int
    title: str
    run_id: str | None
    seq: int | None = Field(description="Null for a run that was found by id, or has not begun.")
    role: Role
    excerpt: str
    created_at: Timestamp


class SearchResults(Schema):
    hits: list[MessageHit]
    cursor: str | None = Field(description="Pass it as `before` for more. Null on the last page.")
    complete: bool = Field(description="False while a backlog of messages is being indexed.")


@routes.get("/api/v1/sessions")
async def list_sessions(
    conversation_id: ConversationId = None,
    archived: bool = False,
    mine: Mine = False,
    before: SessionCursor = "",
    limit: Limit = PAGE,
) -> Envelope[list[Session]]:
    """List the sessions that the caller may see, the most recently active first."""
    return await _list(None, conversation_id, archived, mine, before, limit)


@routes.get(f"/v1/chatbot/{AGENT_ID}/sessions")
async def list_agent_sessions(
    agent_id: int,
    conversation_id: ConversationId = None,
    archived: bool = False,
    mine: Mine = False,
    before: SessionCursor = "",
    limit: Limit = PAGE,
) -> Envelope[list[Session]]:
    """List the sessions with one agent, the most recently active first."""
    return await _list(agent_id, conversation_id, archived, mine, before, limit)


async def _list(
    agent_id: int | None, name: str | None, archived: bool, mine: bool, before: str, limit: int
) -> Envelope[list[Session]]:
    by = caller()

    def read(tx: Tx) -> list[Json]:
        filters: Json = {"archived": archived, "mine": mine, "agent_id": agent_id}
        found = listings.sessions(tx, by, before, limit, name=name, **filters)
        return [views.session(session) for session in found]

    return envelope(await engine().store.read(read, in_thread=True))


@routes.get(SESSION)
async def get_session(agent_id: int, session_id: str) -> Envelope[SessionDetails]:
    """Read a session, with its runs that are queued, running or waiting."""
    by = caller()

    def read(tx: Tx) -> Json:
        session = lookup.session(tx, by, session_id, agent_id)
        runs = [
            views.run(run) | {"message": run.content, "attachments": views.attachments(run)}
            for run in lookup.unfinished_runs(tx, session)
        ]
        return views.session(session) | {"unfinishedRuns": runs}

    return envelope(await engine().read(read))


@routes.put(SESSION)
async def update_session(agent_id: int, session_id: str, body: SessionChange) -> Envelope[Session]:
    """Rename a session, or archive it. A new message takes it out of the archive."""
    await read_as_caller(lookup.session, session_id, agent_id)
    changed = await write_as_caller(
        sessions.update, session_id, title=body.title, archived=body.archived
    )
    return envelope(views.session(changed))


@routes.delete(SESSION)
async def delete_session(agent_id: int, session_id: str) -> Envelope[None]:
    """Stop a session's work, and delete its text and its files for good."""
    await read_as_caller(lookup.session, session_id, agent_id)
    await engine().delete_session(caller(), session_id)
    return envelope()


@routes.post(f"{SESSION}/title")
async def generate_title(agent_id: int, session_id: str) -> Envelope[Session]:
    """Have the model name a session, unless a person or the model already has.

    This is one short model request, which counts against the caller's budgets.
    """
    await read_as_caller(lookup.session, session_id, agent_id)
    transactions, models = engine().transactions, engine().config.models
    named = await model_titles.give_title(transactions, models, caller(), session_id)
    return envelope(views.session(named))


@routes.get(f"{SESSION}/messages")
async def messages(
    agent_id: int, session_id: str, before: Before = None, limit: Limit = lookup.MAX_LISTED
) -> Envelope[list[Message]]:
    """Read the latest messages of the current branch, oldest first."""
    session = await read_as_caller(lookup.session, session_id, agent_id)
    found = await engine().store.read(
        lambda tx: read_page(tx, session, before, limit), in_thread=True
    )
    return envelope(found)


@routes.get("/api/v1/plans/<plan_id>")
async def get_plan(plan_id: str) -> Envelope[schemas.Plan]:
    """Read a plan, during or after its run."""
    return envelope(views.plan(*await read_as_caller(lookup.run_with_plan, plan_id)))


@routes.get("/api/v1/search")
async def search_messages(
    query: Annotated[str, Field(max_length=MAX_QUERY_CHARACTERS)],
    before: SearchCursor = "",
    limit: Annotated[int, Field(ge=1, le=100)] = PAGE,
) -> Envelope[SearchResults]:
    """Find messages by their words, or runs by an id, in the sessions that the caller may see."""
    found = await search_as_caller(query, before, limit)
    hits = [
        {"sessionId": hit.session.id, "agentId": hit.session.agent_id, "title": hit.session.title}
        | {"runId": hit.run and hit.run.id, "seq": hit.seq, "role": hit.role}
        | {"excerpt": "".join(piece for piece, _ in hit.excerpt), "createdAt": iso_time(hit.at)}
        for hit in found.hits
    ]
    return envelope({"hits": hits, "cursor": found.cursor, "complete": found.is_complete})


async def search_as_caller(query: str, cursor: str, limit: int) -> search.Results:
    if not (query.strip() and (index := engine().search)):
        return search.Results([], None)
    return await search.find(engine().store, index, caller(), query.strip(), cursor, limit)
