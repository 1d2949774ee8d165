"""An agent's knowledge base. Whoever may use the agent may read it; only admins write."""

from dataclasses import asdict
from typing import Annotated, Literal

from pydantic import Field
from quart import request

from sayso.runtime.admin import agents
from sayso.runtime.core.errors import Forbidden, Invalid, NotFound
from sayso.runtime.core.records import Agent, Document
from sayso.runtime.core.values import Json, moment
from sayso.runtime.ports.knowledge import Hit, KnowledgeBases
from sayso.web.auth import caller, read_as_caller
from sayso.web.http import AGENT_ID, Answer, Bytes, answer, engine
from sayso.web.pagination import Limit
from sayso.web.router import Routes
from sayso.web.schemas import Moment, Shape

routes = Routes("knowledge", f"/api/v1/agents/{AGENT_ID}/knowledge")

RESULTS, MAX_RESULTS = 10, 50
AfterName = Annotated[str, Field(description="The name of the last document of the page before.")]


class KnownDocument(Shape):
    name: str
    folder: str | None
    bytes: int
    passages: int
    status: Literal["ready", "embedding", "unreadable"]
    problem: str | None
    updated_at: Moment


class Search(Shape):
    results: list[Hit]
    notes: list[str]


async def _opened(agent_id: int, *, to_write: bool = False) -> tuple[KnowledgeBases, Agent]:
    agent = await read_as_caller(agents.get, agent_id)
    if (library := engine().knowledge) is None:
        raise NotFound("This gateway keeps no knowledge.")
    if to_write and caller().role != "admin":
        raise Forbidden("Only an admin can change an agent's knowledge.")
    return library, agent


def _view(library: KnowledgeBases, document: Document) -> Json:
    status = "embedding" if library.awaits_embedding(document) else "ready"
    return {
        "name": document.name,
        "folder": document.folder,
        "bytes": document.size,
        "passages": document.passages,
        "status": "unreadable" if document.problem else status,
        "problem": document.problem,
        "updatedAt": moment(document.updated_at),
    }


@routes.get("")
async def list_documents(
    agent_id: int, after: AfterName = "", limit: Limit | None = None
) -> Answer[list[KnownDocument]]:
    """List an agent's documents by name."""
    library, agent = await _opened(agent_id)
    found = [document for document in await library.documents(agent) if document.name > after]
    return answer([_view(library, document) for document in found[:limit]])


@routes.put("/documents/<path:name>")
async def put_document(agent_id: int, name: str, body: Bytes) -> Answer[KnownDocument]:
    """Add a document, or replace the one of this name. For admins."""
    library, agent = await _opened(agent_id, to_write=True)
    if request.mimetype.startswith("multipart/"):
        raise Invalid("Send the file itself as the body, not a form: curl -T FILE URL.")
    # `curl --data-binary` says this of any file.
    label = "" if request.mimetype == "application/x-www-form-urlencoded" else request.mimetype
    data = await body.read(engine().config.limits.max_file_bytes)
    return answer(_view(library, await library.put(agent, name, data, label)))


@routes.delete("/documents/<path:name>")
async def delete_document(agent_id: int, name: str) -> Answer[None]:
    """Remove an uploaded document. For admins."""
    library, agent = await _opened(agent_id, to_write=True)
    await library.remove(agent, name)
    return answer()


@routes.get("/search")
async def search(
    agent_id: int, query: str, limit: Annotated[int, Field(ge=1, le=MAX_RESULTS)] = RESULTS
) -> Answer[Search]:
    """Search an agent's documents, as the agent does."""
    library, agent = await _opened(agent_id)
    found = await library.search(agent.id, query, limit)
    data = {"results": [asdict(hit) for hit in found.hits], "notes": found.notes}
    return answer(
        engine().config.secrets.mask_json(data), msg="ok" if found.hits else "Found nothing."
    )
