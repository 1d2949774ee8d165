"""A strict Messages API. It signs thinking, binds it to all that came before, and keeps a cache."""

import asyncio
import base64
import hashlib
import itertools
import json
import re
from dataclasses import dataclass, field

from aiohttp import web

from tests.fakes.model import is_picture

API_KEY = "sk-ant-test-7d20c4e9b1a35f68"
CURRENT, ON_A_BUDGET, ALWAYS_THINKING = "claude-sonnet-5-6", "claude-haiku-4-5", "claude-opus-5-5"
BETWEEN_TOOLS = "claude-sonnet-5-5"
SWITCHES = {
    CURRENT: {"adaptive"},
    BETWEEN_TOOLS: {"adaptive", "between_tools"},
    ON_A_BUDGET: {"enabled", "disabled"},
    ALWAYS_THINKING: {"adaptive"},
}
FIELDS = set(
    "model max_tokens messages stream system tools tool_choice thinking output_config".split()
)
BLOCK_FIELDS = {
    "text": {"text", "cache_control"},
    "image": {"source", "cache_control"},
    "tool_use": {"id", "name", "input", "cache_control"},
    "tool_result": {"tool_use_id", "content", "is_error", "cache_control"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
}
THINKING = ("thinking", "redacted_thinking")
PING = {"type": "ping"}
LOOK_BACK = 20  # Blocks before a mark in which a cached prefix is still found.


class Refused(Exception):
    pass


@dataclass
class Answer:
    blocks: list[dict] = field(default_factory=list)
    stop: str | None = None
    then: list[dict] | None = None  # Events in place of the proper end.
    pace: float = 0


@dataclass
class Error:
    status: int
    kind: str
    text: str
    headers: dict = field(default_factory=dict)

    @property
    def body(self):
        return {"type": "error", "error": {"type": self.kind, "message": self.text}}


def text(words):
    return {"type": "text", "text": words}


def thought(words):
    return {"type": "thinking", "thinking": words}


def redacted():
    return {"type": "redacted_thinking"}


def use(tool, arguments):
    """`arguments` may be text, to be sent as it is."""
    return {"type": "tool_use", "name": tool, "input": arguments}


def blocks(request, *kinds):
    every = (block for message in request["messages"] for block in message["content"])
    return [block for block in every if block["type"] in kinds]


def pictures(request):
    """The stated type and the bytes of each, in results too."""
    inside = (b["content"] for b in blocks(request, "tool_result"))
    every = blocks(request, "image") + [b for one in inside if isinstance(one, list) for b in one]
    sources = (block["source"] for block in every if block["type"] == "image")
    return [(source["media_type"], base64.b64decode(source["data"])) for source in sources]


def _require(condition, why):
    if not condition:
        raise Refused(why)


def _hash(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _flat(request):
    """The prompt in the order in which it is read: (place, role, block)."""
    flat = [("", "tools", tool) for tool in request.get("tools", ())]
    flat += [("", "system", block) for block in request.get("system", ())]
    for i, message in enumerate(request["messages"]):
        for j, block in enumerate(message["content"]):
            flat.append((f"messages.{i}.content.{j}", message["role"], block))
    return flat


def _bare(flat):
    """Without what a signature or the cache ignores."""
    return [
        (role, {key: value for key, value in block.items() if key not in ("cache_control", "id")})
        for _, role, block in flat
    ]


def _check_settings(request):
    for name in request.keys() - FIELDS:
        raise Refused(f"{name}: Extra inputs are not permitted")
    _require(1 <= request.get("max_tokens", 0) <= 64_000, "max_tokens: it is missing or too large")
    thinking, model = request.get("thinking"), request["model"]
    if thinking and thinking["type"] not in SWITCHES[model]:
        if thinking["type"] == "adaptive":
            raise Refused("adaptive thinking is not supported on this model")
        raise Refused(f'"thinking.type.{thinking["type"]}" is not supported for this model.')
    if thinking and thinking["type"] == "enabled":
        _require(1024 <= thinking["budget_tokens"] < request["max_tokens"], "budget_tokens: bad")
    output = request.get("output_config", {})
    _require("effort" not in output or model != ON_A_BUDGET, "This model does not support effort")
    if "format" in output:
        schema = json.dumps(output["format"]["schema"])
        closed = schema.count('"type": "object"') == schema.count('"additionalProperties": false')
        _require(closed, "output_config.format.schema: additionalProperties must be false")
        _require('"minimum"' not in schema, "output_config.format.schema: minimum is unsupported")


def _check_tools(request):
    tools = request.get("tools", ())
    _require(len({tool["name"] for tool in tools}) == len(tools), "tools: names must be unique")
    _require(tools or "tool_choice" not in request, "tool_choice needs tools")
    _require(tools or not blocks(request, "tool_use"), "tool_use blocks need `tools`")
    for number, tool in enumerate(tools):
        where, schema = f"tools.{number}.custom", tool["input_schema"]
        _require(re.fullmatch(r"[\w-]{1,64}", tool["name"], re.A), f"{where}.name: bad pattern")
        _require(schema.get("type") == "object", f"{where}.input_schema.type: Field required")
        alternatives = schema.keys() & {"anyOf", "oneOf", "allOf"}
        _require(not alternatives, f"{where}.input_schema: no alternatives at the top level")
        for name in schema.get("properties", ()):
            named = re.fullmatch(r"[\w.-]{1,64}", name, re.A)
            _require(named, f"{where}.input_schema.properties: Property keys should match pattern")


def _check_messages(request):
    messages, flat = request["messages"], _flat(request)
    _require(messages and messages[0]["role"] == "user", "the first message must be the user's")
    _require(messages[-1]["role"] == "user", "This model does not support assistant prefill")
    _require(sum("cache_control" in block for *_, block in flat) <= 4, "at most 4 cache marks")
    for place, role, block in flat:
        if role != "tools":
            _require(
                block.keys() - {"type"} <= BLOCK_FIELDS[block["type"]], f"{place}: extra input"
            )
            _require(block.get("text", "x").strip(), f"{place}: text must hold non-whitespace")
            _require(block.get("content") or not block.get("is_error"), f"{place}: empty error")
    _require(all(is_picture(*one) for one in pictures(request)), "Could not process image")
    ids = [block["id"] for block in blocks(request, "tool_use")]
    _require(len(set(ids)) == len(ids), "tool_use ids must be unique")
    _require(all(re.fullmatch(r"[\w-]+", id_, re.A) for id_ in ids), "tool_use.id: bad pattern")
    asked = []
    for message in messages:
        content = message["content"]
        _require(message["role"] in ("user", "assistant") and content, "a bad or empty message")
        results = [block.get("tool_use_id", "") for block in content]
        _require(sorted(results[: len(asked)]) == sorted(asked), "a tool_use has no tool_result")
        _require(not any(results[len(asked) :]), "a tool_result follows no tool_use")
        asked = [block["id"] for block in content if block["type"] == "tool_use"]


def _check_round(request):
    """Thinking on a budget wants the round of calls under way to open with a thinking block."""
    if request.get("thinking", {}).get("type") == "enabled":
        backwards = reversed(request["messages"])
        under_way = list(
            itertools.takewhile(
                lambda m: m["role"] == "assistant" or m["content"][0]["type"] == "tool_result",
                backwards,
            )
        )
        opens = not under_way or under_way[-1]["content"][0]["type"] in THINKING
        _require(opens, "Expected `thinking` or `redacted_thinking`")


class FakeAnthropic:
    def __init__(self):
        self.requests: list[dict] = []
        self.refusals: list[str] = []
        self.script: list[Answer | Error] = []  # Used up in turn; then the answer is "fine".
        self.signed: dict[str, str] = {}  # Each signature, with a hash of what it was made for.
        self.workspace = None  # The one that the key needs to be told, if any.
        self.takes_eager = True  # Some gateways refuse eager_input_streaming.
        self._cache: set[str] = set()
        self._numbers = itertools.count()

    async def __aenter__(self):
        app = web.Application(client_max_size=2**25)
        app.router.add_post("/v1/messages", self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @property
    def settings(self):
        return {"provider": "anthropic", "name": CURRENT, "base_url": self.url, "api_key": API_KEY}

    def will(self, *content, **more):
        self.script.append(Answer(list(content), **more))

    def _check_signatures(self, request):
        flat = _flat(request)
        for number, (place, _, block) in enumerate(flat):
            if block.get("type") in THINKING:
                made_for = self.signed.get(block.get("signature") or block.get("data"))
                why = f"{place}: Invalid `signature` in `thinking` block"
                _require(made_for, why)
                bound = made_for == _hash([request["model"], _bare(flat[: number + 1])])
                _require(bound, f"{why}. The block is bound to a different conversation.")

    def _reply(self, http, request):
        key = http.headers.get("x-api-key") or http.headers.get("Authorization", "")
        if key.removeprefix("Bearer ") != API_KEY:
            return Error(401, "authentication_error", f"invalid key {key[:20]}")
        if request.get("model") not in SWITCHES:
            return Error(404, "not_found_error", f"model: {request.get('model')}")
        try:
            _require("anthropic-version" in http.headers, "anthropic-version: header is required")
            _require(
                http.headers.get("anthropic-workspace-id") == self.workspace,
                "anthropic-workspace-id is required when authenticating with this API key",
            )
            _require(
                self.takes_eager or "eager_input_streaming" not in str(request.get("tools")),
                "tools.0.custom.eager_input_streaming: Extra inputs are not permitted",
            )
            for check in (_check_settings, _check_tools, _check_messages, _check_round):
                check(request)
            self._check_signatures(request)
        except Refused as why:
            self.refusals.append(str(why))
            return Error(400, "invalid_request_error", str(why))
        return self.script.pop(0) if self.script else Answer([text("fine")])

    async def _answer(self, http):
        self.requests.append(request := await http.json())
        reply = self._reply(http, request)
        if isinstance(reply, Error):
            return web.json_response(reply.body, status=reply.status, headers=reply.headers)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(http)
            for event in self._events(request, reply):
                data = event
                if not isinstance(event, str):
                    data = f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
                await response.write(data.encode())
                await asyncio.sleep(reply.pace)
        except ConnectionError:
            pass  # A client may hang up at any time.
        return response

    def _usage(self, request):
        """Each block costs ten tokens."""
        flat = _flat(request)
        marks = [n for n, (*_, block) in enumerate(flat, 1) if "cache_control" in block]
        tried = {n for mark in marks for n in range(max(mark - LOOK_BACK, 1), mark + 1)}

        def key(length):
            """Cached messages hold only for one `tool_choice`."""
            choice = request.get("tool_choice") if flat[length - 1][0] else None
            return _hash([_bare(flat[:length]), choice])

        read = max((n for n in tried if key(n) in self._cache), default=0)
        self._cache |= set(map(key, marks))
        kept = max(marks, default=0)
        return {
            "input_tokens": 10 * (len(flat) - kept) + 3,
            "cache_creation_input_tokens": 10 * (kept - read),
            "cache_read_input_tokens": 10 * read,
            "output_tokens": 1,
        }

    def _events(self, request, answer):
        yield {"type": "message_start", "message": {"content": [], "usage": self._usage(request)}}
        yield PING
        flat = _flat(request)
        for index, block in enumerate(answer.blocks):
            block = dict(block)
            flat.append(("", "assistant", block))
            if block["type"] in THINKING:
                signature = f"signed/{next(self._numbers)}=="
                block["signature" if block["type"] == "thinking" else "data"] = signature
                self.signed[signature] = _hash([request["model"], _bare(flat)])
            start, deltas = self._in_pieces(block)
            yield {"type": "content_block_start", "index": index, "content_block": start}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        if answer.then is not None:
            yield from answer.then
            return
        calls = any(block["type"] == "tool_use" for block in answer.blocks)
        end = {"stop_reason": answer.stop or ("tool_use" if calls else "end_turn")}
        usage = {"output_tokens": 7, "input_tokens": None}
        yield {"type": "message_delta", "delta": end, "usage": usage}
        yield {"type": "message_stop"}

    def _in_pieces(self, block):
        def deltas(kind, name, whole):
            return [{"type": kind, name: whole[n : n + 4]} for n in range(0, len(whole), 4)]

        match block["type"]:
            case "text":
                return text(""), deltas("text_delta", "text", block["text"])
            case "thinking":
                words = deltas("thinking_delta", "thinking", block["thinking"])
                signature = {"type": "signature_delta", "signature": block["signature"]}
                return thought("") | {"signature": ""}, [*words, signature]
            case "tool_use":
                given = block["input"] or ""
                whole = given if isinstance(given, str) else json.dumps(given)
                start = block | {"id": f"toolu_{next(self._numbers)}", "input": {}}
                return start, deltas("input_json_delta", "partial_json", whole)
        return block, []
