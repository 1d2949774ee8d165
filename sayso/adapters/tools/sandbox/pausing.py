"""Pauses and resumes all the processes of a command under bubblewrap. Call these in a thread."""

import contextlib
import os
import signal
import time

from sayso.adapters.tools.sandbox import usage

_ATTEMPTS, _PAUSE_SECONDS = 200, 0.005


def pause(ancestor: int) -> bool:
    """Stop the sandbox under this process, and return whether all of it has stopped."""
    for _ in range(_ATTEMPTS):
        if not (running := [p for p in _family(ancestor) if usage.state(p) not in "TtZX"]):
            return True
        _send(running, signal.SIGSTOP)
        time.sleep(_PAUSE_SECONDS)
    return False


def resume(ancestor: int) -> None:
    _send(_family(ancestor), signal.SIGCONT)


def _family(ancestor: int) -> list[int]:
    """List the processes in the sandbox.

    Bubblewrap itself and the lifeline keep running, so that it still ends with the gateway.
    """
    processes = [inner for child in usage.children(ancestor) for inner in usage.children(child)]
    for process in processes:  # The list grows as children are found.
        processes += usage.children(process)
    return processes


def _send(processes: list[int], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)
