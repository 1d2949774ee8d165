"""Build the toolbox, starting with the built-in tools."""

from collections.abc import Sequence
from zoneinfo import ZoneInfo

from sayso.adapters.cron import CronCalendar
from sayso.adapters.tools import files
from sayso.adapters.tools.clock import CurrentTime
from sayso.adapters.tools.confinement import Protected
from sayso.adapters.tools.shell import Shell
from sayso.adapters.tools.shell.processes_tool import Processes
from sayso.adapters.tools.web import WebFetch, WebSearch
from sayso.config import Settings
from sayso.config.services import Web
from sayso.runtime.execution.builtin_tools import AskUser, Forget, Remember
from sayso.runtime.execution.chat_tools import PostMessage, ReadChat
from sayso.runtime.execution.delegation import Delegate
from sayso.runtime.ports.tool import Tool
from sayso.runtime.schedules.tools import CancelSchedule, ListSchedules, MakeSchedule
from sayso.runtime.tools.toolbox import BUILT_IN, Toolbox
from sayso.wiring import extensions
from sayso.wiring.guard import reading_depends_on_path
from sayso.wiring.network import credential_tools
from sayso.wiring.private_paths import private_paths, read_only_paths
from sayso.wiring.shell import build_shell, commands_for_snapshots, shell_of
from sayso.wiring.workspaces import copy_tools

_REBUILT = (BUILT_IN, extensions.SKILLS)  # The sources of `tools_from_settings`.


def toolbox(settings: Settings, own: Sequence[Tool] = ()) -> Toolbox:
    """Every tool that is known at the start. `own` are an embedding program's tools."""
    tools = tools_from_settings(settings)
    extensions.install_extensions(settings, tools, own)
    return tools


def after_take_over(running: Toolbox, rebuilt: Toolbox) -> dict[str, Tool]:
    """Return the tools that the running toolbox would have after `take_over`."""
    replaced = {tool.spec.name for source in _REBUILT for tool in running.supplied_by(source)}
    return {**rebuilt, **{name: tool for name, tool in running.items() if name not in replaced}}


def take_over(running: Toolbox, rebuilt: Toolbox) -> None:
    """Put the tools that a reload has built with `tools_from_settings` in the running toolbox."""
    shell_of(rebuilt).succeed(shell_of(running))
    for source in _REBUILT:
        running.take_from(rebuilt, source)


def tools_from_settings(settings: Settings) -> Toolbox:
    """The built-in tools and the skills, which a reload builds again."""
    shell_tool, shell_conditions = build_shell(settings)
    shell_tool.protected = protected = Protected(private_paths(settings), read_only_paths(settings))
    tools = Toolbox(
        [
            CurrentTime(ZoneInfo(settings.timezone) if settings.timezone else None),
            *files.tools(
                settings.files.max_bytes, protected, rules_vary=reading_depends_on_path(settings)
            ),
            shell_tool,
            Processes(shell_tool),
            *copy_tools(settings, protected, commands_for_snapshots(shell_tool)),
            *_web_tools(settings.web),
            *credential_tools(settings),
            *_coding_tools(settings, shell_tool),
            Delegate(),
            AskUser(),
            Remember(),
            Forget(),
            ReadChat(),
            PostMessage(),
            MakeSchedule(CronCalendar(settings.timezone)),
            ListSchedules(),
            CancelSchedule(),
        ]
    )
    tools.report(BUILT_IN, lambda: shell_conditions)
    extensions.install_skills(settings, tools)
    return tools


def _coding_tools(settings: Settings, shell: Shell) -> list[Tool]:
    if not settings.coding_agents:
        return []
    from sayso.wiring import coding_agents

    return coding_agents.tools(settings, shell)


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
