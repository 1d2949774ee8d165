"""The HTTP client of a provider's SDK. It takes its proxy from the usual variables."""

from types import ModuleType
from typing import Any
from urllib.request import getproxies_environment


def http_client(sdk: ModuleType, *, direct: bool = False) -> Any:
    """The one on aiohttp is the quicker, but it would speak HTTP to a SOCKS proxy."""
    socks = any(proxy.startswith("socks") for proxy in getproxies_environment().values())
    kind = sdk.DefaultAsyncHttpxClient if socks else sdk.DefaultAioHttpClient
    return kind(trust_env=not direct)
