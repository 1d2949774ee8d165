"""Large bodies take turns in memory, and a full disk is a 503."""

import asyncio
import base64
import json

import aiohttp
import pytest

from sayso.runtime.core.values import digest
from sayso.runtime.core.workspaces import Workspaces
from sayso.web import http
from tests.fakes.model import Reply
from tests.support.api import at, eventually
from tests.support.stored import attached

MIB = 2**20


@pytest.mark.database("sqlite")
@pytest.mark.parametrize("size", [MIB + 1, 3 * MIB])
async def test_every_route_that_stores_bytes_answers_a_full_disk_with_503(world, size):
    api = await world.spawn()
    data, form = b"word " * (size // 5 + 1), aiohttp.FormData({"content": "hi"})
    form.add_field("file", data, filename="a.txt")
    url = f"data:text/plain;base64,{base64.b64encode(data).decode()}"
    part = {"type": "file", "file": {"filename": "a.txt", "file_data": url}}
    completion = {"model": "assistant", "messages": [{"role": "user", "content": [part]}]}
    chat = {"content": "hi", "attachments": attached("a.txt", data)}
    world.process.limit_file_size(MIB)
    for method, path, body, options in [
        ("POST", at("new", "chat"), chat, {}),
        ("POST", at("new", "chat"), None, {"data": form}),
        ("POST", "/v1/chat/completions", completion, {}),
        ("PUT", "/api/v1/agents/1/knowledge/documents/a.txt", None, {"data": data}),
    ]:
        async with api.request(method, path, body, **options) as response:
            assert response.status == 503, await response.text()
    assert [path for path in world.data.glob("workspaces/**/*") if path.is_file()] == []


async def test_one_large_body_is_in_memory_at_a_time_and_none_while_its_run_waits(
    world, monkeypatch
):
    monkeypatch.setattr(http, "MAX_BODY_BYTES", 1000)
    api, held, most = await world.start(), set(), []
    read, keep = http._read_up_to, Workspaces.keep

    async def reading(limit):
        data = await read(limit)
        held.add(json.loads(data)["attachments"][0]["name"])
        most.append(len(held))
        return data

    def keeping(self, folder, name, *more):
        held.discard(name)
        return keep(self, folder, name, *more)

    monkeypatch.setattr(http, "_read_up_to", reading)
    monkeypatch.setattr(Workspaces, "keep", keeping)
    world.model.on(
        f"</file-{digest('x' * 2000)[:8]}>", Reply("done", before=(go := asyncio.Event()))
    )
    files = [attached(f"{n}.txt", b"x" * 2000) for n in range(6)]
    chats = asyncio.gather(*(api.chat("hi", attachments=one) for one in files))
    await eventually(lambda: len(world.model.requests) == 6)
    go.set()
    assert ([run["content"] for run in await chats], most) == (["done"] * 6, [1] * 6)
