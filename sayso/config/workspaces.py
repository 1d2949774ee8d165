"""The [workspaces.NAME] tables."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from sayso.config.fields import (
    SECRET_NAME,
    AnyCase,
    Count,
    Folder,
    Location,
    LongDuration,
    OneOrMore,
    Table,
    Text,
)
from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.core.workspaces import DEFAULT_KEEP_IDLE, DEFAULT_MAX_BYTES


class Workspace(Table):
    path: Folder
    mode: Annotated[Literal["shared", "copy"], AnyCase] = "shared"
    tenants: OneOrMore = Field(default_factory=lambda: [DEFAULT_TENANT])
    first_agent: bool = False
    setup: Text | None = None
    toolchains: list[Folder] = Field(default_factory=list)
    cache: Location | None = None
    env: dict[str, Text] = Field(default_factory=dict)
    max_megabytes: Count = DEFAULT_MAX_BYTES // 2**20
    keep_idle: LongDuration = DEFAULT_KEEP_IDLE

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for_copies = self.model_fields_set & {"setup", "cache", "keep_idle"}
        if for_copies and self.mode != "copy":
            raise ValueError(f'{min(for_copies)} goes only with mode = "copy"')
        if self.first_agent and DEFAULT_TENANT not in self.tenants:
            raise ValueError(f'first_agent needs "{DEFAULT_TENANT}" among the tenants')
        for name, value in self.env.items():
            if SECRET_NAME.search(name) or ("://" in value and "@" in value):
                raise ValueError(
                    f"env.{name} looks like a secret, and commands could use it without approval. "
                    "Put it in [shell] env"
                )
        return self
