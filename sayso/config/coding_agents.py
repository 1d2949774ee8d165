"""The [coding_agents.NAME] tables."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from sayso.config.fields import (
    SECRET_NAME,
    AnyCase,
    Duration,
    Existing,
    OneOrMore,
    Table,
    Text,
    secrets_in,
)
from sayso.config.models import ModelSettings
from sayso.config.registry import HostedProvider
from sayso.config.workspaces import Workspace
from sayso.runtime.core.secrets import MIN_LENGTH
from sayso.runtime.core.values import DEFAULT_TENANT

PresetName = Literal["claude", "codex"]
_SPEAKS_ANTHROPIC: dict[str, bool] = {"claude": True, "codex": False}


def _split(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


class CodingAgentSettings(Table):
    preset: Annotated[PresetName, AnyCase] | None = None
    command: (
        Annotated[list[Text], Field(min_length=1), BeforeValidator(_split, list[str] | str)] | None
    ) = None
    model: Text = "default"
    workspace: Text | None = None
    agents: OneOrMore | None = None
    tenants: OneOrMore = Field(default_factory=lambda: [DEFAULT_TENANT])
    mode: Text | None = None
    env: dict[str, Text] = Field(default_factory=dict)
    mounts: list[Existing] = Field(default_factory=list)
    timeout: Duration = 2 * 3600
    silence: Duration = 15 * 60

    @model_validator(mode="after")
    def _check_env(self) -> Self:
        for name, value in self.env.items():
            is_placeholder = value == "{key}"
            if (SECRET_NAME.search(name) and not is_placeholder and not value.isdigit()) or (
                "://" in value and "@" in value
            ):
                raise ValueError(
                    f"env.{name} looks like a secret, which a coding agent must not hold. The "
                    'proxy adds the model\'s key. If the agent insists on one, give it "{key}"'
                )
        return self

    def preset_for(self, name: str) -> str | None:
        """A table that is named after a preset has that preset."""
        return self.preset or (name if name in _SPEAKS_ANTHROPIC else None)


def secrets_of(model: ModelSettings) -> list[str]:
    """The model's key and other secrets, which a coding agent must never see."""
    return [s for s in (*secrets_in(model), *model.secrets) if len(s) >= MIN_LENGTH]


def check_coding_agents(
    tables: Mapping[str, CodingAgentSettings],
    models: Mapping[str, ModelSettings],
    workspaces: Mapping[str, Workspace],
) -> None:
    for name, table in tables.items():
        key, preset = f"coding_agents.{name}", table.preset_for(name)
        if not re.fullmatch(r"[A-Za-z][\w-]{0,39}", name, re.ASCII):
            raise ValueError(f"{key}: choose a name of up to 40 letters and digits")
        if not (preset or table.command):
            raise ValueError(f'{key}: give its command, or preset = "claude" or "codex"')
        if (model := models.get(table.model)) is None:
            raise ValueError(f"{key}.model: no such model. There is: {', '.join(models)}")
        if not isinstance(model.spec, HostedProvider):
            raise ValueError(f"{key}.model: a coding agent cannot use the {model.provider} model")
        if preset and _SPEAKS_ANTHROPIC[preset] != (model.provider == "anthropic"):
            wanted = "anthropic" if _SPEAKS_ANTHROPIC[preset] else "openai"
            raise ValueError(f'{key}.model: {preset} needs a model with provider = "{wanted}"')
        if table.workspace and table.workspace not in workspaces:
            known = ", ".join(workspaces) or "none"
            raise ValueError(f"{key}.workspace: no such workspace. There is: {known}")
        if table.workspace and table.tenants[0] not in workspaces[table.workspace].tenants:
            raise ValueError(f"{key}.workspace: the tenant {table.tenants[0]} may not use it")
        for place, text in _given_to(key, table, workspaces):
            if any(secret in text for secret in secrets_of(model)):
                raise ValueError(
                    f"{place} holds the key of models.{table.model}, which the coding agent "
                    f"{name} must not get. Leave it out, since the proxy adds it"
                )


def _given_to(
    key: str, table: CodingAgentSettings, workspaces: Mapping[str, Workspace]
) -> Iterator[tuple[str, str]]:
    """Yield each setting that a coding agent's process can read, with its place in the file."""
    yield f"{key}.command", " ".join(table.command or ())
    yield from ((f"{key}.env.{name}", value) for name, value in table.env.items())
    for title, workspace in workspaces.items():
        yield from ((f"workspaces.{title}.env.{name}", v) for name, v in workspace.env.items())
