"""A client of the HTTP API, as tests use it."""

import asyncio
import contextlib
import inspect
import json
from dataclasses import dataclass

import aiohttp

ADMIN_TOKEN = "test-admin-token-7d20c1"
LAST = ("complete", "error", "cancel", "paused")
PATIENCE = 30


async def eventually(condition, patience=PATIENCE):
    """The first true value of a condition, which may be async."""
    pause = 0.002
    async with asyncio.timeout(patience):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(pause := min(pause * 2, 0.02))


@dataclass
class Frame:
    type: str
    data: dict
    id: int | None


def shown_text(frames):
    """What a client that obeys snapshots and deltas has on its screen."""
    text = ""
    for frame in frames:
        if frame.type in ("snapshot", "content_delta"):
            text = frame.data["content"] if frame.type == "snapshot" else text + frame.data["delta"]
    return text


def at(session, action, agent=1):
    """The path of a session's route. `session` is an id, or one of its runs."""
    name = session if isinstance(session, str) else session["sessionId"]
    return f"/v1/chatbot/{agent}/sessions/{name}/{action}"


class Stream:
    def __init__(self, response):
        self.response, self.frames = response, []

    async def until(self, *types):
        """All frames so far, read up to the next of one of these types; by default a last one."""
        fields = {}
        async with asyncio.timeout(PATIENCE):
            async for line in self.response.content:
                name, _, value = line.decode().rstrip("\n").partition(": ")
                if name:
                    fields[name] = value
                elif "data" in fields:
                    number = int(fields["id"]) if "id" in fields else None
                    self.frames.append(Frame(fields["event"], json.loads(fields["data"]), number))
                    if fields["event"] in (types or LAST):
                        return list(self.frames)
                    fields = {}
        raise AssertionError(f"the stream ended after {self.frames[-3:]}")


class Api:
    def __init__(self, http: aiohttp.ClientSession, url, token=ADMIN_TOKEN):
        self.http, self.url, self.token = http, url, token

    def request(self, method, path, body=None, *, headers=None, **options):
        token = options.pop("token", self.token)
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        return self.http.request(method, self.url + path, json=body, headers=headers, **options)

    async def ask(self, method, path, body=None, **options):
        """The envelope, whose code must be the HTTP status."""
        async with self.request(method, path, body, **options) as response:
            envelope = await response.json()
        assert envelope["code"] == response.status
        return envelope

    async def code(self, method, path, body=None, **options):
        return (await self.ask(method, path, body, **options))["code"]

    async def data(self, method, path, body=None, **options):
        envelope = await self.ask(method, path, body, **options)
        assert envelope["code"] == 200, envelope
        return envelope["data"]

    @contextlib.asynccontextmanager
    async def watch(self, path, body=None, *, after=None):
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        method = "POST" if body else "GET"
        async with self.request(
            method, path, body, headers=headers, read_bufsize=2**22
        ) as response:
            assert response.content_type == "text/event-stream", await response.text()
            yield Stream(response)

    async def frames(self, path, body=None, *, after=None):
        async with self.watch(path, body, after=after) as stream:
            return await stream.until()

    async def chat(self, content, session="new", agent=1, **more):
        """The run, once it has ended or rests."""
        return await self.data("POST", at(session, "chat", agent), {"content": content} | more)

    async def submit(self, content, session="new", agent=1, **more):
        path = at(session, "chat?stream=true&sse=async", agent)
        return await self.data("POST", path, {"content": content} | more)

    async def run(self, run):
        return await self.data("GET", f"/api/v1/runs/{run['runId']}")

    async def reaches(self, run, status):
        async def reached():
            now = await self.run(run)
            assert now["status"] == status or now["status"] not in (
                "COMPLETED",
                "FAILED",
                "CANCELLED",
            ), now
            return now if now["status"] == status else None

        return await eventually(reached)

    async def decide(self, run, choice="approve", **body):
        return await self.code("POST", f"/api/v1/approvals/{run['approvalId']}/{choice}", body)

    async def pending(self):
        return await self.data("GET", "/api/v1/approvals?status=pending")

    async def history(self, session, agent=1):
        messages = await self.data("GET", at(session, "messages", agent))
        return [(message["role"], message["content"]) for message in messages]

    async def is_ready(self):
        with contextlib.suppress(aiohttp.ClientError):
            return await self.code("GET", "/readyz", token=None) == 200
