"""The [shell] table."""

from typing import Annotated, Literal

from pydantic import Field

from sayso.config.fields import AnyCase, Count, Duration, Existing, Table, Text
from sayso.runtime.core.values import DEFAULT_TENANT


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
