"""The checks of PostgreSQL and Redis. They change nothing."""

import asyncio

from sayso import datadir
from sayso.adapters.store import database
from sayso.cli.setup.checks import Findings
from sayso.config import Settings
from sayso.runtime.findings import Finding


async def postgres(settings: Settings) -> Findings:
    if not (url := settings.postgres):
        return
    from sayso.adapters.store.postgres import database as server

    try:
        found = await asyncio.to_thread(server.revision, url)
        nodes = await asyncio.to_thread(server.nodes, url)
        fault = await asyncio.to_thread(server.obstacle, url)
        await asyncio.to_thread(datadir.require_moved, settings)
    except database.UnusableDatabase as error:
        yield Finding("problem", str(error), "Check database_url, and the server.")
        return
    label, running = server.label(url), ", ".join(nodes) or "none"
    if fault:
        yield Finding("problem", f"{label} {fault}.", "Correct that, or database_url.")
    elif found is None:
        yield Finding("ok", f"{label} is empty, and will be set up at the start.")
    elif found == database.REVISIONS[-1]:
        yield Finding("ok", f"{label} holds Sayso's database. Nodes running: {running}.")
    else:
        text = f"{label} is in an earlier format, {found}. Nodes running: {running}."
        yield Finding(
            "warning", text, "Back it up and stop every node. The next start upgrades it."
        )
    if len(nodes) > 1 and not settings.redis_url:
        text = "Without Redis, nodes learn of each other's work late, and share no live text."
        yield Finding("warning", text, "Set redis_url.")


async def redis(settings: Settings) -> Findings:
    if not settings.redis_url:
        return
    from sayso.adapters.redis import RedisBroker

    broker = RedisBroker(settings.redis_url.get_secret_value())
    try:
        if problem := await broker.check():
            yield Finding("problem", problem, "Check redis_url, and the server.")
        else:
            yield Finding("ok", "It answers.")
    finally:
        await broker.close()
