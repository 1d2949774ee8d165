"""An agent's knowledge base. Whoever may use the agent may read it; only admins write."""

from dataclasses import asdict

from quart import Blueprint, Response, request

from sayso.runtime import agents, views
from sayso.runtime.errors import Forbidden, Invalid, NotFound
from sayso.runtime.ports.library import Document, Library
from sayso.runtime.records import Agent
from sayso.runtime.values import Json
from sayso.web.auth import caller
from sayso.web.http import AGENT_ID, answer, engine, raw_body, whole_number

routes = Blueprint("knowledge", __name__, url_prefix=f"/api/v1/agents/{AGENT_ID}/knowledge")

RESULTS, MAX_RESULTS = 10, 50


async def _opened(agent_id: int, *, to_write: bool = False) -> tuple[Library, Agent]:
    by = caller()
    agent = await engine().read(lambda tx: agents.get(tx, by, agent_id))
    if (library := engine().deps.library) is None:
        raise NotFound("This gateway keeps no knowledge.")
    if to_write and by.role != "admin":
        raise Forbidden("Only an admin can change an agent's knowledge.")
    return library, agent


def _view(library: Library, document: Document) -> Json:
    status = "embedding" if library.awaits_embedding(document) else "ready"
    return {
        "name": document.name,
        "folder": document.folder,
        "bytes": document.size,
        "passages": document.passages,
        "status": "unreadable" if document.problem else status,
        "problem": document.problem,
        "updatedAt": views.moment(document.updated_at),
    }


@routes.get("")
async def list_documents(agent_id: int) -> Response:
    library, agent = await _opened(agent_id)
    return answer([_view(library, document) for document in await library.documents(agent)])


@routes.put("/documents/<path:name>")
async def put_document(agent_id: int, name: str) -> Response:
    library, agent = await _opened(agent_id, to_write=True)
    if request.mimetype.startswith("multipart/"):
        raise Invalid("Send the file itself as the body, not a form: curl -T FILE URL.")
    # `curl --data-binary` says this of any file.
    label = "" if request.mimetype == "application/x-www-form-urlencoded" else request.mimetype
    data = await raw_body(engine().deps.limits.max_file_bytes)
    return answer(_view(library, await library.put(agent, name, data, label)))


@routes.delete("/documents/<path:name>")
async def delete_document(agent_id: int, name: str) -> Response:
    library, agent = await _opened(agent_id, to_write=True)
    await library.remove(agent, name)
    return answer()


@routes.get("/search")
async def search(agent_id: int) -> Response:
    library, agent = await _opened(agent_id)
    limit = whole_number("limit", request.args.get("limit"))
    if limit is not None and not 1 <= limit <= MAX_RESULTS:
        raise Invalid(f"limit should be 1 to {MAX_RESULTS}.")
    query = request.args.get("query", "")
    found = await library.search(agent.id, query, limit or RESULTS)
    data = {"results": [asdict(hit) for hit in found.hits], "notes": found.notes}
    return answer(
        engine().deps.secrets.mask_json(data), msg="ok" if found.hits else "Found nothing."
    )
