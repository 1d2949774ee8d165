"""Finds the installed coding agents for `sayso init`, and tries them for `sayso doctor`."""

import asyncio
import shutil
from collections.abc import Iterator

from sayso.adapters.coding_agents.presets import PRESETS
from sayso.cli.data import stored_agents
from sayso.config import Settings
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.ports.coding_agents import CodingAgentFailed
from sayso.wiring import coding_agents
from sayso.wiring.connection_checks import Findings
from sayso.wiring.guard_trial import with_coming_agents
from sayso.wiring.shell import build_shell


def installed() -> dict[str, str]:
    """The path of each preset's program, if it is on PATH."""
    paths = {name: shutil.which(preset.program) for name, preset in PRESETS.items()}
    return {name: path for name, path in paths.items() if path}


def how_to_install() -> Iterator[str]:
    return (f"{preset.title}: {preset.install_command}" for preset in PRESETS.values())


async def overview(settings: Settings) -> Findings:
    """Say which coding agents could be added, and which rules would not bind one."""
    used = {table.preset_for(name) for name, table in settings.coding_agents.items()}
    for name, path in (found := installed()).items():
        if name not in used:
            fix = f"To use it, run `sayso init`, or add [coding_agents.{name}]."
            yield Finding("ok", f"{PRESETS[name].title} is installed, as {path}.", fix)
    if settings.coding_agents:
        agents = with_coming_agents(settings, await asyncio.to_thread(stored_agents, settings))
        for warning in coding_agents.warnings(settings, agents):
            yield Finding("warning", warning)
    elif not found:
        fix = f"To install {'. To install '.join(how_to_install())}"
        yield Finding("ok", "None is installed, and none is needed.", fix)


async def trial(settings: Settings, name: str) -> Findings:
    # A sandbox that is required but missing has its own finding.
    unconfined = settings.shell.model_copy(update={"sandbox": "off"})
    shell, _ = await asyncio.to_thread(
        build_shell, settings.model_copy(update={"shell": unconfined})
    )
    agent = next(each for each in coding_agents.build(settings, shell) if each.name == name)
    try:
        await agent.try_out()
    except CodingAgentFailed as error:
        yield Finding("problem", str(error))
        return
    yield Finding(
        "ok", f"It starts in the sandbox, and opens a session. Its model is {agent.model}."
    )
