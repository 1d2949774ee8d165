"""Routes for what only the caller may see: their connections, and their private messages."""

from pydantic import Field

from sayso.runtime.approvals import private_messages
from sayso.runtime.core.values import iso_time
from sayso.runtime.runs import connections
from sayso.web.auth import read_as_caller, write_as_caller
from sayso.web.http import Envelope, engine, envelope
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("account", "/api/v1")


class Connection(Schema):
    service: str
    host: str
    connected_at: Timestamp | None
    link: str | None = Field(description="The Connect link, while a run waits for the sign-in.")


class PrivateMessage(Schema):
    id: str
    text: str
    created_at: Timestamp


@routes.get("/connections")
async def list_connections() -> Envelope[list[Connection]]:
    """List the services at which the caller can connect their own account."""
    return envelope(
        [
            {"service": found.service, "host": found.host, "link": found.link}
            | {"connectedAt": iso_time(found.connected_at) if found.connected_at else None}
            for found in await read_as_caller(connections.list_for, engine().config)
        ]
    )


@routes.delete("/connections/<service>")
async def end_connection(service: str) -> Envelope[None]:
    """Delete the caller's tokens for a service, and ask the service to revoke them."""
    await write_as_caller(connections.end, service)
    return envelope()


@routes.get("/private-messages")
async def list_private_messages() -> Envelope[list[PrivateMessage]]:
    """List the messages that tools have sent to the caller alone, newest first."""
    return envelope(await read_as_caller(private_messages.kept_for, engine().config.cipher))


@routes.delete("/private-messages/<message_id>")
async def delete_private_message(message_id: str) -> Envelope[None]:
    """Delete one of the caller's private messages."""
    await write_as_caller(private_messages.delete, message_id)
    return envelope()
