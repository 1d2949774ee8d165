"""The address of a model server, normalized from the forms that people paste from its docs."""

import functools
import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qsl, urlsplit, urlunsplit

from pydantic import AfterValidator

from sayso.config.fields import Url

OLLAMA_PORT = 11434
OPENAI_URL = "https://api.openai.com/v1"
_OPERATION = re.compile(
    r"/(chat/completions?|completions|responses|messages|models|embeddings|audio/transcriptions)$"
)
_AZURE = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_PRIVATE_NAMES = (".localhost", ".local", ".lan", ".internal", ".home.arpa", ".svc")


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str  # The base to which an operation's path is added. It has no query.
    query: tuple[tuple[str, str], ...] = ()
    # The operation that the pasted address ended in, such as "responses".
    operation: str | None = None

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def at_openai(self) -> bool:
        return f".{self.host}".endswith(".api.openai.com")

    @property
    def at_azure(self) -> bool:
        return self.host.endswith(_AZURE) or "/openai/deployments/" in self.url

    @property
    def at_ollama_port(self) -> bool:
        return urlsplit(self.url).port == OLLAMA_PORT

    @property
    def is_local(self) -> bool:
        """Whether the host is this machine or on a private network, judged without a DNS lookup."""
        try:
            return not ipaddress.ip_address(self.host).is_global
        except ValueError:
            return "." not in self.host or self.host.endswith(_PRIVATE_NAMES)

    def key_headers(self, api_key: str) -> dict[str, str]:
        """Azure's deployment addresses take a key only in this header. A JWT is a bearer token."""
        return {"api-key": api_key} if self.at_azure and not api_key.startswith("eyJ") else {}


@functools.lru_cache(maxsize=256)
def endpoint(address: str) -> Endpoint:
    """Split a pasted address into its parts, and correct the base path of well-known hosts."""
    parts = urlsplit(address.strip())
    host, path = parts.hostname or "", re.sub("/+", "/", parts.path).rstrip("/")
    operation = None
    if found := _OPERATION.search(path):
        path, operation = path[: found.start()], found[1]
    path = re.sub(r"(/v1)+$", "/v1", path)
    is_ollama_api = path in ("/api/chat", "/api/generate")  # Its compatible API is at /v1.
    if is_ollama_api or (host == "api.openai.com" and not path):
        path = "/v1"
    elif host == "openrouter.ai" and path in ("", "/v1"):
        path = "/api/v1"
    elif host.endswith(".aliyuncs.com") and path in ("", "/api/v1"):
        path = "/compatible-mode/v1"
    elif host.endswith(_AZURE) and path in ("", "/openai"):  # The v1 API needs no api-version.
        return Endpoint(f"{parts.scheme}://{parts.netloc}/openai/v1", (), operation)
    url = urlunsplit((parts.scheme, parts.netloc, path, "", ""))
    return Endpoint(url, tuple(parse_qsl(parts.query, keep_blank_values=True)), operation)


def _check_api_url(address: str) -> str:
    if not address.lower().startswith(("http://", "https://")):
        raise ValueError("it must start with http:// or https://")
    if re.search(r"[\s\"<>{}\u200b]", address):
        raise ValueError("it holds a space, a quote or a placeholder. Copy the address again")
    return address


ApiUrl = Annotated[Url, AfterValidator(_check_api_url)]
# For a client that takes only a base URL. An address with a query is left unchanged.
BaseUrl = Annotated[ApiUrl, AfterValidator(lambda url: url if "?" in url else endpoint(url).url)]
