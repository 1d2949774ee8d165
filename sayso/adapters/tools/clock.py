"""The `current_time` tool."""

from datetime import UTC, datetime, tzinfo

from sayso.runtime.core import clock
from sayso.runtime.ports.tool import ToolContext
from sayso.runtime.tools.typed import Arguments, TypedTool


class CurrentTime(TypedTool[Arguments]):
    outside = False

    def __init__(self, zone: tzinfo | None = None) -> None:
        super().__init__("current_time", "The current date and time.", Arguments, read_only=True)
        self._zone = zone

    async def call(self, arguments: Arguments, context: ToolContext) -> str:
        now = datetime.fromtimestamp(clock.now(), UTC).astimezone(self._zone)
        return (
            f"{now:%A} {now.isoformat(sep=' ', timespec='seconds')} ({self._zone or now.tzname()})"
        )
