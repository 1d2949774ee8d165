"""Routes for operators: the OpenAPI document, health checks and the outbox."""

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
from sayso.runtime.core.values import DEFAULT_TENANT, Json, iso_time, new_id
from sayso.runtime.queries.lookup import MAX_LISTED
from sayso.web import openapi
from sayso.web.auth import public, read_as_caller, write_as_caller
from sayso.web.http import Bare, Envelope, bare, engine, envelope
from sayso.web.pagination import AfterNumber, Limit
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("operations")

MAX_FAULTS = 20
POST_ID = "<int(max=9007199254740991):post_id>"


class Readiness(Schema):
    """Each field is `ok`, or describes a problem."""

    store: str
    channels: dict[str, str]
    chats: dict[str, str] | None = None
    groups: dict[str, str] | None = None
    locks: str | None = None
    redis: str | None = None
    rocketmq: str | None = None
    settings: str | None = None
    mcp: dict[str, str] | None = None
    skills: str | None = None
    python_tools: str | None = None
    faults: dict[str, str] | None = None


class Outgoing(Schema):
    id: int
    channel: str
    chat: str
    thread: str | None
    session_id: str | None
    text: str
    status: Literal["pending", "dead"]
    error: str | None
    created_at: Timestamp


@routes.get("/openapi.json")
async def describe_api() -> Bare[Json]:
    """Read this document."""
    if "openapi" not in current_app.extensions:
        current_app.extensions["openapi"] = await asyncio.to_thread(openapi.document, current_app)
    return bare(current_app.extensions["openapi"])


@routes.get("/healthz")
@public
async def healthz() -> Envelope[None]:
    """Check that the process is up."""
    return envelope()


@routes.get("/readyz")
@public
async def readyz() -> Envelope[Readiness]:
    """Check the store and the channels that no other node holds. A problem gives a 503."""
    current_engine = engine()
    # Only a successful write clears the problem, and an idle gateway may make none.
    if current_engine.store.problem:
        with contextlib.suppress(StoreUnavailable, TimeoutError):
            # A database that does not respond must not block this check.
            async with asyncio.timeout(0.5):
                await engine().write(lambda work: work.record_first_delivery(f"probe/{new_id()}"))
    channels = current_engine.node.health()
    problems = [
        current_engine.store.problem,
        "shutting down" if current_engine.node.dispatcher.draining else None,
    ]
    local_channels = {
        name: problem
        for name, problem in channels.items()
        if not current_engine.node.other_holder(name)
    }
    problems += [f"{name}: {problem}" for name, problem in local_channels.items() if problem]
    parts = {
        "store": current_engine.store.problem or "ok",
        "channels": {n: p or "ok" for n, p in channels.items()},
    }
    if chats := current_engine.node.chat_problems():  # Still ready: the other chats work.
        parts["chats"] = chats
    # Still ready: only the rights that come from these groups are missing.
    own = current_engine.node.channels.values()
    if groups := {name: why for channel in own for name, why in channel.group_problems.items()}:
        parts["groups"] = groups
    # Still ready: the messages wait, or only one chat is affected.
    named = current_engine.node.channels.items()
    if refusals := {name: why for name, channel in named if (why := channel.sending_problem)}:
        parts["sending"] = refusals
    # Still ready: only the work that needs the locked rows waits.
    if waits := current_engine.store.lock_waits:
        parts["locks"] = waits
    # Still ready: without a broker, work only slows down.
    for broker in current_app.extensions.get("brokers", ()):
        parts[broker.name.lower()] = current_engine.config.secrets.mask(broker.problem or "ok")
    if current_engine.node.settings_problem:  # Still ready: the earlier settings are in force.
        parts["settings"] = "the last reload failed; see /api/v1/settings"
    # Still ready: tools are optional. Their errors may be private, so only /api/v1/tools has them.
    conditions = current_engine.config.tools.conditions(DEFAULT_TENANT)
    if servers := [c for c in conditions if c.kind == "mcp"]:
        parts["mcp"] = {c.name: "not working" if c.problem else "ok" for c in servers}
    for kind, key in (("skill", "skills"), ("python", "pythonTools")):
        if broken := [bool(c.problem) for c in conditions if c.kind == kind]:
            parts[key] = f"{sum(broken)} broken; see /api/v1/tools" if any(broken) else "ok"
    if faults := current_engine.node.faults.current:  # Still ready: each affects only one task.
        parts["faults"] = dict(itertools.islice(faults.items(), MAX_FAULTS))
    if any(problems):
        return envelope(parts, 503, "; ".join(filter(None, problems)))
    return envelope(parts)


@routes.get("/api/v1/outbox")
async def list_outbox(
    after: AfterNumber = 0, limit: Limit = MAX_LISTED
) -> Envelope[list[Outgoing]]:
    """List the messages that are pending or dead-lettered. For admins."""
    messages = await read_as_caller(outbox.unsent, after, limit)
    return envelope([_view(message) for message in messages])


@routes.post(f"/api/v1/outbox/{POST_ID}/retry")
async def retry_post(post_id: int) -> Envelope[None]:
    """Send a dead-lettered message again. For admins."""
    await write_as_caller(outbox.retry, post_id)
    return envelope()


@routes.delete(f"/api/v1/outbox/{POST_ID}")
async def discard_post(post_id: int) -> Envelope[None]:
    """Discard a message without sending it. For admins."""
    await write_as_caller(outbox.discard, post_id)
    return envelope()


def _view(message: OutboxMessage) -> Json:
    return {
        "id": message.id,
        "channel": message.address.channel,
        "chat": message.address.chat,
        "thread": message.address.thread,
        "sessionId": message.session_id,
        "text": MASK if message.slot.startswith(SECRET_SLOT) else message.text,
        "status": message.status,
        "error": message.error,
        "createdAt": iso_time(message.created_at),
    }
