"""A strict, scripted chat-completions server.

The reply follows from the request alone, so a request repeated after a crash gets the same one.
"""

import asyncio
import base64
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import filetype
from aiohttp import web

from sayso.adapters.models.openai.dialect import TOOL_PICTURES
from sayso.runtime.admin import model_titles
from sayso.runtime.models.projection import GO_BACK

API_KEY = "sk-test-4f1c9a7b2e6d8035"


@dataclass
class Reply:
    text: str = ""
    calls: list[tuple[str, dict]] = field(default_factory=list)
    status: int = 200  # Any other is an error whose message is `text`.
    headers: dict = field(default_factory=dict)
    raw: list | None = None  # The stream's own chunks: dicts as events, bytes as they are.
    before: asyncio.Event | None = None  # Waited for before anything is sent,
    midway: asyncio.Event | None = None  # and after the first half of the text.
    cut: bool = False  # Drop the connection after the first half.
    pace: float = 0  # Seconds between chunks.
    tokens: int = 10


def call(tool, /, **arguments):
    return Reply(calls=[(tool, arguments)])


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def _parts(message, kind):
    content = message["content"]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [part[kind] for part in parts if part["type"] == kind]


def texts(request, role):
    return ["\n".join(_parts(m, "text")) for m in request["messages"] if m["role"] == role]


def asks_title(request):
    return model_titles.INSTRUCTION in texts(request, "system")


def pictures(request):
    """The stated type and the bytes of each."""
    urls = (part["url"] for m in request["messages"] for part in _parts(m, "image_url"))
    found = (url.removeprefix("data:").split(";base64,") for url in urls)
    return [(kind, base64.b64decode(data)) for kind, data in found]


def is_picture(kind, data):
    taken = ("image/png", "image/jpeg", "image/gif", "image/webp")
    return kind in taken and kind == filetype.guess_mime(data) and len(data) <= 5 * 2**20


def refusal(request):
    """Why the real API would answer 400."""
    messages = request["messages"]
    if [m["role"] == "system" for m in messages] != [True] + [False] * (len(messages) - 1):
        return "one system message must come first"
    if request.get("tools") == []:
        return "tools must not be empty"
    unanswered, used = [], set()
    for message in messages:
        if not isinstance(message["content"], str | list if message["role"] == "user" else str):
            return "content must be a string"
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return "a tool result follows no call"
            unanswered.remove(message["tool_call_id"])
            continue
        if unanswered:
            break
        for made in message.get("tool_calls", ()):
            function = made["function"]
            if made["id"] in used or not re.fullmatch(r"[\w-]{1,64}", function["name"], re.A):
                return "a call has a repeated id or an invalid name"
            if not isinstance(json.loads(function["arguments"]), dict):
                return "arguments must be a JSON object"
            used.add(made["id"])
            unanswered.append(made["id"])
    if not all(is_picture(*picture) for picture in pictures(request)):
        return "a picture is too large, or not of its stated type"
    return "a call has no result" if unanswered else None


class FakeModel:
    def __init__(self):
        self.requests: list[dict] = []
        self.violations: list[str] = []
        self.listed: list[str] = []  # What /models names.
        # Tried first on every request; None leaves it to the scripts.
        self.intercept: Callable[[dict], Reply | None] = lambda request: None
        self._scripts: dict[str, list[Reply]] = {}
        self._arrived = asyncio.Event()

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        self._route(app.router)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    def _route(self, router):
        router.add_post("/v1/chat/completions", self._answer)
        router.add_get("/v1/models", self._list)

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @property
    def settings(self):
        return {"name": "fake", "base_url": self.url, "api_key": API_KEY}

    def on(self, said, *replies):
        """Answer a message that ends in `said` with these replies: one more after each round of
        tool results, and the last for ever. A message with no script gets `echo: MESSAGE`."""
        self._scripts[said] = [Reply(r) if isinstance(r, str) else r for r in replies]

    def about(self, said):
        """The requests whose latest user message ends in this."""
        return [r for r in self.requests if texts(r, "user")[-1].endswith(said)]

    async def asked(self, said, times=1):
        async with asyncio.timeout(20):
            while len(self.about(said)) < times:
                self._arrived.clear()
                await self._arrived.wait()

    def _scripted(self, request):
        if asks_title(request):
            return Reply("A title from the model")
        shown = [m for m in request["messages"] if _parts(m, "text") != [TOOL_PICTURES]]
        messages = (request := request | {"messages": shown})["messages"]
        rounds = [
            [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
            for calls in (m.get("tool_calls") for m in messages)
            if calls
        ]
        asks = texts(request, "user")
        after_tool = messages[-1]["role"] == "tool"
        # A call that was approved late may belong to an earlier message than the last.
        for ask in reversed(asks if after_tool else asks[-1:]):
            script = self._scripts.get(ask) or self._scripts.get(
                ask.split("\n")[-1].split(": ", 1)[-1]
            )
            if script and not after_tool:
                # Sent back to an earlier message, it goes on after the calls that have results.
                resumed = ask.startswith(GO_BACK)
                return next((r for r in script if not (resumed and r.calls in rounds)), script[-1])
            for step, reply in enumerate(script or ()):
                if rounds[-1][-1] in reply.calls:
                    return script[min(step + 1, len(script) - 1)]
        return Reply(f"echo: {texts(request, messages[-1]['role'])[-1]}")

    async def _list(self, http):
        return web.json_response({"data": [{"id": name} for name in self.listed]})

    async def _answer(self, http):
        request = await http.json()
        self.requests.append(request)
        self._arrived.set()
        if why := refusal(request):
            self.violations.append(why)
            reply = Reply(why, status=400)
        elif http.headers.get("Authorization") != f"Bearer {API_KEY}":
            reply = Reply(f"Incorrect API key: {http.headers.get('Authorization')}", status=401)
        else:
            reply = self.intercept(request) or self._scripted(request)
        return await self._respond(http, reply)

    async def _respond(self, http, reply):
        if reply.before:
            await reply.before.wait()
        if reply.status != 200:
            error = {"error": {"message": reply.text, "type": "error", "code": None}}
            return web.json_response(error, status=reply.status, headers=reply.headers)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(http)
            await self._stream(http, response, reply)
        except ConnectionError:
            pass  # A client may hang up at any time.
        return response

    async def _stream(self, http, response, reply):
        async def send(chunks):
            for chunk in chunks:
                if isinstance(chunk, dict):
                    chunk = f"data: {json.dumps(chunk)}\n\n".encode()
                await response.write(chunk)
                if reply.pace:
                    await asyncio.sleep(reply.pace)

        if reply.raw is not None:
            await send(reply.raw)
            return
        words = [delta(content=word) for word in re.findall(r"\s*\S+|\s+$", reply.text)]
        await send(words[: len(words) // 2])
        if reply.cut:
            http.transport.abort()
            return
        if reply.midway:
            await reply.midway.wait()
        await send(words[len(words) // 2 :])
        for index, (tool, arguments) in enumerate(reply.calls):
            function = {"name": tool, "arguments": json.dumps(arguments)}
            await send([delta(tool_calls=[{"index": index, "id": "same", "function": function}])])
        usage = {"prompt_tokens": reply.tokens, "completion_tokens": 5}
        end = delta("tool_calls" if reply.calls else "stop")
        await send([end, {"choices": [], "usage": usage}, b"data: [DONE]\n\n"])
