"""Connects to a platform directly, or through an HTTP or SOCKS proxy."""

import ssl
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from aiohttp_socks import ProxyConnector, ProxyType
from yarl import URL

from sayso.channels.port import ChannelError, Misconfigured, Unreachable
from sayso.proxy_variables import proxy_for

# This is shorter than any call's timeout, so that the error names a silent proxy.
CONNECT_SECONDS = 8
PROXY_TYPES = {
    "http": ProxyType.HTTP,
    "https": ProxyType.HTTP,
    "socks5": ProxyType.SOCKS5,
    "socks5h": ProxyType.SOCKS5,
}


def connector(setting: str | None, target: str, **options: Any) -> aiohttp.TCPConnector:
    """Return an aiohttp connector for the URL `target`.

    `setting` is the channel's `proxy` setting. If it is not set, the environment decides.
    """
    address = setting or _from_environment(target)
    if address == "off":
        return aiohttp.TCPConnector(**options)
    try:
        return Tunnel(URL(address if "://" in address else f"http://{address}"), **options)
    except (KeyError, ValueError):
        raise Misconfigured(
            "the proxy's address is unusable: write HTTPS_PROXY, HTTP_PROXY and ALL_PROXY "
            "like http://host:3128 or socks5://host:1080"
        ) from None


def _from_environment(target: str) -> str:
    try:
        return proxy_for(URL(target)) or "off"
    except ValueError:
        return "off"  # The request itself will report the bad URL.


class Tunnel(ProxyConnector):
    """A proxy connector that fails with a `ChannelError`, which the SDKs pass on unchanged."""

    failure: ChannelError | None = None  # The latest failure, for an SDK that only logs it.

    def __init__(self, proxy: URL, **options: Any) -> None:
        if not proxy.host:
            raise ValueError("no host")
        port = proxy.port or 1080
        self._proxy_name = f"{proxy.host}:{port}"
        secure = ssl.create_default_context() if proxy.scheme == "https" else None
        kind = PROXY_TYPES[proxy.scheme]
        super().__init__(
            proxy.host, port, kind, proxy.user, proxy.password, True, secure, **options
        )

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: Any) -> Connection:
        try:
            return await super().connect(
                req, traces, aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
            )
        except Exception as error:
            reason = str(error)[:200] or type(error).__name__
            self.failure = Unreachable(
                f"{req.host} could not be reached through the proxy {self._proxy_name}: {reason}"
            )
            raise self.failure from None
