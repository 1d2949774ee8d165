"""The [shell] table."""

from typing import Annotated, Literal

from pydantic import Field

from sayso.config.fields import SECRET_NAME, AnyCase, Count, Duration, Existing, Table, Text


class Shell(Table):
    sandbox: Annotated[Literal["auto", "required", "off"], AnyCase] = "auto"
    network: bool = False
    env: dict[str, str] = Field(default_factory=dict)
    mounts: list[Existing] = Field(default_factory=list)
    tenants: list[Text] = Field(default_factory=lambda: ["default"])
    timeout: Duration = 120
    max_memory_megabytes: Count = 2048
    max_processes: Count = 256
    max_output_megabytes: Count = 64

    @property
    def secrets(self) -> list[str]:
        return [value for name, value in self.env.items() if SECRET_NAME.search(name)]
