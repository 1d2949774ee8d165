"""The tools that are there from the start."""

from collections.abc import Sequence
from zoneinfo import ZoneInfo

from sayso.adapters.tools import files
from sayso.adapters.tools.clock import CurrentTime
from sayso.adapters.tools.confinement import Protected
from sayso.adapters.tools.web import WebFetch, WebSearch
from sayso.config import Settings
from sayso.config.web import Web
from sayso.runtime.execution.builtin_tools import AskUser, Forget, Remember
from sayso.runtime.execution.delegation import Delegate
from sayso.runtime.ports.tool import Tool
from sayso.runtime.tools.toolbox import Toolbox
from sayso.wiring import extensions, schedules
from sayso.wiring.private_paths import private_paths, read_only_paths
from sayso.wiring.shell import shell


def toolbox(settings: Settings, own: Sequence[Tool] = ()) -> Toolbox:
    shell_tool, shell_conditions = shell(settings)
    shell_tool.protected = protected = Protected(private_paths(settings), read_only_paths(settings))
    tools = Toolbox(
        [
            CurrentTime(ZoneInfo(settings.timezone) if settings.timezone else None),
            *files.tools(settings.files.max_bytes, protected),
            shell_tool,
            *_web_tools(settings.web),
            Delegate(),
            AskUser(),
            Remember(),
            Forget(),
            *schedules.tools(settings),
        ]
    )
    tools.report(lambda: shell_conditions)
    extensions.install(settings, tools, own)
    return tools


def _web_tools(web: Web) -> list[Tool]:
    fetch = WebFetch(
        private=web.allow_private,
        tenants=web.tenants,
        max_bytes=web.max_megabytes * 2**20,
        timeout=web.timeout,
    )
    if web.search == "off":
        return [fetch]
    key = web.search_key.get_secret_value() if web.search_key else None
    return [fetch, WebSearch(web.search, web.search_address, key, web.timeout)]
