"""Build the shell tool, and connect it to the engine."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from sayso.adapters.tools.sandbox.selftest import NoSandbox, working_back_end
from sayso.adapters.tools.sandbox.usage import Caps
from sayso.adapters.tools.shell.tool import Shell, ShellLimits
from sayso.adapters.workspaces.service import Commands
from sayso.config import Settings
from sayso.datadir import CannotStart
from sayso.runtime.core.hosts import Host
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.engine import Engine
from sayso.runtime.ports.tool import Tool
from sayso.runtime.tools.toolbox import SourceStatus
from sayso.wiring.network import network_settings, why_no_proxy
from sayso.wiring.private_paths import private_paths, read_only_paths

log = logging.getLogger(__name__)


def build_shell(settings: Settings) -> tuple[Shell, list[SourceStatus]]:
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
            if not bare.can_mount and (lacking := why_no_proxy(settings, bare.name)):
                log.warning("%s.", lacking)
                conditions = [SourceStatus("tool", "shell", problem=lacking)]
    tool = Shell(
        sandbox,
        env=options.env,
        limits=_limits(settings),
        trusted=trusted,
        guest_sandbox=bare,
        hosts=[Host.parse(host) for host in options.hosts],
        network=network_settings(settings),
    )
    named = (workspace.path for workspace in settings.workspaces.values())
    tool.agent_folders = [settings.data_dir.resolve(), *named]
    return tool, conditions


def commands_for_snapshots(tool: Shell) -> Commands:
    """Return what the snapshots need from the shell. Nothing runs before `connect_shell`."""

    def is_busy(area: WorkArea) -> bool:
        return tool.background is not None and tool.background.local.is_busy(area)

    async def stop_all(area: WorkArea) -> None:
        if tool.background:
            await tool.background.local.stop_all(area)

    return Commands(tool.run_setup, is_busy, stop_all)


def shell_of(tools: Mapping[str, Tool]) -> Shell:
    tool = tools["shell"]
    assert isinstance(tool, Shell)
    return tool


def connect_shell(engine: Engine) -> None:
    """Give the shell what exists only once the engine does."""
    tool = shell_of(engine.config.tools)
    tool.background, tool.secrets = engine.background, engine.config.secrets


def _limits(settings: Settings) -> ShellLimits:
    options = settings.shell
    return ShellLimits(
        timeout=min(options.timeout, options.longest_timeout),
        max_timeout=options.longest_timeout,
        caps=Caps(
            options.max_memory_megabytes, options.max_processes, options.max_output_megabytes
        ),
        max_background=options.max_background,
        background_idle=options.background_idle,
        result_characters=settings.limits.max_result_characters,
    )
