"""A scripted model for coding agents, behind Anthropic's Messages API and OpenAI's Responses API.

It gives its replies in order, one for each request that is a step of the work.
"""

import asyncio
import itertools
import json
from collections import deque

from aiohttp import web

KEY = "sk-coding-5be1d07c93a2f648"
INPUT_TOKENS, OUTPUT_TOKENS = 1000, 50


class FakeInference:
    def __init__(self):
        self.requests, self.other_paths = [], []
        self._replies, self._ids = deque(), itertools.count(1)

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def settings(self, provider):
        name = "claude-sonnet-5-6" if provider == "anthropic" else "gpt-6.2-sol"
        known = {"price": {"input": 3, "output": 15}, "context_tokens": 200_000}
        return {"provider": provider, "name": name, "base_url": self.url, "api_key": KEY} | known

    def script(self, *replies):
        """Each is a text, a tool's name with its input, an HTTP status, or an event to wait for."""
        self._replies.extend(replies)

    @property
    def last(self):
        return json.dumps(self.turns[-1], ensure_ascii=False)

    @property
    def turns(self):
        return list(filter(_is_step, self.requests))

    async def _answer(self, request):
        is_anthropic = request.path == "/v1/messages"
        if not (is_anthropic or request.path == "/v1/responses"):
            self.other_paths.append(request.path)
            raise web.HTTPNotFound
        if (
            request.headers.get("authorization") != f"Bearer {KEY}"
            or "x-api-key" in request.headers
        ):
            raise web.HTTPUnauthorized
        self.requests.append(body := await request.json())
        is_scripted = _is_step(body) and self._replies
        reply = self._replies.popleft() if is_scripted else "Nothing more."
        if isinstance(reply, asyncio.Event):
            await reply.wait()
            reply = self._replies.popleft() if self._replies else "Nothing more."
        if isinstance(reply, int):
            error = {"type": "invalid_request_error", "message": f"Scripted error with {KEY}."}
            return web.json_response({"type": "error", "error": error}, status=reply)
        events = (_messages if is_anthropic else _responses)(reply, next(self._ids), body["model"])
        text = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
        return web.Response(text=text, content_type="text/event-stream")


def _is_step(body):
    """Not a request for a title. For its newer models, Codex puts its tools into the input."""
    has_tools = any(part.get("tools") for part in (body, *body.get("input", ())))
    return has_tools and "format" not in body.get("text", {})


def _messages(reply, number, model):
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
    if isinstance(reply, str):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}
    else:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": reply[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply[1])}
    stop = {"stop_reason": "end_turn" if isinstance(reply, str) else "tool_use"}
    return [
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}},
        {"type": "message_stop"},
    ]


def _responses(reply, number, model):
    response, item, deltas = {"id": f"resp_{number}", "model": model}, {"id": f"i_{number}"}, []
    if isinstance(reply, str):
        item |= {"type": "message", "role": "assistant"}
        deltas = [
            {"type": "response.output_item.added", "item": item | {"content": []}},
            {"type": "response.output_text.delta", "item_id": item["id"], "delta": reply},
        ]
        item |= {"content": [{"type": "output_text", "text": reply}]}
    else:
        # The newer models call Codex's tools from a script.
        script = f"text(await tools.{reply[0]}({json.dumps(reply[1])}))"
        item |= {"type": "custom_tool_call", "call_id": f"call_{number}", "name": "exec"}
        item |= {"input": script}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
    return [
        {"type": "response.created", "response": response},
        *deltas,
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response | {"usage": usage}},
    ]
