"""Routes for an agent's knowledge base. The agent's users may read it, and admins may write."""

from dataclasses import asdict
from typing import Annotated, Literal

from pydantic import Field
from quart import request

from sayso.runtime.admin import agent_warnings, agents
from sayso.runtime.core.errors import Forbidden, Invalid, NotFound
from sayso.runtime.core.records import Agent, Document
from sayso.runtime.core.values import Json, iso_time
from sayso.runtime.ports.knowledge import Hit, KnowledgeBases
from sayso.web.auth import caller, read_as_caller
from sayso.web.http import AGENT_ID, Bytes, Envelope, engine, envelope
from sayso.web.pagination import Limit
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("knowledge", f"/api/v1/agents/{AGENT_ID}/knowledge")

RESULTS, MAX_RESULTS = 10, 50
AfterName = Annotated[str, Field(description="The name of the last document of the previous page.")]


class KnownDocument(Schema):
    name: str
    folder: str | None
    bytes: int
    passages: int
    status: Literal["ready", "embedding", "unreadable"]
    problem: str | None
    updated_at: Timestamp


class StoredDocument(KnownDocument):
    warning: str | None = Field(description="Why the agent cannot read it, if it cannot.")


class Search(Schema):
    results: list[Hit]
    notes: list[str]


async def _open(agent_id: int, *, to_write: bool = False) -> tuple[KnowledgeBases, Agent]:
    """Check the caller's access, and return the knowledge bases and the agent."""
    agent = await read_as_caller(agents.get, agent_id)
    if (knowledge := engine().knowledge) is None:
        raise NotFound("This gateway keeps no knowledge.")
    if to_write and caller().role != "admin":
        raise Forbidden("Only an admin can change an agent's knowledge.")
    return knowledge, agent


def _view(knowledge: KnowledgeBases, document: Document) -> Json:
    status = "embedding" if knowledge.awaits_embedding(document) else "ready"
    return {
        "name": document.name,
        "folder": document.folder,
        "bytes": document.size,
        "passages": document.passages,
        "status": "unreadable" if document.problem else status,
        "problem": document.problem,
        "updatedAt": iso_time(document.updated_at),
    }


@routes.get("")
async def list_documents(
    agent_id: int, after: AfterName = "", limit: Limit | None = None
) -> Envelope[list[KnownDocument]]:
    """List an agent's documents by name."""
    knowledge, agent = await _open(agent_id)
    found = [document for document in await knowledge.documents(agent) if document.name > after]
    return envelope([_view(knowledge, document) for document in found[:limit]])


@routes.put("/documents/<path:name>")
async def put_document(agent_id: int, name: str, body: Bytes) -> Envelope[StoredDocument]:
    """Add a document, or replace the one of this name. For admins."""
    knowledge, agent = await _open(agent_id, to_write=True)
    if request.mimetype.startswith("multipart/"):
        raise Invalid("Send the file itself as the body, not a form: curl -T FILE URL.")
    # `curl --data-binary` sends this type for any file, so it says nothing about the content.
    media_type = "" if request.mimetype == "application/x-www-form-urlencoded" else request.mimetype
    data = await body.read(engine().config.limits.max_file_bytes)
    document = await knowledge.put(agent, name, data, media_type)
    return envelope(_view(knowledge, document) | {"warning": agent_warnings.why_no_search(agent)})


@routes.delete("/documents/<path:name>")
async def delete_document(agent_id: int, name: str) -> Envelope[None]:
    """Remove an uploaded document. For admins."""
    knowledge, agent = await _open(agent_id, to_write=True)
    await knowledge.remove(agent, name)
    return envelope()


@routes.get("/search")
async def search(
    agent_id: int, query: str, limit: Annotated[int, Field(ge=1, le=MAX_RESULTS)] = RESULTS
) -> Envelope[Search]:
    """Search an agent's documents, as the agent does."""
    knowledge, agent = await _open(agent_id)
    found = await knowledge.search(agent.id, query, limit)
    data = {"results": [asdict(hit) for hit in found.hits], "notes": found.notes}
    return envelope(
        engine().config.secrets.mask_json(data), msg="ok" if found.hits else "Found nothing."
    )
