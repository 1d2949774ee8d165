"""Builds the HTTP client for a provider's SDK, using the standard proxy variables."""

from types import ModuleType
from typing import Any
from urllib.request import getproxies_environment


def http_client(sdk: ModuleType, *, direct: bool = False) -> Any:
    """Return the SDK's aiohttp client, which is faster, or its httpx client for a SOCKS proxy."""
    socks = any(proxy.startswith("socks") for proxy in getproxies_environment().values())
    kind = sdk.DefaultAsyncHttpxClient if socks else sdk.DefaultAioHttpClient
    return kind(trust_env=not direct)
