"""Build the toolbox, starting with the built-in tools."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from zoneinfo import ZoneInfo

from sayso.adapters.cron import CronCalendar
from sayso.adapters.tools import files
from sayso.adapters.tools.clock import CurrentTime
from sayso.adapters.tools.confinement import Protected
from sayso.adapters.tools.sandbox.selftest import NoSandbox, working_back_end
from sayso.adapters.tools.sandbox.usage import Caps
from sayso.adapters.tools.shell import Shell
from sayso.adapters.tools.web import WebFetch, WebSearch
from sayso.config import Settings
from sayso.config.services import Web
from sayso.datadir import CannotStart
from sayso.runtime.execution.builtin_tools import AskUser, Forget, Remember
from sayso.runtime.execution.delegation import Delegate
from sayso.runtime.ports.tool import Tool
from sayso.runtime.schedules.tools import CancelSchedule, ListSchedules, MakeSchedule
from sayso.runtime.tools.toolbox import SourceStatus, Toolbox
from sayso.wiring import extensions
from sayso.wiring.private_paths import private_paths, read_only_paths

log = logging.getLogger(__name__)


def toolbox(settings: Settings, own: Sequence[Tool] = ()) -> Toolbox:
    """Every tool that is known at the start. `own` are an embedding program's tools."""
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
            MakeSchedule(CronCalendar(settings.timezone)),
            ListSchedules(),
            CancelSchedule(),
        ]
    )
    tools.report(lambda: shell_conditions)
    extensions.install_extensions(settings, tools, own)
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


def shell(settings: Settings) -> tuple[Shell, list[SourceStatus]]:
    """Build the shell tool, and list its problem if it has one.

    Without a working sandbox the tool serves no tenant. It stays in the toolbox, so that the guard
    rules and agents that name it stay valid.
    """
    options = settings.shell
    trusted, bare, sandbox, conditions = options.tenants, None, None, []
    try:
        back_end = working_back_end()
    except NoSandbox as error:
        problem = f"no sandbox works here ({error}). {error.advice}"
        if options.sandbox == "required":
            raise CannotStart(f'[shell] sandbox is "required", but {problem}') from None
        if options.sandbox == "auto":
            log.warning("The shell tool is not offered, because %s", problem)
            trusted, conditions = [], [SourceStatus("tool", "shell", problem=problem)]
    else:
        bare = back_end(private=private_paths(settings), read_only=read_only_paths(settings))
        if options.sandbox != "off":
            sandbox = replace(bare, network=options.network, mounts=options.mounts)
    tool = Shell(
        sandbox,
        env=options.env,
        timeout=options.timeout,
        caps=Caps(
            options.max_memory_megabytes, options.max_processes, options.max_output_megabytes
        ),
        trusted=trusted,
        guest_sandbox=bare,
    )
    return tool, conditions
