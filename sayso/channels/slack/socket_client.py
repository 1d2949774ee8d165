"""slack_sdk's Socket Mode client, adapted to the channel's proxy setting and to its reconnects.

`use_proxy` relies on two attributes that slack_sdk does not document, so `pyproject.toml` caps its
version.
"""

import asyncio

import aiohttp
from slack_sdk.socket_mode.aiohttp import SocketModeClient

from sayso.channels.port import ChannelError
from sayso.channels.proxy import Tunnel, connector
from sayso.channels.sdk_attributes import replace_attribute
from sayso.channels.slack.api import Api, sdk_log

PING_SECONDS = 10


class SocketClient(SocketModeClient):
    """A client that moves to a new socket when Slack asks, but does not reconnect after a loss.

    Slack does not replay the events of a gap. A lost socket must therefore end `listen`, so that
    the gateway catches up from history.
    """

    def __init__(self, api: Api, first_url: str) -> None:
        super().__init__(
            api.app_token,
            logger=sdk_log,
            web_client=api.client,
            auto_reconnect_enabled=False,
            ping_interval=PING_SECONDS,
        )
        self.switching = asyncio.Lock()  # Held while the client moves to a new socket.
        self._first_url, self._first_url_used = first_url, False
        self._connector: aiohttp.TCPConnector | None = None

    async def use_proxy(self, setting: str | None) -> None:
        """Connect through our own connector. The SDK's supports neither NO_PROXY nor SOCKS."""
        replace_attribute(self, "proxy", None)
        await self.aiohttp_client_session.close()
        self._connector = connector(setting, self._first_url)
        session = aiohttp.ClientSession(connector=self._connector)
        replace_attribute(self, "aiohttp_client_session", session)

    @property
    def proxy_failure(self) -> ChannelError | None:
        """The proxy's latest error, which the SDK only logs."""
        return self._connector.failure if isinstance(self._connector, Tunnel) else None

    async def issue_new_wss_url(self) -> str:
        if self._first_url_used:
            return await super().issue_new_wss_url()
        self._first_url_used = True
        return self._first_url

    async def connect_to_new_endpoint(self, force: bool = False) -> None:
        async with self.switching:
            await super().connect_to_new_endpoint(force)
