"""A client of the running gateway's HTTP API, for the commands that need a gateway."""

import io
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
import orjson

from sayso import datadir
from sayso.config import Settings
from sayso.runtime.core.errors import Conflict, NotFound, Refused
from sayso.runtime.core.values import Json

MAX_EVENT_BYTES = 2**24
_JSON = {"Content-Type": "application/json"}
_REFUSALS: dict[int, type[Refused]] = {404: NotFound, 409: Conflict}


class ApiClient:
    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url
        self.http = aiohttp.ClientSession(
            url,
            headers={"Authorization": f"Bearer {datadir.admin_token(settings)}"},
            timeout=aiohttp.ClientTimeout(connect=10),
            # A command that waits for input would not notice that an idle connection has closed.
            connector=aiohttp.TCPConnector(force_close=True),
        )

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """Return the response's data, or raise `Refused` with the gateway's message."""
        try:
            # Pass a stream, because aiohttp warns about a large body given as bytes.
            data = None if body is None else io.BytesIO(orjson.dumps(body))
            async with self.http.request(method, path, data=data, headers=_JSON) as response:
                envelope = await response.json()
        except aiohttp.ClientError:
            raise Refused(f"No Sayso answers at {self.url}. Start it with `sayso serve`.") from None
        if envelope["code"] != 200:
            raise _REFUSALS.get(envelope["code"], Refused)(envelope["msg"])
        return envelope["data"]

    async def download(self, path: str) -> bytes:
        try:
            async with self.http.get(path) as response:
                if response.status != 200:
                    raise Refused((await response.json())["msg"])
                return await response.read()
        except aiohttp.ClientError:
            raise Refused(f"The connection to {self.url} was lost.") from None

    async def events(self, path: str, seen: int) -> AsyncGenerator[tuple[int, str, Json], None]:
        """Yield each event after `seen` as its id (0 if it has none), its type and its data."""
        headers, fields = {"Last-Event-ID": str(seen)}, {}
        try:
            async with self.http.get(path, headers=headers, read_bufsize=MAX_EVENT_BYTES) as stream:
                if stream.status != 200:
                    raise Refused((await stream.json())["msg"])
                async for line in stream.content:
                    name, _, value = line.decode().rstrip("\n").partition(": ")
                    fields[name] = value
                    if name == "data":
                        yield int(fields.pop("id", 0)), fields["event"], orjson.loads(value)
        except aiohttp.ClientError:
            raise Refused(f"The connection to {self.url} was lost. A turn outlives that.") from None
