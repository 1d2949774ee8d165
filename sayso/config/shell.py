"""The [shell] table."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sayso.config.fields import AnyCase, Count, Duration, Existing, Table, Text
from sayso.runtime.core.hosts import Host
from sayso.runtime.core.values import DEFAULT_TENANT

HostName = Annotated[Text, AfterValidator(lambda text: str(Host.parse(text)))]


class Shell(Table):
    sandbox: Annotated[Literal["auto", "required", "off"], AnyCase] = "auto"
    network: bool = False
    hosts: list[HostName] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    mounts: list[Existing] = Field(default_factory=list)
    tenants: list[Text] = Field(default_factory=lambda: [DEFAULT_TENANT])
    timeout: Duration = 600
    max_timeout: Duration = 3600
    max_memory_megabytes: Count = 2048
    max_processes: Count = 256
    max_output_megabytes: Count = 64
    max_background: Count = 8
    background_idle: Duration = 3600

    @model_validator(mode="after")
    def _check_timeouts(self) -> Self:
        if self.model_fields_set >= {"timeout", "max_timeout"} and self.timeout > self.max_timeout:
            raise ValueError("timeout must not be longer than max_timeout")
        return self

    @property
    def longest_timeout(self) -> float:
        """The most that a call may ask for. A `timeout` that is set by itself is never exceeded."""
        is_alone = "timeout" in self.model_fields_set and "max_timeout" not in self.model_fields_set
        return self.timeout if is_alone else self.max_timeout
