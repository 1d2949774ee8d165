"""`sayso doctor`'s checks of a Matrix bot. They do not sync, and so take no event and no key."""

from collections.abc import AsyncIterator

from yarl import URL

from sayso.channels.markup.matrix import link_to
from sayso.channels.matrix.client import Client, Login, path
from sayso.channels.matrix.rooms import Room
from sayso.channels.port import ChannelError, Misconfigured
from sayso.runtime.core.diagnostics import Finding

MAX_ROOMS = 20
LOG_IN = "Log the bot in again with POST /_matrix/client/v3/login, and use that access_token."


async def check(login: Login) -> AsyncIterator[Finding]:
    client = Client(login)
    try:
        async for finding in _check(client, URL(login.homeserver)):
            yield finding
    finally:
        await client.close()


async def _check(client: Client, homeserver: URL) -> AsyncIterator[Finding]:
    try:
        user, device = await client.identify()
    except Misconfigured:
        text = "The homeserver refused the token, or the token has no device."
        yield Finding("problem", text, LOG_IN, key="token")
        return
    except ChannelError as error:
        fix = (
            "Give the address that a client calls its homeserver, which may not be the one in ids."
        )
        yield Finding("problem", f"No homeserver answered: {error}.", fix, key="homeserver")
        return
    yield Finding("ok", f"The token is {user}'s, on the device {device}: {link_to(user)}")
    if homeserver.scheme == "http" and homeserver.host not in ("localhost", "127.0.0.1", "::1"):
        yield Finding("warning", "The token travels unencrypted.", "Use an https address.")
    if keys := await client.published_keys(user, device):
        # Sayso signs its keys once. A client that people use adds the account's own signature.
        if len(keys.get("signatures", {}).get(user, ())) > 1:
            text = (
                "The device is cross-signed, so it may be another client's, whose keys Sayso lacks."
            )
            yield Finding("warning", text, LOG_IN)
        else:
            yield Finding(
                "ok", "The device has encryption keys. A start checks that they are ours."
            )
    joined = (await client.call("GET", path("v3/joined_rooms")))["joined_rooms"]
    for room_id in joined[:MAX_ROOMS]:
        room = Room(room_id)
        for event in await client.call("GET", path("v3/rooms/{}/state", room_id)):
            room.update(event)
        if not room.may_write(user):
            text = f"The bot may not write in {room.name or room_id}."
            yield Finding("warning", text, "Raise its power level in that room.")
