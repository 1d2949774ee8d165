"""`sayso serve`, which runs the gateway until a signal arrives and then shuts it down in order."""

import asyncio
import contextlib
import gc
import os
import signal
import sys

import uvloop

from sayso import app, logs
from sayso.cli import output
from sayso.config import Settings
from sayso.config.tool_secrets import secrets_for
from sayso.runtime.core.secrets import Secrets
from sayso.wiring.startup_messages import greet, is_watched

# The number of new objects between collections. Even a busy gateway seldom reaches it.
GC_THRESHOLD = 20_000


def serve(settings: Settings) -> None:
    secrets = secrets_for(settings)
    logs.configure(settings.log_level, secrets, settings.log_format)
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings, secrets))


async def _serve(settings: Settings, secrets: Secrets) -> None:
    say = logs.announce if settings.log_format == "json" else output.say
    stop, started, task = asyncio.Event(), False, asyncio.current_task()

    def on_signal() -> None:
        if stop.is_set():
            os._exit(1)  # A second signal exits at once. The next start resumes the stored work.
        stop.set()
        if task and not started:
            task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    async with app.running(settings, secrets, say) as gateway:
        gc.freeze()  # Keep later collections from scanning the SDKs' million objects.
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()
        started = True
        watched = is_watched(sys.stderr if settings.log_format == "json" else sys.stdout)
        await greet(gateway.engine, gateway.channels, gateway.url, settings, say, watched=watched)
        await stop.wait()
        say("Stopping: runs go on to their next checkpoint.")
