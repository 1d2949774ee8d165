"""The checks of `sayso doctor` and `sayso init`. Each tries the real part and changes nothing."""

import asyncio
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from urllib.request import getproxies

from sayso import datadir
from sayso.adapters.knowledge.embedders import EmbeddingFailed
from sayso.adapters.store import database
from sayso.adapters.tools.sandbox.base import SYSTEM_PATH
from sayso.adapters.tools.sandbox.selftest import NoSandbox, working_back_end
from sayso.adapters.tools.shell.explanations import HARMLESS_VARIABLE
from sayso.config import Settings, loader
from sayso.runtime.core import diagnostics
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.errors import Conflict
from sayso.runtime.ports.tool import ToolError
from sayso.wiring import backends, services
from sayso.wiring import single_sign_on as sso_wiring
from sayso.wiring.connection_checks import Findings
from sayso.wiring.network import why_no_proxy
from sayso.wiring.private_paths import private_paths, read_only_paths

LOW_DISK_BYTES = 200 * 2**20
PARSERS = ("anydoc", "lxml", "olefile", "oxmsg", "pi_heif", "pypdfium2")


async def embeddings(settings: Settings) -> Findings:
    if (entry := settings.knowledge.embeddings) is None:
        return
    client = services.embedder(entry, settings)
    try:
        if entry.base_url:
            await client.embed(["ping"], query=True)
        yield Finding("ok", f"{entry.model} {'answers' if entry.base_url else 'was not started'}.")
    except EmbeddingFailed as error:
        yield Finding("problem", str(error), "Check [knowledge.embeddings].")
    finally:
        await client.close()


def data(settings: Settings) -> Iterator[Finding]:
    folder = settings.data_dir
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    fix = "Give this user the right to write there, or choose another data_dir."
    if not nearest.is_dir():
        yield Finding("problem", f"{nearest} is not a folder.", "Choose another data_dir.")
        return
    for path in (nearest, settings.database, folder / "workspaces"):
        if os.path.lexists(path) and not os.access(path, os.W_OK | os.X_OK * path.is_dir()):
            yield Finding("problem", f"{path} cannot be written.", fix)
            return
    try:
        found = not settings.postgres and database.revision(settings.database, thorough=True)
    except database.UnusableDatabase as error:
        yield Finding("problem", str(error))
        return
    yield Finding("ok", f"{folder} {'holds a sound database' if found else 'can be written'}.")
    if (free := shutil.disk_usage(nearest).free) < LOW_DISK_BYTES:
        yield Finding("warning", f"Its disk has only {free // 2**20} MB free.", "Make room.")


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
        fix = "Back it up. The next start upgrades it, or says which nodes to stop first."
        yield Finding("warning", text, fix)
    if len(nodes) > 1 and not settings.redis_url:
        text = "Without Redis, nodes learn of each other's work late, and share no live text."
        yield Finding("warning", text, "Set redis_url.")


async def redis(settings: Settings) -> Findings:
    if not settings.redis_url:
        return
    from sayso.adapters.redis import RedisBroker, Unusable

    try:
        broker = RedisBroker(settings.redis_url.get_secret_value())
        try:
            problem = await broker.check()
        finally:
            await broker.close()
    except Unusable as error:
        problem = str(error)
    fix = "Check redis_url, and the server. One that uses TLS needs rediss://."
    yield Finding("problem", problem, fix) if problem else Finding("ok", "It answers.")


async def rocketmq(settings: Settings, health: str | None) -> Findings:
    """`health` is what a running gateway says. Only its reading shows that a group is missing."""
    if (queue := backends.rocketmq_queue(settings)) is None:
        return
    try:
        problem = await queue.check()
    finally:
        await queue.close()
    fix = "Check [rocketmq], and the broker. The endpoint is its proxy's gRPC port, usually 8081."
    if problem:
        yield Finding("problem", problem, fix)
    elif health and health != "ok":
        yield Finding("problem", f"The running Sayso says: {health}", fix)
    else:
        yield Finding("ok", "It answers, and accepts messages on the topic.")


async def single_sign_on(settings: Settings) -> Findings:
    if (sso := sso_wiring.single_sign_on(settings)) is None:
        return
    try:
        await sso.provider.begin()
    except Conflict as error:
        yield Finding("problem", str(error), "Check [sso] issuer.")
    else:
        uri = sso_wiring.redirect_uri(settings)
        yield Finding("ok", f"The provider answers. It must allow the redirect URI {uri}")


def missing_extras(settings: Settings) -> Iterator[Finding]:
    if extra := diagnostics.missing_extra("documents", *PARSERS):
        yield Finding("warning", f"Reading web pages, PDF and Office files needs {extra}")
    if settings.telemetry.traces_url and (why := services.tracing_problem()):
        yield Finding("problem", why)


def dotenv(path: Path) -> Iterator[Finding]:
    if path.is_file() and path.stat().st_mode & stat.S_IROTH:
        fix = f"Run: chmod 600 {path}"
        yield Finding("warning", "Every user of this machine may read it.", fix)
    for scheme in ("http", "https", "all"):
        name = f"{scheme.upper()}_PROXY"
        if name in loader.dotenv(path) and scheme not in getproxies():
            fix = "Set it in the environment, or give a channel a `proxy`."
            yield Finding("warning", f"{name} has no effect here.", fix)


def sandbox(settings: Settings) -> Iterator[Finding]:
    shell = settings.shell
    if shell.sandbox == "off":
        yield Finding("ok", "It is switched off, so commands run with the gateway's rights.")
        return
    try:
        back_end = working_back_end()
    except NoSandbox as error:
        if shell.sandbox == "required":
            yield Finding("problem", f"Sayso will not start: {error}.", error.advice)
        else:
            yield Finding("warning", f"The shell tool is not offered: {error}.", error.advice)
        return
    confined = back_end(private=private_paths(settings), read_only=read_only_paths(settings))
    yield Finding("ok", f"Commands are confined by {confined.name}.")
    if not confined.can_mount and (lacking := why_no_proxy(settings, confined.name)):
        yield Finding("warning", f"{lacking}.", "Install bubblewrap, and allow it user namespaces.")
    elif (shell.hosts or settings.credentials) and not shutil.which("nsenter", path=SYSTEM_PATH):
        text = "Commands cannot use hosts or credentials, because nsenter is missing."
        yield Finding("problem", text, "Install util-linux.")
    for name, workspace in settings.workspaces.items():
        try:
            confined.check(workspace.path)
        except ToolError as error:
            yield Finding("warning", f"workspaces.{name}: {error}")


def copies(settings: Settings) -> Iterator[Finding]:
    """Check the workspaces with `mode = "copy"`, and say what would make their commands ask."""
    found = {name: each for name, each in settings.workspaces.items() if each.mode == "copy"}
    if not found:
        return
    findings = [f for name in found for f in git_for_copy(name)]
    shell = settings.shell
    for applies, cause, fix in (
        (
            shell.sandbox == "off",
            'sandbox = "off" lets commands change anything',
            'Set sandbox = "auto".',
        ),
        (
            shell.network,
            "network lets commands reach the network",
            "Turn it off, and list the hosts that commands download from in [shell] hosts.",
        ),
        (
            not all(map(HARMLESS_VARIABLE.fullmatch, shell.env)),
            "env gives commands values that may be secret",
            "Move the variables that hold no secret to the workspace's env.",
        ),
        (
            shell.mounts,
            "mounts shows commands files that may be secret",
            "Move the folders that hold only programs to the workspace's toolchains.",
        ),
    ):
        if applies:
            text = f"Every command in a copy asks for approval, because [shell] {cause}."
            findings.append(Finding("warning", text, fix))
    yield from findings or [Finding("ok", f"Conversations get copies of: {', '.join(found)}.")]


def git_for_copy(name: str) -> Iterator[Finding]:
    if not shutil.which("git"):
        text = f"The copies of workspaces.{name} need git, which is missing."
        yield Finding("problem", text, "Install git, and put it on the gateway's PATH.")
