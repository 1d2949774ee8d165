"""The [files] and [voice] tables."""

from sayso.config.fields import Count, Table


class Files(Table):
    max_megabytes: Count = 25


class Voice(Table):
    @property
    def secrets(self) -> list[str]:
        return []
