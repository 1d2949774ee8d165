"""A client of the running gateway's HTTP API, for commands that go through it."""

from typing import Any, Self

import aiohttp

from sayso import datadir
from sayso.config import Settings
from sayso.runtime.errors import Refused


class Remote:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self.http = aiohttp.ClientSession(
            url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=aiohttp.ClientTimeout(connect=10),
        )

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.server.url(), datadir.admin_token(settings))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """The answer's data. Raises `Refused` with the gateway's own words."""
        try:
            async with self.http.request(method, path, json=body) as response:
                envelope = await response.json()
        except aiohttp.ClientError:
            raise Refused(f"No Sayso answers at {self.url}. Start it with `sayso serve`.") from None
        if envelope["code"] != 200:
            raise Refused(envelope["msg"])
        return envelope["data"]
