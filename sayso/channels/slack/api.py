"""Call Slack's Web API, and translate its errors into channel errors."""

import logging
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Any

import aiohttp
from slack_sdk.errors import SlackApiError
from slack_sdk.web.async_client import AsyncWebClient
from slack_sdk.web.async_slack_response import AsyncSlackResponse

from sayso.channels.caches import RateLimits
from sayso.channels.port import (
    ChannelError,
    MarkupRefused,
    MessageGone,
    Misconfigured,
    RateLimited,
    Undeliverable,
    Unreachable,
)
from sayso.channels.proxy import connector
from sayso.channels.sdk_attributes import replace_attribute
from sayso.runtime.core.values import Json

# Below this level the SDK logs whole payloads, and warns of settings that we do not use.
sdk_log = logging.getLogger("slack_bolt")
sdk_log.setLevel(logging.ERROR)
# Drop the log line for an acknowledgement on a closed socket. The lost connection is reported
# elsewhere, and Slack sends the event again.
sdk_log.addFilter(lambda line: not isinstance((line.exc_info or (0, 0))[1], ConnectionError))

CALL_SECONDS = 20
PAGE, LARGEST_PAGE = 200, 999
# These methods are sent a JSON body. The others are sent query parameters.
JSON_METHODS = {
    "chat.postMessage",
    "chat.update",
    "chat.postEphemeral",
    "assistant.threads.setStatus",
    "views.open",
    "views.update",
}

BAD_TOKEN = {
    "account_inactive",
    "invalid_auth",
    "not_allowed_token_type",
    "not_authed",
    "token_expired",
    "token_revoked",
}
BAD_MARKUP = {"invalid_blocks", "invalid_blocks_format", "msg_blocks_too_long", "msg_too_long"}
GONE = {
    "block_mismatch",  # Rich text cannot be replaced by other kinds of block.
    "cant_delete_message",
    "cant_update_message",
    "edit_window_closed",
    "message_not_found",
}
TRANSIENT = {
    "fatal_error",
    "internal_error",
    "org_login_required",
    "request_timeout",
    "service_unavailable",
    "team_added_to_org",
}


class SlackRefused(Undeliverable):
    """Slack refused a call for good. `code` is Slack's error code."""

    def __init__(self, method: str, code: str) -> None:
        super().__init__(f"Slack refused {method}: {code}")
        self.code = code


class Api:
    """One app's Web API client. It remembers rate limits, and connects on the first call."""

    def __init__(self, bot_token: str, app_token: str, base: str | None, proxy: str | None) -> None:
        self.proxy = proxy
        self._bot_token = bot_token.strip()
        self.app_token = app_token.strip()
        self._base = base.rstrip("/") + "/" if base else AsyncWebClient.BASE_URL
        self._waits = RateLimits()
        self.scopes: set[str] | None = None  # The bot token's scopes, from the last `auth.test`.

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        # Without a session of ours, the SDK would open a new connection for every call.
        return aiohttp.ClientSession(
            connector=connector(self.proxy, self._base),
            timeout=aiohttp.ClientTimeout(total=CALL_SECONDS),
        )

    @cached_property
    def client(self) -> AsyncWebClient:
        client = AsyncWebClient(
            self._bot_token,
            base_url=self._base,
            session=self._session,
            logger=sdk_log,
            retry_handlers=[],  # The default handler would repeat a post whose response was lost.
        )
        # The session applies the proxy. The SDK would choose one that ignores NO_PROXY.
        replace_attribute(client, "proxy", None)
        return client

    async def call(self, method: str, **fields: Any) -> Json:
        # A rate limit covers the posts in one conversation, or one other method in the workspace.
        with self._waits.obeyed(fields["channel"] if method == "chat.postMessage" else method):
            return await self._request(method, fields)

    async def _request(self, method: str, fields: Json) -> Json:
        fields = {key: value for key, value in fields.items() if value is not None}
        try:
            if method == "apps.connections.open":
                response = await self.client.apps_connections_open(app_token=self.app_token)
            elif method in JSON_METHODS:
                response = await self.client.api_call(method, json=fields)
            else:
                response = await self.client.api_call(method, params=fields)
        except SlackApiError as error:
            raise _translate(method, error.response) from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # Name only the error's type, because some messages quote the request's headers.
            kind = Unreachable if isinstance(error, aiohttp.ClientConnectorError) else ChannelError
            raise kind(f"Slack could not be reached: {type(error).__name__}") from None
        if not isinstance(response.data, dict):
            raise ChannelError(f"Slack's answer to {method} could not be read")
        if method == "auth.test" and (scopes := response.headers.get("x-oauth-scopes")):
            self.scopes = {scope.strip() for scope in scopes.split(",")}
        return response.data

    async def paginate(self, method: str, key: str, **fields: Any) -> AsyncIterator[Json]:
        """Yield every item under `key`, following the pagination cursor."""
        cursor = None
        while True:
            page = await self.call(method, **({"limit": PAGE, "cursor": cursor} | fields))
            for item in page[key]:
                yield item
            cursor = page.get("response_metadata", {}).get("next_cursor")
            if not cursor:
                return

    async def close(self) -> None:
        if "_session" in vars(self):  # The cached property has been used.
            await self._session.close()


def _translate(method: str, response: object) -> ChannelError:
    if not isinstance(response, AsyncSlackResponse):
        return ChannelError(f"Slack's answer to {method} could not be read")
    body = response.data if isinstance(response.data, dict) else {}
    code = body.get("error")
    if response.status_code == 429 or code in ("ratelimited", "rate_limited"):
        return RateLimited(float(response.headers.get("Retry-After", 1)))
    if response.status_code >= 500 or code is None or code in TRANSIENT:
        return ChannelError(f"Slack failed at {method}: {code or response.status_code}")
    if method == "apps.connections.open":
        return Misconfigured(
            f"Slack refused the app token ({code}): set `app_token` (SLACK_APP_TOKEN) "
            "to an xapp- token with the scope connections:write, and turn Socket Mode on"
        )
    if code in BAD_TOKEN:
        return Misconfigured(
            f"Slack refused the bot token ({code}): set `bot_token` (SLACK_BOT_TOKEN) "
            "to the xoxb- token under OAuth & Permissions"
        )
    if code in BAD_MARKUP:
        return MarkupRefused(f"Slack refused {method}: {code}")
    if code in GONE:
        return MessageGone(f"Slack refused {method}: {code}")
    if code == "missing_scope":
        return SlackRefused(method, f"add the scope {body.get('needed')} and reinstall the app")
    return SlackRefused(method, code)
