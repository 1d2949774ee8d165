"""The [shell] table."""

from typing import Annotated, Literal

from pydantic import Field

from sayso.config.fields import SECRET_NAME, AnyCase, Duration, Existing, Table


class Shell(Table):
    sandbox: Annotated[Literal["auto", "required", "off"], AnyCase] = "auto"
    network: bool = False
    env: dict[str, str] = Field(default_factory=dict)
    mounts: list[Existing] = Field(default_factory=list)
    timeout: Duration = 120

    @property
    def secrets(self) -> list[str]:
        return [value for name, value in self.env.items() if SECRET_NAME.search(name)]
