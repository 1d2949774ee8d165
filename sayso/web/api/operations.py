"""For operators: health, and messages that could not be sent."""

import asyncio
import contextlib
import itertools
from typing import Literal

from quart import current_app

from sayso.runtime.admin import outbox
from sayso.runtime.core.encryption import SECRET_SLOT
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.records import OutboxMessage
from sayso.runtime.core.secrets import MASK
from sayso.runtime.core.values import DEFAULT_TENANT, Json, moment, new_id
from sayso.runtime.queries.lookup import MAX_LISTED
from sayso.web import openapi
from sayso.web.auth import public, read_as_caller, write_as_caller
from sayso.web.http import Answer, Bare, answer, bare, engine
from sayso.web.pagination import AfterNumber, Limit
from sayso.web.router import Routes
from sayso.web.schemas import Moment, Shape

routes = Routes("operations")

MAX_FAULTS = 20
POST_ID = "<int(max=9007199254740991):post_id>"


class Readiness(Shape):
    """Each part is `ok`, or says what is wrong."""

    store: str
    channels: dict[str, str]
    locks: str | None = None
    redis: str | None = None
    mcp: dict[str, str] | None = None
    skills: str | None = None
    python_tools: str | None = None
    faults: dict[str, str] | None = None


class Outgoing(Shape):
    id: int
    channel: str
    chat: str
    thread: str | None
    session_id: str | None
    text: str
    status: Literal["pending", "dead"]
    error: str | None
    created_at: Moment


@routes.get("/openapi.json")
async def describe_api() -> Bare[Json]:
    """Read this document."""
    if "openapi" not in current_app.extensions:
        current_app.extensions["openapi"] = await asyncio.to_thread(openapi.document, current_app)
    return bare(current_app.extensions["openapi"])


@routes.get("/healthz")
@public
async def healthz() -> Answer[None]:
    """Say that the process is up."""
    return answer()


@routes.get("/readyz")
@public
async def readyz() -> Answer[Readiness]:
    """Say whether the store works, and every channel that no other node holds. Else it is a 503."""
    gateway = engine()
    if gateway.store.problem:  # Only a write shows that it has passed, and none may come unasked.
        with contextlib.suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(0.5):  # A database that is silent must not silence this.
                await engine().write(lambda work: work.first_sight(f"probe/{new_id()}"))
    channels = gateway.node.health()
    problems = [
        gateway.store.problem,
        "shutting down" if gateway.node.dispatcher.draining else None,
    ]
    own = {
        name: problem for name, problem in channels.items() if not gateway.node.other_holder(name)
    }
    problems += [f"{name}: {problem}" for name, problem in own.items() if problem]
    parts = {
        "store": gateway.store.problem or "ok",
        "channels": {n: p or "ok" for n, p in channels.items()},
    }
    if waits := gateway.store.lock_waits:  # Only the work that needs those rows is held up.
        parts["locks"] = waits
    if redis := current_app.extensions.get("redis"):  # Without it, work only slows down.
        parts["redis"] = redis.problem or "ok"
    # Servers do not count. Why one fails may be private, so that is in /api/v1/tools.
    conditions = gateway.config.tools.conditions(DEFAULT_TENANT)
    if servers := [c for c in conditions if c.kind == "mcp"]:
        parts["mcp"] = {c.name: "not working" if c.problem else "ok" for c in servers}
    for kind, key in (("skill", "skills"), ("python", "pythonTools")):
        if faults := [bool(c.problem) for c in conditions if c.kind == kind]:
            parts[key] = f"{sum(faults)} broken; see /api/v1/tools" if any(faults) else "ok"
    if (
        faults_now := gateway.node.faults.current
    ):  # Each is local, so the node still takes requests.
        parts["faults"] = dict(itertools.islice(faults_now.items(), MAX_FAULTS))
    if any(problems):
        return answer(parts, 503, "; ".join(filter(None, problems)))
    return answer(parts)


@routes.get("/api/v1/outbox")
async def list_outbox(after: AfterNumber = 0, limit: Limit = MAX_LISTED) -> Answer[list[Outgoing]]:
    """List what waits to be sent, and what was set aside. For admins."""
    messages = await read_as_caller(outbox.unsent, after, limit)
    return answer([_view(message) for message in messages])


@routes.post(f"/api/v1/outbox/{POST_ID}/retry")
async def retry_post(post_id: int) -> Answer[None]:
    """Try again to send a message that was set aside. For admins."""
    await write_as_caller(outbox.retry, post_id)
    return answer()


@routes.delete(f"/api/v1/outbox/{POST_ID}")
async def discard_post(post_id: int) -> Answer[None]:
    """Give a message up. For admins."""
    await write_as_caller(outbox.discard, post_id)
    return answer()


def _view(post: OutboxMessage) -> Json:
    return {
        "id": post.id,
        "channel": post.address.channel,
        "chat": post.address.chat,
        "thread": post.address.thread,
        "sessionId": post.session_id,
        "text": MASK if post.slot.startswith(SECRET_SLOT) else post.text,
        "status": post.status,
        "error": post.error,
        "createdAt": moment(post.created_at),
    }
