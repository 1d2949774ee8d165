"""The tools that are there from the start."""

from collections.abc import Sequence
from zoneinfo import ZoneInfo

from sayso.adapters.tools.clock import CurrentTime
from sayso.config import Settings
from sayso.parts import extensions, files, schedules, shell, web
from sayso.runtime.ports.tool import Tool
from sayso.runtime.runs.delegation import Delegate
from sayso.runtime.tools.asking import AskUser
from sayso.runtime.tools.box import Toolbox
from sayso.runtime.tools.remembering import Forget, Remember


def toolbox(settings: Settings, own: Sequence[Tool] = ()) -> Toolbox:
    clock = CurrentTime(ZoneInfo(settings.timezone) if settings.timezone else None)
    tools = Toolbox(
        [
            *(clock, *files.tools(settings), shell.shell(settings), *web.tools(settings)),
            *(Delegate(), AskUser(), Remember(), Forget(), *schedules.tools(settings)),
        ]
    )
    extensions.install(settings, tools, own)
    return tools
