"""The tables and keys of `sayso.toml`. `docs/settings.md` describes each key."""

import fnmatch
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import platformdirs
from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from sayso.config.addresses import DatabaseUrl, RedisUrl, proxy_passwords, server_passwords
from sayso.config.channels import ChannelSettings
from sayso.config.coding_agents import CodingAgentSettings, check_coding_agents
from sayso.config.credentials import CredentialSettings, check_credential_names
from sayso.config.fields import (
    SECRET_NAME,
    AnyCase,
    Count,
    Duration,
    Existing,
    Language,
    Location,
    LongDuration,
    Off,
    OneOrMore,
    Origin,
    Secret,
    Table,
    Text,
    Url,
    Words,
    Zone,
    secrets_in,
)
from sayso.config.groups import check_approver, check_groups, count_people
from sayso.config.mcp import McpServer, check_names, is_protected
from sayso.config.models import ModelSettings, Money
from sayso.config.rocketmq import RocketMqSettings
from sayso.config.services import Knowledge, Telemetry, Voice, Web
from sayso.config.shell import Shell
from sayso.config.single_sign_on import SsoSettings
from sayso.config.triggers import TriggerSettings, check_triggers
from sayso.config.workspaces import Workspace
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.records import SettingKind
from sayso.runtime.core.values import ASKER, DEFAULT_TENANT, SSO, WEB
from sayso.runtime.core.workspaces import DEFAULT_MAX_BYTES

_DEFAULTS = Limits()
KINDS = get_args(SettingKind)
DOTENV_DRAFT = ".env.draft"  # Holds the answers of an unfinished `sayso init`.
COPY_SUFFIX = ".old"  # `sayso init` adds it to the name of a settings file that it replaces.


@dataclass
class Sources:
    """The files that the settings were read from, so that tools can be kept away from them.

    The paths are absolute and keep their symbolic links. They need not exist.
    """

    settings_file: Path | None = None  # None when a program gave the settings as a dict.
    env_files: list[Path] = field(default_factory=list)
    mcp_env_files: list[Path] = field(default_factory=list)  # Each is for one server only.
    named_paths: list[Path] = field(default_factory=list)  # Every path that a setting names.
    # Loads the settings as they are now. None when a program gave them as a dict.
    load_again: "Callable[[], Settings] | None" = field(default=None, compare=False)
    has_model: bool = True  # False if no file and no variable names one.


@dataclass
class FromConsole:
    """Which entries of the settings come from the console. `config/stored.py` adds them."""

    # The entries in force, by table. The console's guard rules are the last ones, in this order.
    names: dict[str, list[str]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    problems: dict[tuple[str, str], Invalid] = field(default_factory=dict)  # By table and name.


class Server(Table):
    host: Text = "127.0.0.1"
    port: int = Field(18088, ge=0, le=65535)
    admin_token: Secret | None = None
    public_url: Url | None = None
    allowed_origins: list[Origin] = Field(default_factory=list)
    model_titles: bool = True
    drain: Duration = 20

    @model_validator(mode="after")
    def _check_token_length(self) -> Self:
        if self.admin_token and len(self.admin_token) < 8:
            raise ValueError("admin_token is too easy to guess. Give it 8 characters or more")
        return self

    def url(self, port: int | None = None) -> str:
        """The URL at which a client on this machine reaches the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{port or self.port}"


Allowance = Annotated[Annotated[Money, Field(gt=0)] | None, Off]


class Approvals(Table):
    timeout: Duration = _DEFAULTS.approval_timeout


class Escalate(Table):
    after: Duration
    to: OneOrMore


class GuardRule(Table):
    tool: Text
    action: Annotated[Literal["allow", "ask", "deny"], AnyCase]
    match: dict[str, Text] = Field(default_factory=dict)
    words: Words | None = None
    contained: bool | None = None
    approvers: list[Text] = Field(default_factory=list)
    quorum: Count = 1
    self_approval: bool = True
    notify: Text | None = None
    remind: Duration | None = None
    escalate: Escalate | None = None
    person: OneOrMore | None = None
    agent: OneOrMore | None = None
    channel: OneOrMore | None = None
    chat: OneOrMore | None = None
    tenant: OneOrMore | None = None

    @model_validator(mode="after")
    def _check_words(self) -> Self:
        if self.words and self.action == "allow":
            raise ValueError("words cannot allow a command, since its other words may change it")
        if self.words and not fnmatch.fnmatchcase("shell", self.tool):
            raise ValueError('words goes only with tool = "shell"')
        return self

    @model_validator(mode="after")
    def _check_approval_keys(self) -> Self:
        extras = self.model_fields_set & {"approvers", "quorum", "self_approval", "notify"}
        extras |= self.model_fields_set & {"remind", "escalate"}
        if extras and self.action != "ask":
            raise ValueError(f'{min(extras)} goes only with action = "ask"')
        if ASKER in self.approvers and not self.self_approval:
            raise ValueError(f'the approver "{ASKER}" can match nobody if self_approval is false')
        return self


class Files(Table):
    max_megabytes: Count = 25
    max_folder_megabytes: Count = DEFAULT_MAX_BYTES // 2**20

    @property
    def max_bytes(self) -> int:
        return self.max_megabytes * 2**20


class Cluster(Table):
    lease: Annotated[Duration, Field(ge=1, le=600)] = 15
    connections: Annotated[int, Field(ge=1, le=200)] = 20


class LimitSettings(Table):
    max_concurrent_runs: Count = _DEFAULTS.max_concurrent_runs
    max_coding_agents: Count = _DEFAULTS.max_coding_agents
    max_waiting_sessions: Count = _DEFAULTS.max_waiting_sessions
    max_queued_per_session: Count = _DEFAULTS.max_queued_per_session
    max_schedules_per_user: Count = _DEFAULTS.max_schedules_per_user
    alert_runs_per_minute: Count = _DEFAULTS.alert_runs_per_minute
    max_message_characters: Count = _DEFAULTS.max_message_characters
    max_result_characters: Annotated[Count, Field(ge=100)] = _DEFAULTS.max_result_characters
    summarize_after_results: Count = _DEFAULTS.summarize_after_results
    summarize_after_characters: Count | None = _DEFAULTS.summarize_after_characters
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
    rocketmq: RocketMqSettings | None = None
    timezone: Zone | None = None
    language: Language = "en"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    server: Server = Server()
    sso: SsoSettings | None = None
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    channels: dict[str, ChannelSettings] = Field(default_factory=dict)
    groups: dict[str, OneOrMore] = Field(default_factory=dict)
    approvals: Approvals = Approvals()
    guard: list[GuardRule] = Field(default_factory=list)
    triggers: dict[str, TriggerSettings] = Field(default_factory=dict)
    shell: Shell = Shell()
    credentials: dict[str, CredentialSettings] = Field(default_factory=dict)
    skills_dir: Location | None = None
    python_tools: list[Existing] = Field(default_factory=list)
    mcp: dict[str, McpServer] = Field(default_factory=dict)
    mcp_file: Existing | None = None
    web: Web = Web()
    files: Files = Files()
    voice: Voice = Voice()
    knowledge: Knowledge = Knowledge()
    workspaces: dict[str, Workspace] = Field(default_factory=dict)
    coding_agents: dict[str, CodingAgentSettings] = Field(default_factory=dict)
    limits: LimitSettings = LimitSettings()
    telemetry: Telemetry = Telemetry()
    cluster: Cluster = Cluster()
    _sources: Sources = PrivateAttr(default_factory=Sources)
    _from_console: FromConsole = PrivateAttr(default_factory=FromConsole)

    @model_validator(mode="after")
    def _keep_sources(self, info: ValidationInfo) -> Self:
        self._sources = (info.context or {}).get("sources", self._sources)
        return self

    @model_validator(mode="after")
    def _check_on_loading(self) -> Self:
        self.check_across_tables()
        return self

    def check_across_tables(self) -> None:
        """Raise `ValueError` if one table names something that another lacks."""
        self._check_models()
        check_names(self.mcp)
        check_credential_names(self.credentials)
        check_coding_agents(self.coding_agents, self.models, self.workspaces)
        self.check_channels()
        check_triggers(self.triggers, self.channels)
        check_groups(self.groups, self.channels)
        self.check_single_sign_on()
        if len(marked := [name for name, each in self.workspaces.items() if each.first_agent]) > 1:
            raise ValueError(f"workspaces: only one of {', '.join(marked)} can have first_agent")
        for number, rule in enumerate(self.guard, 1):
            self.check_rule(number, rule)

    def check_rule(self, number: int, rule: GuardRule) -> None:
        self._check_rule(number, rule)
        self._check_approvers(f"guard[{number}]", rule)

    def _check_models(self) -> None:
        if "default" not in self.models:
            raise ValueError("models: one of them must be [models.default]")
        for name, model in self.models.items():
            if model.fallback and model.fallback not in self.models:
                others = ", ".join(other for other in self.models if other != name) or "none"
                raise ValueError(f"models.{name}.fallback: no such model. The others are: {others}")

    def check_channels(self) -> None:
        for name, channel in self.channels.items():
            if problem := channel.webhook_problem(self.server.public_url):
                raise ValueError(f"channels.{name}.webhook: {problem}")
            if name == WEB or not re.fullmatch(r"[\w-]{1,40}", name):
                raise ValueError(f"channels.{name}: choose a name of letters and digits, not {WEB}")
            if name == "group":
                raise ValueError("channels.group: choose another name, as group:NAME is a group")
            self._check_chats(name, channel)

    def check_single_sign_on(self) -> None:
        if self.sso is None:
            named = [name for name in self.named_approvers if name.startswith(f"{SSO}:")]
            if named and SSO not in self.channels:
                raise ValueError(f"{named[0]!r} names a group of single sign-on, so add [sso]")
        elif SSO in self.channels:
            raise ValueError(f"channels.{SSO}: choose another name, as {SSO}:NAME is a group")
        elif not is_protected(self.server.public_url or self.server.url()):
            raise ValueError("sso: set [server] public_url to the https address of Sayso")

    def _check_chats(self, name: str, channel: ChannelSettings) -> None:
        usable = [key for key, each in self.workspaces.items() if DEFAULT_TENANT in each.tenants]
        for chat_id, chat in channel.chats.items():
            channel.check_chat_id(f"channels.{name}.chats", chat_id)
            if chat.workspace and chat.workspace not in usable:
                raise ValueError(
                    f"channels.{name}.chats.{chat_id}.workspace: chats can use no workspace "
                    f"{chat.workspace!r}. They can use: {', '.join(usable) or 'none'}"
                )

    def _check_approvers(self, key: str, rule: GuardRule) -> None:
        """Check that a rule's approvers exist, and that its deadlines come before the timeout."""
        for name in rule.approvers:
            if name != ASKER:
                check_approver(f"{key}.approvers", name, self.groups, self.channels)
        for name in rule.escalate.to if rule.escalate else ():
            check_approver(f"{key}.escalate.to", name, self.groups, self.channels)
        count = count_people(rule.approvers, self.groups, self.channels)
        if count and rule.quorum > count:
            raise ValueError(f"{key}: quorum is {rule.quorum}, more than its approvers. Lower it")
        waits = {"remind": rule.remind, "escalate.after": rule.escalate and rule.escalate.after}
        for name, seconds in waits.items():
            if seconds and seconds >= self.approvals.timeout:
                raise ValueError(
                    f"{key}.{name}: the request would expire first. "
                    "Shorten this, or raise [approvals] timeout"
                )

    def _check_rule(self, number: int, rule: GuardRule) -> None:
        """Check that a guard rule names only channels that exist, and well-formed ids."""
        all_channels = {*self.channels, WEB}
        if unknown := set(rule.channel or ()) - all_channels:
            raise ValueError(
                f"guard[{number}].channel: there is no channel {min(unknown)!r}. "
                f"There is: {', '.join([*self.channels, WEB])}"
            )
        references = [("person", person, all_channels) for person in rule.person or ()]
        references += [("chat", chat, set(self.channels)) for chat in rule.chat or ()]
        if rule.notify:
            references.append(("notify", rule.notify, set(self.channels)))
        for key, reference, channels in references:
            channel, _, platform_id = reference.partition(":")
            if channel not in channels or not platform_id:
                raise ValueError(
                    f"guard[{number}].{key}: {reference!r} should be CHANNEL:ID, "
                    f"where CHANNEL is one of: {', '.join(sorted(channels))}"
                )
            if key == "chat" and not re.fullmatch(r"[^#\s]\S*", platform_id):
                raise ValueError(f"guard[{number}].chat: give the chat's id, which /whoami shows")
            if key not in ("notify", "chat") and channel in self.channels:
                self.channels[channel].check_user_id(f"guard[{number}].{key}", platform_id)

    @property
    def sources(self) -> Sources:
        return self._sources

    @property
    def named_approvers(self) -> list[str]:
        """Every person and group that `[groups]` or a guard rule names."""
        named = [member for members in self.groups.values() for member in members]
        for rule in self.guard:
            named += [*rule.approvers, *(rule.escalate.to if rule.escalate else ())]
        return named

    @property
    def from_console(self) -> FromConsole:
        return self._from_console

    def with_console(self, tables: dict[str, Any], from_console: FromConsole) -> Self:
        """Return a copy with other tables, which are not checked again."""
        settings = self.model_copy(update=tables)
        settings._from_console = from_console
        return settings

    @property
    def rules_in_file(self) -> int:
        """How many of the guard's rules come from the settings file. They are the first ones."""
        return len(self.guard) - len(self._from_console.names["guard"])

    def console_name(self, number: int) -> str | None:
        """The name that the guard rule with this number has in the console, if it is from there."""
        index = number - 1 - self.rules_in_file
        return self._from_console.names["guard"][index] if index >= 0 else None

    @property
    def lacks_model(self) -> bool:
        """Whether the default model is the embedded one only because nothing names another."""
        return not self._sources.has_model and "default" not in self._from_console.names["models"]

    @property
    def languages(self) -> dict[str, str]:
        return {name: channel.language or self.language for name, channel in self.channels.items()}

    @property
    def webhook_channels(self) -> list[str]:
        """The names of the channels that receive their events by webhook."""
        return [name for name, channel in self.channels.items() if channel.uses_webhook]

    @property
    def database(self) -> Path:
        return self.data_dir / "sayso.db"

    @property
    def postgres(self) -> str | None:
        return self.database_url.get_secret_value() if self.database_url else None

    @property
    def policy(self) -> dict[str, Any]:
        """The settings that decide who may do what, for the audit log. They hold no secret."""
        mcp_keys = {"tenants", "trust_hints", "forward_token"}
        of_console = {"console_rules": names} if (names := self.from_console.names["guard"]) else {}
        return of_console | self.model_dump(
            mode="json",
            exclude_defaults=True,
            include={
                "guard": True,
                "groups": True,
                "sso": set(SsoSettings.model_fields) - {"client_secret"},
                "approvals": True,
                "limits": True,
                "workspaces": True,
                "channels": {"__all__": {"admins", "allow", "agent", "agents", "chats"}},
                "mcp": {"__all__": mcp_keys},
                "shell": {"sandbox", "network", "hosts", "mounts", "tenants"},
                "credentials": {"__all__": {"url", "methods", "agents", "tenants"}},
                "coding_agents": {"__all__": {"mode", "mounts", "agents", "tenants"}},
                "web": {"allow_private", "tenants"},
                "python_tools": True,
                "triggers": {"__all__": {"chat", "bot", "person", "agent"}},
            },
        )

    @property
    def secrets(self) -> list[str]:
        """Every value in the settings that must be masked in output."""
        return [
            *secrets_in([self.server, self.models, self.web, self.voice, self.knowledge]),
            *secrets_in([self.sso, self.rocketmq and self.rocketmq.secret_key]),
            *(secret for model in self.models.values() for secret in model.secrets),
            *(secret for channel in self.channels.values() for secret in channel.secrets),
            *(secret for server in self.mcp.values() for secret in server.secrets),
            *(secret for each in self.credentials.values() for secret in each.secrets),
            *(value for name, value in self.shell.env.items() if SECRET_NAME.search(name)),
            *proxy_passwords(value for value in self.shell.env.values() if "://" in value),
            *proxy_passwords(v for k, v in os.environ.items() if k.lower().endswith("_proxy")),
            *server_passwords(self.database_url, self.redis_url),
            *self.telemetry.secrets,
        ]
