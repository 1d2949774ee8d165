"""The [mcp.NAME] tables."""

from sayso.config.fields import Table


class McpServer(Table):
    @property
    def secrets(self) -> list[str]:
        return []
