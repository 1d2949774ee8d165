"""Attachments: the record that is stored with a message, and the download of its bytes later."""

import asyncio
from collections.abc import Awaitable, Callable

from sayso.channels.port import ChannelError, RateLimited, Undeliverable
from sayso.runtime.core.i18n import Text, with_full_stop
from sayso.runtime.core.values import Json, fix_surrogates
from sayso.runtime.ports.services import Unfetchable

TRANSFER_SECONDS = 120  # The timeout for downloading or uploading one file.
RETRY_WAITS = (0.5, 1, 3)


class FileUnavailable(Unfetchable):
    """The URL no longer leads to the file, or the bot may not fetch it."""


def attachment(
    name: str, ref: str, size: int | None, media_type: str | None, *, voice: bool = False
) -> Json:
    """Describe a file that came with a message, without downloading it.

    `ref` is whatever the channel's `download` needs. It is stored, so it must not hold a token.
    """
    claimed = {"size": size, "mediaType": media_type, "voice": voice}
    return {"name": fix_surrogates(name), "ref": ref} | {k: v for k, v in claimed.items() if v}


def as_recording(file: Json) -> Json:
    """Mark a quoted or forwarded voice note as a mere recording, not the sender's own words."""
    return {key: value for key, value in file.items() if key != "voice"}


def megabytes(size: int) -> str:
    return f"{size / 2**20:.4g} MB"


def too_large(limit: int) -> Unfetchable:
    return Unfetchable(Text("It is too large: the limit is {limit}.", limit=megabytes(limit)))


async def download_with_retry(download: Callable[[], Awaitable[bytes]]) -> bytes:
    """Retry a download after temporary errors, within a timeout. Raises only `Unfetchable`."""
    waits = list(RETRY_WAITS)
    try:
        async with asyncio.timeout(TRANSFER_SECONDS):
            while True:
                try:
                    return await download()
                except RateLimited as limit:
                    await asyncio.sleep(limit.wait)
                except ChannelError as error:
                    if isinstance(error, Undeliverable) or not waits:
                        raise Unfetchable(with_full_stop(error)) from None
                    await asyncio.sleep(waits.pop(0))
    except TimeoutError:
        raise Unfetchable(
            Text("It did not arrive within {seconds} seconds.", seconds=TRANSFER_SECONDS)
        ) from None


async def get(
    url: str, limit: int, proxy: str | None, bearer: str | None = None
) -> tuple[bytes, str]:
    """Download at most `limit` bytes, and return them with their media type.

    aiohttp drops the bearer token at a redirect to another origin.
    """
    import aiohttp  # Imported here, so that a gateway with no channel does not load it.

    from sayso.channels.proxy import connector

    headers = {"Authorization": f"Bearer {bearer}"} if bearer else None
    try:
        async with (
            connector(proxy, url) as http_connector,
            aiohttp.request("GET", url, headers=headers, connector=http_connector) as response,
        ):
            if response.status in (401, 403, 404, 410):
                raise FileUnavailable(f"It is deleted, or closed to me (status {response.status}).")
            if response.status != 200:
                raise ChannelError(f"Its download failed with status {response.status}")
            if (response.content_length or 0) > limit:
                raise too_large(limit)
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > limit:
                    raise too_large(limit)
            return bytes(body), response.content_type
    except aiohttp.ClientError as error:  # Name only the type, as the URL may hold a token.
        raise ChannelError(f"Its download failed: {type(error).__name__}") from None
