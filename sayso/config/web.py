"""The [web] table."""

from sayso.config.fields import Table


class Web(Table):
    @property
    def secrets(self) -> list[str]:
        return []
