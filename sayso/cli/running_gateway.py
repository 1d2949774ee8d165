"""Finds out whether a gateway is running, and whether it uses the settings in the file."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from sayso import datadir
from sayso.adapters.store.database import UnusableDatabase
from sayso.cli.api_client import ApiClient
from sayso.cli.output import printable
from sayso.config import Settings
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.values import Json

ANSWER_SECONDS = 5
RUN_RELOAD = "Run `sayso reload`."


def find_gateways(settings: Settings) -> tuple[bool, bool]:
    """Whether a gateway is running on this machine, and whether one is running anywhere.

    Errors are ignored here, because the checks of the data folder and the database report them.
    """
    if settings.postgres:
        from sayso.adapters.store.postgres import database

        try:
            nodes = database.nodes(settings.postgres)
        except UnusableDatabase:
            return False, True  # Nodes may hold the channels, which must not be disturbed.
        return datadir.node_name(settings.server.port) in nodes, bool(nodes)
    with contextlib.suppress(OSError, datadir.CannotStart):
        return (here := settings.database.exists() and datadir.locked(settings)), here
    return False, False


async def compare_settings(settings: Settings) -> list[Finding]:
    """Ask the gateway on this machine how its settings differ from these. It must be running."""
    client = ApiClient(settings.server.url(), settings)
    try:
        async with client.http, asyncio.timeout(ANSWER_SECONDS):
            status = await client.call("GET", "/api/v1/settings")
    except (Refused, TimeoutError):
        text = "A gateway is running, but did not say which settings it uses."
        fix = "If you have changed its port or its admin_token, restart it."
        return [Finding("warning", text, fix)]
    return list(_differences(status, settings.sources.settings_file))


def warn_of_other_settings(settings: Settings) -> None:
    """Print a warning if a command's answer may not hold for the running gateway."""
    if find_gateways(settings)[0]:
        for finding in asyncio.run(compare_settings(settings)):
            print(printable(f"Warning: {finding.text} {finding.fix}"), file=sys.stderr)


def _differences(status: Json, own_file: Path | None) -> Iterator[Finding]:
    file = status["file"]
    if not (file and own_file and Path(file).resolve() == own_file.resolve()):
        text = f"The running gateway has its settings from {file or 'a program'}, not {own_file}."
        yield Finding("warning", text, "What is said here may not be in force.")
        return
    if problem := status["problem"]:
        text = "The running gateway cannot reload the file, and keeps its earlier settings."
        yield Finding("warning", text, " ".join(problem.splitlines()))
    for key, fix in (("changed", RUN_RELOAD), ("needsRestart", "That needs a restart.")):
        if keys := ", ".join(status[key]):
            text = f"The running gateway has other settings than the file, for: {keys}."
            yield Finding("warning", text, fix)
