"""The [mcp.NAME] tables, each of which describes one MCP server."""

import ipaddress
import json
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import BeforeValidator, Field, model_validator

from sayso.config.fields import (
    SECRET_NAME,
    AnyCase,
    Duration,
    Folder,
    Secret,
    Table,
    Text,
    Url,
    secrets_in,
)
from sayso.runtime.core.values import DEFAULT_TENANT

# An argument or variable of a program. A number or a boolean is converted to text.
Argument = Annotated[
    str,
    BeforeValidator(
        lambda v: json.dumps(v) if isinstance(v, int | float) else v, str | float | bool
    ),
]
_SECRET_HEADER = re.compile(f"{SECRET_NAME.pattern}|AUTH|COOKIE", re.IGNORECASE)


class OAuth(Table):
    """OAuth settings, for a service without dynamic client registration, or for fewer scopes."""

    scopes: list[Text] | None = None
    issuer: Url | None = None
    client_id: Text | None = None
    client_secret: Secret | None = None
    client_metadata_url: Url | None = None
    redirect_uri: Url | None = None

    @model_validator(mode="after")
    def _check_client(self) -> Self:
        if (self.client_id or self.client_secret) and not (self.client_id and self.issuer):
            raise ValueError("a client of your own needs both client_id and issuer")
        return self


class McpServer(Table):
    enabled: bool = True
    command: Text | None = None
    args: list[Argument] = Field(default_factory=list, repr=False)
    env: dict[str, Argument] = Field(default_factory=dict, repr=False)
    cwd: Folder = Field(Path(), validate_default=True)
    url: Url | None = Field(None, repr=False)
    transport: Annotated[Literal["http", "sse"], AnyCase] = "http"
    headers: dict[Text, Text] = Field(default_factory=dict, repr=False)
    oauth: OAuth = OAuth()
    personal: bool = False
    tools: list[Text] = Field(default_factory=lambda: ["*"])
    tenants: list[Text] = Field(default_factory=lambda: [DEFAULT_TENANT])
    trust_hints: bool = False
    forward_token: bool = False
    timeout: Duration = 60
    start_timeout: Duration = 60

    @model_validator(mode="after")
    def _check_command_or_url(self) -> Self:
        if self.enabled and bool(self.command) == bool(self.url):
            raise ValueError("give either a command that starts the server, or its url")
        own, others = "command", {"transport", "headers", "oauth", "personal"}
        if self.url:
            own, others = "url", {"args", "env", "cwd"}
        if self.enabled and (misplaced := others & self.model_fields_set):
            raise ValueError(f"{min(misplaced)} does not go with {own}")
        if self.url and not self.url.lower().startswith("http"):
            raise ValueError("url must start with http:// or https://")
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and re.fullmatch(r"[ -~]+", value)):
                raise ValueError(f"the header {name!r} holds an unusual character. Copy it again")
        return self

    @model_validator(mode="after")
    def _check_personal(self) -> Self:
        if not (self.personal and self.url):
            return self
        if self.has_credentials:
            raise ValueError(
                "personal does not go with an Authorization header, or a password in url"
            )
        if self.oauth.redirect_uri:
            raise ValueError(
                "personal does not go with oauth.redirect_uri. Sayso makes that address from "
                "[server] public_url, and `sayso doctor` prints it"
            )
        if not is_protected(self.url):
            raise ValueError(
                "a personal server's url must start with https://, unless it is on this machine"
            )
        return self

    @property
    def has_credentials(self) -> bool:
        """Whether the settings themselves give the account, so that nobody signs in."""
        return "@" in urlsplit(self.url or "").netloc or "authorization" in map(
            str.lower, self.headers
        )

    @property
    def secrets(self) -> list[str]:
        """The values with a name such as TOKEN or --api-key, and the passwords inside addresses."""
        named = [*self.env.items(), *parse_qsl(urlsplit(self.url or "").query)]
        named += [arg.partition("=")[::2] for arg in self.args]
        named += [pair for pair in pairwise(self.args) if re.fullmatch(r"--[\w-]+", pair[0])]
        found = [value for name, value in named if SECRET_NAME.search(name)]
        found += [v.split()[-1] for name, v in self.headers.items() if _SECRET_HEADER.search(name)]
        for text in (self.url or "", *self.args, *self.env.values()):
            found += re.findall(r"://[^/:@\s]*:([^/@\s]+)@", text)
            found += re.findall(r"\bBearer ([\w.~+/=-]+)", text)
        return [*found, *secrets_in(self.oauth)]


def is_protected(url: str) -> bool:
    """Whether OAuth may use this address: it is HTTPS, or it does not leave this machine."""
    return url.lower().startswith("https://") or is_on_this_machine(url)


def is_on_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_names(names: Iterable[str]) -> None:
    """Check the servers' names. With `__` in a name, one server's tool could pass for another's."""
    for name in names:
        if len(name) > 40 or not re.fullmatch(r"[a-zA-Z0-9-]+(_[a-zA-Z0-9-]+)*", name):
            raise ValueError(
                f"mcp.{name}: choose a name of up to 40 letters, digits, - and single inner _"
            )
