"""The [knowledge] table."""

from sayso.config.fields import Table


class Knowledge(Table):
    @property
    def secrets(self) -> list[str]:
        return []
