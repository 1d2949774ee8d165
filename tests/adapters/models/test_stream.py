"""A reply's events, however a server frames them."""

import asyncio
import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sayso.adapters.models import remote
from sayso.adapters.models.openai.model import OpenAIModel
from sayso.runtime.core.values import Message
from sayso.runtime.ports.model import ModelError, Request
from tests.support.asking import Heard

WORDS = 'data: {"choices": [{"delta": {"content": "a\u2028é"}}]}\n\n'.encode()
DONE = b"data: [DONE]\n\n"


@contextlib.asynccontextmanager
async def served(body, kind="text/event-stream", *, hang=False):
    """Gives a function that asks, and the clients' addresses so far."""
    peers = set()

    async def answer(http):
        peers.add(http.transport.get_extra_info("peername"))
        await (response := web.StreamResponse(headers={"Content-Type": kind})).prepare(http)
        await response.write(body)
        if hang:
            await asyncio.Event().wait()
        return response

    (app := web.Application()).router.add_post("/chat/completions", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        model = OpenAIModel("m", base_url=str(server.make_url("")), api_key="k", context_tokens=999)

        async def ask():
            return (await model.complete(Request([Message("user", "hi")]), Heard())).message.content

        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(model.close)
            yield ask, peers


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (WORDS + DONE, "text/plain; charset=latin-1"),
        ((WORDS + DONE).replace(b"\n", b"\r\n"), "text/event-stream"),
        (b": wait\n\nevent: ping\n\n" + WORDS + DONE + b"data: junk\n\n", "text/event-stream"),
        (WORDS.replace(b"[{", b"\ndata:[{") + DONE, "text/event-stream"),
    ],
)
async def test_the_framing_changes_nothing(body, kind):
    async with served(body, kind) as (ask, _):
        assert await ask() == "a\u2028é"


async def test_a_reply_ends_at_done_though_the_server_keeps_it_open():
    async with served(WORDS + DONE, hang=True) as (ask, _):
        assert await ask() == "a\u2028é"


async def test_the_connection_is_used_again(monkeypatch):
    monkeypatch.setattr(remote, "LINGER_SECONDS", 60)
    async with served(WORDS + DONE) as (ask, peers):
        assert await ask() == await ask()
        assert len(peers) == 1


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (b"event: error\ndata: out of memory\n\n", "out of memory"),
        (b"data: " + b"[" * 5000 + b"\n\n", "not a chat completion"),
        (b"data: " + b"x" * 20_000, "passed the limit"),
    ],
    ids=["error", "deep", "endless"],
)
async def test_a_bad_event_ends_the_reply_at_once(monkeypatch, body, told):
    monkeypatch.setattr(remote, "MAX_EVENT_BYTES", 10_000)
    async with served(body, hang=True) as (ask, _):
        with pytest.raises(ModelError, match=told):
            await ask()
