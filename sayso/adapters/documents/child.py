"""Runs one function from bytes to bytes in a process of its own, with limits.

A parser may take minutes and gigabytes over a bad file, and a thread cannot be stopped.
"""

import asyncio
import contextlib
import functools
import importlib
import os
import resource
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE

SECONDS = 60
MEMORY = 2**30
AT_ONCE = 4
_REFUSED = 3  # The exit status that says: the output is the reason.
# What Python and native libraries need in order to start. Keys and tokens are left behind.
_BASICS = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")


class Unreadable(Exception):
    """The text says why, for a person, in sentences that call the file "it"."""


@functools.lru_cache(1)
def _slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(AT_ONCE)


async def run(module: str, function: str, data: bytes) -> bytes:
    """`module` is under `sayso.adapters`. When cancelled, it leaves nothing running."""
    environment = {name: os.environ[name] for name in _BASICS if name in os.environ}
    async with _slots(asyncio.get_running_loop()):
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # Never import from the current folder: the agent may be able to write there.
            *("-c", f"from {__name__} import serve; serve()", module, function),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},  # Each would reserve memory.
            start_new_session=True,  # Ctrl-C lets the gateway finish its work.
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(data), SECONDS)
        except TimeoutError:
            raise Unreadable(f"Reading it took more than {SECONDS} seconds.") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if process.returncode == _REFUSED:
        raise Unreadable(output.decode())
    if process.returncode:
        raise Unreadable(f"The program that reads it stopped with status {process.returncode}.")
    return output


def serve() -> None:
    signal.alarm(SECONDS + 5)  # Should the gateway be killed meanwhile.
    os.nice(5)
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    out, sys.stdout = sys.stdout.buffer, sys.stderr  # Libraries print.
    function = getattr(importlib.import_module(f"sayso.adapters.{sys.argv[1]}"), sys.argv[2])
    try:
        status, output = 0, function(sys.stdin.buffer.read())
    except Unreadable as error:
        status, output = _REFUSED, str(error)
    except MemoryError:
        status, output = _REFUSED, f"Reading it takes more than {MEMORY // 2**20} MB of memory."
    except Exception as error:  # Parsers raise anything at all over a bad file.
        status, output = _REFUSED, f"It is damaged or incomplete ({type(error).__name__})."
    out.write(output.encode(errors="replace") if isinstance(output, str) else output)
    out.flush()
    os._exit(status)
