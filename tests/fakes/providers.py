"""What each chat-completions provider refuses, beyond what all of them do.

Each function takes a request, and gives the words of its refusal or None.
"""

import itertools
import json
import re

from aiohttp import web

from tests.fakes.model import API_KEY, FakeModel

STANDARD = set(
    "model messages stream stream_options tools tool_choice parallel_tool_calls response_format "
    "max_tokens max_completion_tokens temperature reasoning_effort".split()
)
GEMINI_KEYWORDS = {"type", "description", "properties", "required", "items", "enum", "nullable"}
SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}


def _functions(request):
    return [tool["function"] for tool in request.get("tools", ())]


def _asking(request):
    return [message for message in request["messages"] if message.get("tool_calls")]


def _format(request):
    return request.get("response_format", {}).get("type")


def _nodes(schema):
    yield schema
    for child in schema.get("properties", {}).values():
        yield from _nodes(child)
    if "items" in schema:
        yield from _nodes(schema["items"])


def openai(request):
    """One of its reasoning models."""
    if unknown := request.keys() - STANDARD:
        return f"Unknown parameter: '{min(unknown)}'."
    if "max_tokens" in request:
        return "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    if request.get("temperature", 1) != 1:
        return "Unsupported value: 'temperature' does not support 0 with this model."
    if "parallel_tool_calls" in request and "tools" not in request:
        return "'parallel_tool_calls' is only allowed when 'tools' are specified."
    if "tools" in request and request.get("reasoning_effort") != "none":
        return "Function tools with reasoning_effort are not supported. Set it to 'none'."
    for function in _functions(request):
        schema = function.get("parameters", {"type": "object", "properties": {}})
        if not re.fullmatch(r"[\w-]{1,64}", function["name"], re.A):
            return "Invalid 'tools[0].function.name': string does not match pattern."
        bad_top = schema.get("type") != "object" or "properties" not in schema or "anyOf" in schema
        if bad_top or any(n.get("type") == "array" and "items" not in n for n in _nodes(schema)):
            return f"Invalid schema for function '{function['name']}'."
    wanted = request.get("response_format", {}).get("json_schema", {})
    if wanted.get("strict") and wanted["schema"].get("additionalProperties") is not False:
        return "Invalid schema for response_format 'reply': 'additionalProperties' must be false."
    return None


def newest_openai(request):
    """One that calls tools only in the Responses API."""
    if request.get("reasoning_effort") == "none":
        return "Unsupported value: 'reasoning_effort' does not support 'none' with this model."
    if "tools" in request:
        return (
            "Function tools with reasoning_effort are not supported in /v1/chat/completions. "
            "Use /v1/responses or set reasoning_effort to 'none'."
        )
    return None


def dashscope(request):
    if _format(request) and request.get("enable_thinking"):
        return "<400> Json mode response is not supported when enable_thinking is true"
    if _format(request) == "json_schema":
        return "<400> InvalidParameter: response_format.type must be text or json_object"
    return None


def gemini(request):
    if unknown := request.keys() - STANDARD:
        return f'Invalid JSON payload received. Unknown name "{min(unknown)}": Cannot find field.'
    faults = []
    for number, function in enumerate(_functions(request)):
        where = f"tools[0].function_declarations[{number}].parameters"
        for node in _nodes(function["parameters"]) if "parameters" in function else ():
            faults += [
                f"Unknown name \"{key}\" at '{where}'" for key in node.keys() - GEMINI_KEYWORDS
            ]
            if not isinstance(node.get("type"), str):
                faults.append(f"{where}.type: must be specified")
            if node.get("properties") == {}:
                faults.append(f"{where}.properties: should be non-empty for OBJECT type")
    if faults:
        return "\n".join(faults)
    if any(not (m["content"] or m.get("tool_calls")) for m in request["messages"]):
        return "contents.parts must not be empty."
    for message in _asking(request):
        extra = message["tool_calls"][0].get("extra_content")
        if not extra:
            return "Function call is missing a thought_signature in functionCall parts."
        if extra != SIGNATURE and "skip_thought_signature_validator" not in str(extra):
            return "Corrupted thought signature."
    return None


def ollama(request):
    """With a model that neither thinks nor calls tools."""
    if "tools" in request:
        return "registry.ollama.ai/library/small does not support tools"
    if request.get("reasoning_effort", "none") != "none":
        return '"small" does not support thinking'
    return None


def vllm(request):
    """With Mistral's tokenizer."""
    for message in _asking(request):
        for call in message["tool_calls"]:
            if not re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]):
                return (
                    f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
                )
    if ("tool", "user") in itertools.pairwise(m["role"] for m in request["messages"]):
        return "Unexpected role 'user' after role 'tool'"
    return None


def llama_cpp(request):
    """With a template that wants strict turns."""
    roles = [message["role"] for message in request["messages"]]
    if any(a == b != "tool" for a, b in itertools.pairwise(roles)):
        return "Conversation roles must alternate user/assistant/user/assistant/..."
    if "(?=" in json.dumps(request.get("tools")):
        return "JSON schema conversion failed: Unsupported pattern syntax"
    return None


def openrouter(request):
    """In front of a model that signs its reasoning."""
    for message in _asking(request):
        for detail in message.get("reasoning_details", ()):
            if (
                detail["type"] == "reasoning.text"
                and detail.get("signature") != f"of {detail['text']}"
            ):
                return "messages.1.content.0: Invalid `signature` in `thinking` block"
    return None


def openrouter_gemini(request):
    """A signature belongs to the call whose id it names."""
    for message in _asking(request):
        signed = {detail.get("id") for detail in message.get("reasoning_details", ())}
        if not signed:
            return "Function call is missing a thought_signature in functionCall parts."
        if message["tool_calls"][0]["id"] not in signed:
            return "Thought signature is not valid."
    return None


def deepseek(request):
    """With tools, it wants the reasoning of plain answers too."""
    replies = [message for message in request["messages"] if message["role"] == "assistant"]
    if "tools" in request and not all(message.get("reasoning_content") for message in replies):
        return "The `reasoning_content` in the thinking mode must be passed back to the API."
    return None


def wants_reasoning(request):
    if any(not message.get("reasoning_content") for message in _asking(request)):
        return "thinking is enabled but reasoning_content is missing in assistant tool call message"
    return None


def minimal(request):
    """A server that validates strictly, and knows little."""
    for name in ("stream_options", "response_format", "tool_choice"):
        if name in request:
            return f"{name}: Extra inputs are not permitted"
    if any("reasoning_content" in message for message in request["messages"]):
        return "messages.2.assistant.reasoning_content: Extra inputs are not permitted"
    return None


def _error(rules, why):
    if rules is gemini:
        body = [{"error": {"code": 400, "message": why, "status": "INVALID_ARGUMENT"}}]
        return web.json_response(body, status=400)
    if rules is openrouter:
        error = {"code": 400, "message": "Provider returned error", "metadata": {"raw": why}}
        return web.json_response({"error": error}, status=400)
    status = 500 if rules is llama_cpp else 400
    return web.json_response({"error": {"message": why, "code": None}}, status=status)


class FakeProvider(FakeModel):
    """`requests` holds only those that `rules` let through."""

    def __init__(self):
        super().__init__()
        self.rules = lambda request: None
        self.refusals: list[str] = []
        self.kind = None  # Which self-hosted server's own routes it has.
        self.window = None
        self.loaded = False  # Ollama loads a model on demand.

    def _route(self, router):
        router.add_post("/v1/chat/completions", self._answer)
        router.add_post("/openai/deployments/d/chat/completions", self._answer_as_azure)
        router.add_post("/api/generate", self._load)
        for path in ("/api/ps", "/props", "/api/v0/models", "/v1/models"):
            router.add_get(path, self._describe)

    async def _load(self, http):
        self.loaded = await http.json() == {"model": "fake", "stream": False}
        return web.json_response({"done_reason": "load"})

    async def _describe(self, http):
        running = [{"name": "fake:latest", "context_length": self.window}] * self.loaded
        studio = {"id": "fake", "state": "loaded", "loaded_context_length": self.window}
        routes = {
            ("ollama", "/api/ps"): {"models": [{"name": "other", "context_length": 1}, *running]},
            ("llama.cpp", "/props"): {"default_generation_settings": {"n_ctx": self.window}},
            ("vllm", "/v1/models"): {"data": [{"id": "fake", "max_model_len": self.window}]},
            ("lm studio", "/api/v0/models"): {"data": [studio | {"max_context_length": 2**17}]},
        }
        if found := routes.get((self.kind, http.path)):
            return web.json_response(found)
        if self.kind == "lm studio":  # It answers 200 on any path.
            return web.json_response({"error": "Unexpected endpoint or method."})
        return await self._list(http) if http.path == "/v1/models" else web.Response(status=404)

    async def _answer_as_azure(self, http):
        if http.query.get("api-version") != "2024-10-21":
            return web.json_response({"error": {"message": "Resource not found"}}, status=404)
        if http.headers.get("api-key") != API_KEY:
            return web.json_response({"error": {"message": "Access denied"}}, status=401)
        return await self._answer(http)

    async def _answer(self, http):
        if why := self.rules(await http.json()):
            self.refusals.append(why)
            return _error(self.rules, why)
        return await super()._answer(http)
