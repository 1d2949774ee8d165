"""What `sayso.toml` may say. `docs/settings.md` describes each key."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from sayso.config.addresses import DatabaseUrl, RedisUrl, proxy_passwords, server_passwords
from sayso.config.channels import ChannelSettings
from sayso.config.endpoints import ApiUrl, Endpoint, endpoint
from sayso.config.fields import (
    SECRET_NAME,
    AnyCase,
    Count,
    Duration,
    Existing,
    Folder,
    HeaderValue,
    Language,
    Location,
    LongDuration,
    Off,
    Secret,
    Table,
    Text,
    Url,
    Zone,
    secrets_in,
)
from sayso.config.knowledge import Knowledge
from sayso.config.mcp import McpServer, check_names
from sayso.config.providers import PROVIDERS, REGIONS, Region
from sayso.config.sources import Sources
from sayso.config.telemetry import Telemetry
from sayso.config.voice import Voice
from sayso.config.web import Web
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.values import DEFAULT_TENANT, WEB

_DEFAULTS = Limits()
HOSTED_TIMEOUT = 120
LOCAL_TIMEOUT = 600  # A CPU can read a long prompt for minutes before it writes a word.
_OWN_PARAMETERS = {"model", "messages", "input", "system", "tools", "stream"}
_CREDENTIAL = re.compile(r"(?:bearer|basic|token|key|api-?key) (\S+)", re.IGNORECASE)
_OWN_HEADERS = {"host", "content-length", "content-type", "transfer-encoding"}


class Server(Table):
    host: Text = "127.0.0.1"
    port: int = Field(18088, ge=0, le=65535)
    admin_token: Secret | None = None
    public_url: Url | None = None
    drain: Duration = 20

    @model_validator(mode="after")
    def _token_is_long_enough(self) -> Self:
        if self.admin_token and len(self.admin_token) < 8:
            raise ValueError("admin_token is too easy to guess. Give it 8 characters or more")
        return self

    def url(self, port: int | None = None) -> str:
        """Where this machine reaches the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{port or self.port}"


def _on_or_off(value: object) -> object:
    return ("on" if value else "off") if isinstance(value, bool) else value


_Effort = Literal["off", "on", "low", "medium", "high"]
Thinking = Annotated[_Effort, AnyCase, BeforeValidator(_on_or_off, _Effort | bool)]


Money = Annotated[float, Field(ge=0, le=10**9, allow_inf_nan=False)]
Allowance = Annotated[Annotated[Money, Field(gt=0)] | None, Off]
OneOrMore = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value], list[Text] | Text),
]


class PriceSettings(Table):
    input: Money
    output: Money
    cached: Money | None = None
    cache_write: Money | None = None


class ModelSettings(Table):
    provider: Annotated[Literal["openai", "anthropic", "dashscope", "embedded"], AnyCase] = "openai"
    name: Text | None = None
    base_url: ApiUrl | None = None
    api: Annotated[Literal["chat", "responses"], AnyCase] | None = None
    api_key: Secret | None = None
    headers: dict[Text, HeaderValue] = Field(default_factory=dict)
    context_tokens: Annotated[Count, Field(ge=1024)] | None = None
    timeout: Duration | None = None
    fallback: Text | None = None
    thinking: Thinking | None = None
    max_tokens: Count | None = None
    vision: bool | None = None
    price: PriceSettings | None = None
    region: Annotated[Region, AnyCase] | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _keys_fit_the_provider(self) -> Self:
        if self.region and self.provider != "dashscope":
            raise ValueError('region goes only with provider = "dashscope"')
        if self.region and self.base_url:
            raise ValueError("region and base_url both say where the server is. Keep one")
        if self.provider == "embedded" and (self.thinking or self.max_tokens):
            raise ValueError("the embedded model takes neither thinking nor max_tokens")
        if self.max_tokens and self.context_tokens and self.max_tokens >= self.context_tokens:
            raise ValueError("max_tokens leaves no room in context_tokens for a question. Lower it")
        if taken := self.parameters.keys() & _OWN_PARAMETERS:
            raise ValueError(f"parameters cannot hold {min(taken)}, which Sayso sets itself")
        if self.api and self.provider in ("anthropic", "embedded"):
            raise ValueError(f'api does not go with provider = "{self.provider}"')
        for name in self.headers:
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or name.lower() in _OWN_HEADERS:
                raise ValueError(f"headers cannot hold {name!r}")
        if self.provider != "embedded":
            self._check_pasted_operation()
        return self

    def _check_pasted_operation(self) -> None:
        operation = self.endpoint.operation
        if operation == "messages" and self.provider != "anthropic":
            raise ValueError('base_url ends in /messages, which needs provider = "anthropic"')
        if operation in ("chat/completions", "responses") and self.provider == "anthropic":
            raise ValueError(f'base_url ends in /{operation}, which needs provider = "openai"')
        if self.uses_responses:
            for name in ("reasoning", "text"):
                if not isinstance(self.parameters.get(name, {}), dict):
                    raise ValueError(f"parameters.{name} should be a table")

    @property
    def endpoint(self) -> Endpoint:
        """Where its requests go, for any provider but the embedded one."""
        if self.region:
            return endpoint(REGIONS[self.region])
        return endpoint(self.base_url or PROVIDERS[self.provider].addresses[0])

    @property
    def address(self) -> str:
        return self.endpoint.url

    @property
    def model_name(self) -> str:
        return self.name or PROVIDERS[self.provider].model

    @property
    def uses_responses(self) -> bool:
        """Whether requests go to the Responses API. OpenAI's newest models need it for tools."""
        if self.api:
            return self.api == "responses"
        place = self.endpoint
        azure_v1 = place.at_azure and place.url.endswith("/openai/v1")
        from_openai = place.at_openai or (azure_v1 and re.match(r"gpt-\d|o\d", self.model_name))
        return place.operation == "responses" or bool(from_openai and self.provider == "openai")

    @property
    def patience(self) -> float:
        """The longest silence, in seconds."""
        return self.timeout or (LOCAL_TIMEOUT if self.endpoint.is_local else HOSTED_TIMEOUT)

    @property
    def key(self) -> str:
        """The SDKs insist on a key, and would otherwise take one from the environment."""
        return self.api_key.get_secret_value() if self.api_key else "none"

    @property
    def plain_headers(self) -> dict[str, str]:
        # The SDKs replace a header of their own only if its name is spelled as they spell it.
        own = {"authorization": "Authorization", "x-api-key": "X-Api-Key"}
        given = {own.get(k.lower(), k): v.get_secret_value() for k, v in self.headers.items()}
        return (self.endpoint.key_headers(self.key) if self.api_key else {}) | given

    @property
    def secrets(self) -> list[str]:
        """Those inside other values: the token after "Bearer", and a key in the query."""
        query = endpoint(self.base_url).query if self.base_url else ()
        tokens = (_CREDENTIAL.fullmatch(v.get_secret_value()) for v in self.headers.values())
        named = [value for name, value in query if SECRET_NAME.search(name)]
        return [*named, *(token[1] for token in tokens if token)]


class Approvals(Table):
    timeout: Duration = _DEFAULTS.approval_timeout


class GuardRule(Table):
    tool: Text
    action: Annotated[Literal["allow", "ask", "deny"], AnyCase]
    match: dict[str, Text] = Field(default_factory=dict)
    approvers: list[Text] = Field(default_factory=list)
    quorum: Count = 1
    self_approval: bool = True
    notify: Text | None = None
    person: OneOrMore | None = None
    agent: OneOrMore | None = None
    channel: OneOrMore | None = None
    tenant: OneOrMore | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        extras = self.model_fields_set & {"approvers", "quorum", "self_approval", "notify"}
        if extras and self.action != "ask":
            raise ValueError(f'{min(extras)} goes only with action = "ask"')
        if self.approvers and self.quorum > len(set(self.approvers)):
            raise ValueError(f"quorum is {self.quorum}, more than its approvers. Lower it")
        return self


class Shell(Table):
    sandbox: Annotated[Literal["auto", "required", "off"], AnyCase] = "auto"
    network: bool = False
    env: dict[str, str] = Field(default_factory=dict)
    mounts: list[Existing] = Field(default_factory=list)
    tenants: list[Text] = Field(default_factory=lambda: [DEFAULT_TENANT])
    timeout: Duration = 120
    max_memory_megabytes: Count = 2048
    max_processes: Count = 256
    max_output_megabytes: Count = 64


class Files(Table):
    max_megabytes: Count = 25

    @property
    def max_bytes(self) -> int:
        return self.max_megabytes * 2**20


class Cluster(Table):
    lease: Annotated[Duration, Field(ge=1, le=600)] = 15
    connections: Annotated[int, Field(ge=1, le=200)] = 20


class Workspace(Table):
    path: Folder
    tenants: OneOrMore = Field(default_factory=lambda: [DEFAULT_TENANT])


class LimitSettings(Table):
    max_concurrent_runs: Count = _DEFAULTS.max_concurrent_runs
    max_waiting_sessions: Count = _DEFAULTS.max_waiting_sessions
    max_queued_per_session: Count = _DEFAULTS.max_queued_per_session
    max_schedules_per_user: Count = _DEFAULTS.max_schedules_per_user
    max_message_characters: Count = _DEFAULTS.max_message_characters
    max_result_characters: Annotated[Count, Field(ge=100)] = _DEFAULTS.max_result_characters
    summarize_after_results: Count = _DEFAULTS.summarize_after_results
    summarize_after_characters: Count = _DEFAULTS.summarize_after_characters
    messages_per_minute: Annotated[Count | None, Off] = _DEFAULTS.messages_per_minute
    daily_tokens_per_user: Annotated[Count | None, Off] = _DEFAULTS.daily_tokens_per_user
    daily_tokens_per_agent: Annotated[Count | None, Off] = _DEFAULTS.daily_tokens_per_agent
    daily_tokens_per_tenant: Annotated[Count | None, Off] = _DEFAULTS.daily_tokens_per_tenant
    daily_cost_per_user: Allowance = _DEFAULTS.daily_cost_per_user
    daily_cost_per_agent: Allowance = _DEFAULTS.daily_cost_per_agent
    daily_cost_per_tenant: Allowance = _DEFAULTS.daily_cost_per_tenant
    max_turns_per_session: Annotated[Count | None, Off] = None
    session_idle: Annotated[LongDuration | None, Off] = None
    retention: Annotated[LongDuration | None, Off] = None
    channel_wait: Duration = _DEFAULTS.channel_wait


class Settings(Table):
    data_dir: Location = Field(default_factory=lambda: platformdirs.user_data_path("sayso"))
    database_url: DatabaseUrl | None = None
    redis_url: RedisUrl | None = None
    timezone: Zone | None = None
    language: Language = "en"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    server: Server = Server()
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    channels: dict[str, ChannelSettings] = Field(default_factory=dict)
    approvals: Approvals = Approvals()
    guard: list[GuardRule] = Field(default_factory=list)
    shell: Shell = Shell()
    skills_dir: Location | None = None
    python_tools: list[Existing] = Field(default_factory=list)
    mcp: dict[str, McpServer] = Field(default_factory=dict)
    mcp_file: Existing | None = None
    web: Web = Web()
    files: Files = Files()
    voice: Voice = Voice()
    knowledge: Knowledge = Knowledge()
    workspaces: dict[str, Workspace] = Field(default_factory=dict)
    limits: LimitSettings = LimitSettings()
    telemetry: Telemetry = Telemetry()
    cluster: Cluster = Cluster()
    _sources: Sources = PrivateAttr(default_factory=Sources)

    @model_validator(mode="after")
    def _keep_sources(self, info: ValidationInfo) -> Self:
        self._sources = (info.context or {}).get("sources", self._sources)
        return self

    @model_validator(mode="after")
    def _names_lead_somewhere(self) -> Self:
        if "default" not in self.models:
            raise ValueError("models: one of them must be [models.default]")
        for name, model in self.models.items():
            if model.fallback and model.fallback not in self.models:
                others = ", ".join(other for other in self.models if other != name) or "none"
                raise ValueError(f"models.{name}.fallback: no such model. The others are: {others}")
        check_names(self.mcp)
        for name, bot in self.channels.items():
            # Telegram is told the address. A Bot API server of one's own takes plain HTTP too.
            scheme = "http" if bot.api_base else "https://"
            told = bot.webhook and bot.type == "telegram"
            if told and not (self.server.public_url or "").startswith(scheme):
                raise ValueError(
                    f"channels.{name}.webhook: set [server] public_url to the https address "
                    "at which Telegram can reach this gateway"
                )
            if name == WEB or not re.fullmatch(r"[\w-]{1,40}", name):
                raise ValueError(f"channels.{name}: choose a name of letters and digits, not {WEB}")
        for number, rule in enumerate(self.guard, 1):
            named = [("approvers", who, {*self.channels, WEB}) for who in rule.approvers]
            named += [("person", who, {*self.channels, WEB}) for who in rule.person or ()]
            if unknown := {*(rule.channel or ())} - {*self.channels, WEB}:
                raise ValueError(
                    f"guard[{number}].channel: there is no channel {min(unknown)!r}. "
                    f"There is: {', '.join([*self.channels, WEB])}"
                )
            named += [("notify", rule.notify, {*self.channels})] if rule.notify else []
            for key, who, channels in named:
                channel, _, rest = who.partition(":")
                if channel not in channels or not rest:
                    raise ValueError(
                        f"guard[{number}].{key}: {who!r} should be CHANNEL:ID, "
                        f"where CHANNEL is one of: {', '.join(sorted(channels))}"
                    )
                if key != "notify" and channel in self.channels:
                    self.channels[channel].check_user_id(f"guard[{number}].{key}", rest)
        return self

    @property
    def sources(self) -> Sources:
        return self._sources

    @property
    def languages(self) -> dict[str, str]:
        return {name: one.language or self.language for name, one in self.channels.items()}

    @property
    def hooked(self) -> list[str]:
        """The channels whose platform posts to us."""
        return [name for name, channel in self.channels.items() if channel.webhook]

    @property
    def database(self) -> Path:
        return self.data_dir / "sayso.db"

    @property
    def postgres(self) -> str | None:
        return self.database_url.get_secret_value() if self.database_url else None

    @property
    def policy(self) -> dict[str, Any]:
        """What says who may do what, for the audit log. It holds no secret."""
        reach = {"tenants", "trust_hints", "forward_token"}
        return self.model_dump(
            mode="json",
            exclude_defaults=True,
            include={
                "guard": True,
                "approvals": True,
                "limits": True,
                "workspaces": True,
                "channels": {"__all__": {"admins", "allow", "agent", "agents"}},
                "mcp": {"__all__": reach},
                "shell": {"sandbox", "network", "mounts", "tenants"},
                "web": {"allow_private", "tenants"},
                "python_tools": True,
            },
        )

    @property
    def secrets(self) -> list[str]:
        return [
            *secrets_in([self.server, self.models, self.web, self.voice, self.knowledge]),
            *(secret for model in self.models.values() for secret in model.secrets),
            *(secret for channel in self.channels.values() for secret in channel.secrets),
            *(secret for server in self.mcp.values() for secret in server.secrets),
            *(value for name, value in self.shell.env.items() if SECRET_NAME.search(name)),
            *proxy_passwords(value for value in self.shell.env.values() if "://" in value),
            *proxy_passwords(v for k, v in os.environ.items() if k.lower().endswith("_proxy")),
            *server_passwords(self.database_url, self.redis_url),
            *self.telemetry.secrets,
        ]
