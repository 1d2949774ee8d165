"""The [web], [voice], [knowledge] and [telemetry] tables."""

import ipaddress
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sayso.config.endpoints import ApiUrl, BaseUrl
from sayso.config.fields import AnyCase, Count, Duration, Folder, Secret, Table, Text, Url
from sayso.runtime.core import diagnostics
from sayso.runtime.core.values import DEFAULT_TENANT

LOCAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SEARCH_URLS = {
    "duckduckgo": "https://html.duckduckgo.com",
    "brave": "https://api.search.brave.com",
    "tavily": "https://api.tavily.com",
}


def _parse_host_or_network(value: str) -> str:
    try:
        return str(ipaddress.ip_network(value, strict=False))
    except ValueError:
        if re.fullmatch(r"(\*\.)?([\w-]+\.)*[\w-]*[^\W\d][\w-]*", value):
            return value.lower()
    raise ValueError(
        f"{value!r} is not a host, an address or a network. Write it with no scheme or port, "
        'like "wiki.internal", "*.internal", "10.0.0.7" or "10.0.0.0/8"'
    )


SearchService = Literal["duckduckgo", "searxng", "brave", "tavily", "off"]


class Web(Table):
    allow_private: list[Annotated[Text, AfterValidator(_parse_host_or_network)]] = Field(
        default_factory=list
    )
    tenants: list[Text] = Field(default_factory=lambda: ["default"])
    max_megabytes: Count = 10
    timeout: Duration = 30
    search: Annotated[SearchService, AnyCase] = "duckduckgo"
    search_url: Url | None = None
    search_key: Secret | None = None

    @model_validator(mode="after")
    def _check_search_keys(self) -> Self:
        keyed = self.search in ("brave", "tavily")
        if keyed and not self.search_key:
            raise ValueError(f'search = "{self.search}" needs search_key')
        if self.search_key and not keyed and self.search != "off":
            raise ValueError('search_key goes only with search = "brave" or "tavily"')
        if self.search == "searxng" and not self.search_url:
            raise ValueError('search = "searxng" needs search_url, the address of your instance')
        return self

    @property
    def search_address(self) -> str:
        return self.search_url or SEARCH_URLS[self.search]


class Voice(Table):
    provider: Annotated[Literal["openai", "local"], AnyCase] | None = None
    base_url: ApiUrl | None = None
    api_key: Secret | None = None
    model: Text | None = None
    language: Annotated[Text, AnyCase] | None = None
    timeout: Duration = 300

    @field_validator("model")
    @classmethod
    def _resolve_local_model(cls, model: str, info: ValidationInfo) -> str:
        if info.data.get("provider") != "local":
            return model
        folder = Path((info.context or {}).get("folder", "."), Path(model).expanduser())
        return str(folder.resolve()) if (folder / "model.bin").exists() else model

    @model_validator(mode="after")
    def _check_provider_keys(self) -> Self:
        if self.provider == "local" and self.remote:
            raise ValueError('provider = "local" takes neither base_url nor api_key')
        if self.provider == "local" and (
            extra := diagnostics.missing_extra("voice", "faster_whisper")
        ):
            raise ValueError(f'provider = "local" needs {extra}')
        if self.model_fields_set and self.provider != "local" and not self.remote:
            raise ValueError(
                'give api_key for OpenAI, base_url for another server, or provider = "local"'
            )
        if self.language and not re.fullmatch("[a-z]{2,3}", self.language):
            raise ValueError('language should be a code such as "en" or "de"')
        return self

    @property
    def remote(self) -> bool:
        return bool(self.base_url or self.api_key)


class KnowledgeFolder(Table):
    path: Folder
    agent: Text | None = None
    tenant: Text = DEFAULT_TENANT

    @model_validator(mode="after")
    def _require_agent(self) -> Self:
        if self.tenant != DEFAULT_TENANT and not self.agent:
            raise ValueError("name the agent of that tenant which gets this folder")
        return self


class Embeddings(Table):
    model: Text = LOCAL_MODEL
    base_url: BaseUrl | None = None  # Without it, fastembed runs the model locally.
    api_key: Secret | None = None
    path: Folder | None = None
    min_similarity: float = Field(0.3, ge=-1, le=1)

    @model_validator(mode="after")
    def _check_local_or_remote(self) -> Self:
        if self.base_url and "model" not in self.model_fields_set:
            raise ValueError("name the model that the endpoint should use")
        if self.base_url and self.path:
            raise ValueError("path is for a local model, and base_url for an endpoint. Keep one")
        if self.api_key and not self.base_url:
            raise ValueError('api_key needs a base_url, such as "https://api.openai.com/v1"')
        return self


class Knowledge(Table):
    folders: dict[str, KnowledgeFolder] = Field(default_factory=dict)
    rescan: Duration = 5
    embeddings: Embeddings | None = None

    @model_validator(mode="after")
    def _check_folder_names(self) -> Self:
        for name in self.folders:
            if not re.fullmatch(r"[\w-]{1,40}", name):
                raise ValueError(f"folders.{name}: choose a name of letters and digits")
        return self


class Telemetry(Table):
    metrics_token: Annotated[Secret, Field(min_length=8)] | None = None
    traces_url: Url | None = None
    traces_headers: dict[str, SecretStr] = Field(default_factory=dict)
    service_name: Text = "sayso"
    content: bool = False

    @property
    def token(self) -> str:
        return self.metrics_token.get_secret_value() if self.metrics_token else ""

    @property
    def headers(self) -> dict[str, str]:
        return {name: value.get_secret_value() for name, value in self.traces_headers.items()}

    @property
    def secrets(self) -> list[str]:
        """The last word of each value, so that the key in `Bearer KEY` is masked by itself."""
        return [
            word for value in (self.token, *self.headers.values()) for word in value.split()[-1:]
        ]


def telemetry_from_variables(variables: Mapping[str, str]) -> dict[str, object]:
    """The [telemetry] keys that the standard OTEL_ variables supply."""

    def otlp(name: str) -> str:
        general = variables.get(f"OTEL_EXPORTER_OTLP_{name}", "")
        return variables.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", general)

    exporter = variables.get("OTEL_TRACES_EXPORTER", "").lower()
    if exporter == "none" or variables.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return {}
    url = variables.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not url and (otlp("ENDPOINT") or exporter == "otlp"):
        url = f"{otlp('ENDPOINT').rstrip('/') or 'http://localhost:4318'}/v1/traces"
    if url and otlp("PROTOCOL").lower() not in ("", "http/protobuf"):
        raise ValueError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL is {otlp('PROTOCOL')}, but Sayso sends traces as "
            "http/protobuf, usually to port 4318. Change it, or set OTEL_SDK_DISABLED=true."
        )
    pairs = (pair.partition("=") for pair in otlp("HEADERS").split(",") if "=" in pair)
    capture = variables.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return {
        "traces_url": url,
        "traces_headers": {name.strip(): unquote(value.strip()) for name, _, value in pairs},
        "service_name": variables.get("OTEL_SERVICE_NAME"),
        "content": capture.lower() in ("true", "span_only", "span_and_event"),
    }
