"""`sayso serve`, which runs the gateway. SIGHUP reloads it, and SIGTERM stops it in order."""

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
    stop, task = asyncio.Event(), asyncio.current_task()
    started: app.Gateway | None = None
    is_reload_due = False
    # `nohup` ignores SIGHUP, so that the gateway outlives its terminal.
    ends_with_terminal = _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN

    def on_signal() -> None:
        if stop.is_set():
            os._exit(1)  # A second signal exits at once. The next start resumes the stored work.
        stop.set()
        if task and not started:
            task.cancel()

    def on_hang_up() -> None:
        nonlocal is_reload_due
        if ends_with_terminal and not _has_terminal():
            if not stop.is_set():  # Both the shell and the kernel may send this signal.
                on_signal()
        elif started:
            started.settings.reload_soon()
        else:
            is_reload_due = True

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_hang_up)
    async with app.running(settings, secrets, say) as gateway:
        gc.freeze()  # Keep later collections from scanning the SDKs' million objects.
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()
        started = gateway
        watched = is_watched(sys.stderr if settings.log_format == "json" else sys.stdout)
        await greet(gateway.engine, gateway.settings, gateway.url, say, watched=watched)
        if is_reload_due:
            gateway.settings.reload_soon()
        await stop.wait()
        with contextlib.suppress(OSError):  # The terminal may have closed.
            say("Stopping: runs go on to their next checkpoint.")


def _has_terminal() -> bool:
    """Whether the process has a terminal. Closing one sends SIGHUP too, and that is no reload."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
