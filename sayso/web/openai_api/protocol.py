"""The requests, responses and errors of OpenAI's chat completions protocol."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field
from quart import Response, request

from sayso.runtime.core.values import Json
from sayso.web import schemas, uploads
from sayso.web.http import Body, EventStream, bare

MAX_MESSAGES = 2000
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class _OpenAIModel(Body):
    """The base class of the protocol's schemas. Fields are in snake case, and clients add more."""

    model_config = ConfigDict(alias_generator=None, extra="allow", defer_build=True)


class TextPart(_OpenAIModel):
    type: Literal["text", "refusal"]
    text: str = ""


class ImageUrl(_OpenAIModel):
    url: str = Field(description="A data URL. Other URLs are not fetched.")


class ImagePart(_OpenAIModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class FileData(_OpenAIModel):
    filename: str | None = None
    file_data: str = Field(description="A data URL, or base64.")


class FilePart(_OpenAIModel):
    type: Literal["file"]
    file: FileData


class AudioData(_OpenAIModel):
    data: str
    format: str = Field(max_length=10)


class AudioPart(_OpenAIModel):
    type: Literal["input_audio"]
    input_audio: AudioData


Part = Annotated[TextPart | ImagePart | FilePart | AudioPart, Field(discriminator="type")]


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class ChatMessage(_OpenAIModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part] | None)
    ] = Field(default_factory=list)


class StreamOptions(_OpenAIModel):
    include_usage: bool | None = None


class ResponseFormat(_OpenAIModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None


class CompletionRequest(_OpenAIModel):
    """Other fields have no effect. The response lists them in its `X-Sayso-Ignored` header."""

    model: str = Field(max_length=200, description="An agent's name.")
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    n: Literal[1] | None = None
    tool_choice: str | Json | None = Field(None, description="Only `auto` or `none`.")
    user: str | None = Field(None, description="Separates the conversations of one token.")

    @classmethod
    async def from_request(cls) -> Self:
        return await uploads.large_json(cls)


class AssistantMessage(_OpenAIModel):
    role: Literal["assistant"]
    content: str
    reasoning_content: str | None = None


class CompletionChoice(_OpenAIModel):
    index: Literal[0]
    message: AssistantMessage
    finish_reason: Literal["stop"]


class CachedTokens(_OpenAIModel):
    cached_tokens: int


class CompletionUsage(_OpenAIModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class Completion(_OpenAIModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage
    sayso: schemas.Run | None = Field(description="The run that the reply is about.")


Chunks = Annotated[
    EventStream,
    "Each event of the stream: a `chat.completion.chunk` or an `error`, and last `[DONE]`.",
]


class Model(_OpenAIModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(_OpenAIModel):
    object: Literal["list"]
    data: list[Model]


class Fault(_OpenAIModel):
    message: str
    type: str
    param: str | None
    code: str | None


class CompletionError(_OpenAIModel):
    error: Fault


def is_openai_request() -> bool:
    """Return whether the request is for OpenAI's API, even for a route that Sayso lacks.

    Such a request gets errors in OpenAI's format, so that its client can show them.
    """
    if request.path == "/chat/completions":  # The client's base URL lacks /v1.
        return True
    return request.path.startswith("/v1/") and not request.path.startswith("/v1/chatbot/")


def no_route_message() -> str:
    return (
        f"Sayso has no {request.path[:100]}. Of OpenAI's API it has chat completions and models, "
        f"at the base URL {request.host_url}v1"
    )


def fault(status: int, message: str, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def failure(status: int, message: str, code: str | None = None) -> Response:
    response = bare(fault(status, message, code), status)
    if status in (409, 502):  # OpenAI's SDKs would retry these statuses, which cannot help.
        response.headers["X-Should-Retry"] = "false"
    return response
