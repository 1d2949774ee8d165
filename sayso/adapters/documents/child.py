"""Runs one function from bytes to bytes in a process of its own, with limits.

A parser may take minutes and gigabytes over a bad file, and a thread cannot be stopped.
"""

import asyncio
import contextlib
import functools
import os
import pkgutil
import resource
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE
from dataclasses import dataclass

_REFUSED = 3  # The exit status that says: the output is the reason.
_ABSENT = 4  # The same, where the reason is an extra that is not installed.
# What Python and native libraries need in order to start. Keys and tokens are left behind.
_BASICS = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")


class Unreadable(Exception):
    """The text says why, for a person, in sentences that call the file "it"."""


class Absent(Unreadable):
    """Nothing is wrong with the file. The text gives the command that installs its parser."""


@dataclass(frozen=True, slots=True)
class Bounds:
    seconds: float = 60
    megabytes: int = 1024
    at_once: int = 4
    inherit: tuple[str, ...] = ()  # Prefixes of further environment variables to pass on.


PARSING = Bounds()


@functools.lru_cache(8)
def _slots(loop: asyncio.AbstractEventLoop, bounds: Bounds) -> asyncio.Semaphore:
    return asyncio.Semaphore(bounds.at_once)


async def run(function: str, data: bytes, *more: str, bounds: Bounds = PARSING) -> bytes:
    """`function` is a path under `sayso.adapters`. When cancelled, it leaves nothing running."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _BASICS or name.upper().startswith(bounds.inherit)
    }
    async with _slots(asyncio.get_running_loop(), bounds):
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # Never import from the current folder: the agent may be able to write there.
            *("-c", f"import sys; from {__name__} import serve; serve(*sys.argv[1:])"),
            *(str(bounds.seconds), str(bounds.megabytes), function, *more),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},  # Each would reserve memory.
            start_new_session=True,  # Ctrl-C lets the gateway finish its work.
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(data), bounds.seconds)
        except TimeoutError:
            raise Unreadable(f"Reading it took more than {bounds.seconds:g} seconds.") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if process.returncode in (_REFUSED, _ABSENT):
        raise (Absent if process.returncode == _ABSENT else Unreadable)(output.decode())
    if process.returncode:
        raise Unreadable(f"The program that reads it stopped with status {process.returncode}.")
    return output


def serve(seconds: str, megabytes: str, path: str, *more: str) -> None:
    signal.alarm(int(float(seconds)) + 5)  # Should the gateway be killed meanwhile.
    os.nice(5)
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (int(megabytes) * 2**20,) * 2)
    out, sys.stdout = sys.stdout.buffer, sys.stderr  # Libraries print.
    function = pkgutil.resolve_name(f"sayso.adapters.{path}")
    try:
        status, output = 0, function(sys.stdin.buffer.read(), *more)
    except Unreadable as error:
        status, output = _ABSENT if isinstance(error, Absent) else _REFUSED, str(error)
    except MemoryError:
        status, output = _REFUSED, f"Reading it takes more than {megabytes} MB of memory."
    except Exception as error:  # Parsers raise anything at all over a bad file.
        status, output = _REFUSED, f"It is damaged or incomplete ({type(error).__name__})."
    out.write(output.encode(errors="replace") if isinstance(output, str) else output)
    out.flush()
    os._exit(status)
