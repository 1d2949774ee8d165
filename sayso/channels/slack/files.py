"""Download and upload Slack files. Their bytes travel through other hosts than the Web API's."""

import logging

import aiohttp
import orjson
from yarl import URL

from sayso.channels import files
from sayso.channels.port import ChannelError
from sayso.channels.proxy import connector
from sayso.channels.slack.api import Api
from sayso.runtime.core.values import Json
from sayso.runtime.ports.services import Unfetchable

log = logging.getLogger(__name__)

HOSTS = (".slack.com", ".slack-gov.com")
NO_ACCESS = "It is deleted, or my Slack app lacks the scope files:read."


def attachments(message: Json) -> tuple[Json, ...]:
    return tuple(
        files.attachment(
            file.get("name") or file.get("title") or "file",
            _address(file) or file["id"],  # An event from a shared channel has only the id.
            file.get("size"),
            file.get("mimetype"),
            voice=file.get("subtype") == "slack_audio",
        )
        for file in message.get("files", ())
    )


def _address(file: Json) -> str:
    return str(file.get("url_private_download") or file.get("url_private") or "")


def is_slacks(url: str, api_base: str) -> bool:
    """Whether the bot token may be sent to this URL. An external file has another site's URL."""
    try:
        target, api = URL(url), URL(api_base)
    except ValueError:
        return False
    if (target.scheme, target.host, target.port) == (api.scheme, api.host, api.port):
        return True
    return target.scheme == "https" and f".{target.host}".endswith(HOSTS)


async def download(api: Api, attachment: Json, limit: int) -> bytes:
    url, size = attachment["ref"], attachment.get("size")
    if url.isalnum():
        file = (await api.call("files.info", file=url))["file"]
        url, size = _address(file), file.get("size")
    if not url:
        raise Unfetchable("Slack no longer has it.")
    if not is_slacks(url, api.client.base_url):
        raise Unfetchable("It is a link to a file outside Slack. Upload the file itself.")
    try:
        data, media_type = await files.get(url, limit, api.proxy, api.client.token)
        if media_type != "text/html" or len(data) == size:
            return data
        reason = "Slack sent its sign-in page instead. My Slack app needs the scope files:read."
    except files.FileUnavailable:
        reason = NO_ACCESS
    log.warning("A file could not be downloaded: %s", reason)
    raise Unfetchable(reason)


async def upload(api: Api, name: str, data: bytes) -> str:
    """Upload a file and return its id. Nobody sees the file until it is shared."""
    ticket = await api.call("files.getUploadURLExternal", filename=name, length=len(data))
    timeout = aiohttp.ClientTimeout(total=files.TRANSFER_SECONDS)
    try:  # The URL itself grants access, so no token is sent.
        async with (
            connector(api.proxy, url := ticket["upload_url"]) as route,
            aiohttp.request("POST", url, data=data, timeout=timeout, connector=route) as sent,
        ):
            if sent.status != 200:
                raise ChannelError(f"Slack failed at an upload: {sent.status}")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ChannelError(f"Slack could not be reached: {type(error).__name__}") from None
    return str(ticket["file_id"])


async def share(api: Api, file_id: str, name: str, chat: str, thread: str | None) -> None:
    listed = orjson.dumps([{"id": file_id, "title": name}]).decode()
    await api.call("files.completeUploadExternal", files=listed, channel_id=chat, thread_ts=thread)
