"""The [telemetry] table, and the standard OTEL_ variables that stand in for its keys."""

from collections.abc import Mapping
from typing import Annotated
from urllib.parse import unquote

from pydantic import Field, SecretStr

from sayso.config.fields import Secret, Table, Text, Url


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
        """Of `Bearer KEY`, the key."""
        return [
            word for value in (self.token, *self.headers.values()) for word in value.split()[-1:]
        ]


def from_variables(variables: Mapping[str, str]) -> dict[str, object]:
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
