"""Python in a process of its own: one function with limits, or a program that reports in JSON.

A parser may take minutes and gigabytes over a bad file, and a thread cannot be stopped.
"""

import asyncio
import contextlib
import functools
import json
import os
import pkgutil
import resource
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from dataclasses import dataclass
from typing import Any

from sayso.runtime.core.i18n import Text, as_text

GRACE_SECONDS = 3
_REFUSED = 3  # The exit status that says: the output is the reason, as the JSON of a `Text`.
_ABSENT = 4  # The same, where the reason is an extra that is not installed.
# What Python and native libraries need in order to start. Keys and tokens are left behind.
_BASICS = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
HUB_SETTINGS = (  # For a child that downloads from Hugging Face.
    *("HF_", "HUGGINGFACE_", "XDG_CACHE_HOME", "TERM"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("SSL_CERT_", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)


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


def _environment(inherit: tuple[str, ...]) -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k in _BASICS or k.upper().startswith(inherit)}


async def _python(*arguments: str, **options: Any) -> Process:
    # With -P it never imports from the current folder: the agent may be able to write there.
    return await asyncio.create_subprocess_exec(
        sys.executable, "-P", *arguments, stdin=PIPE, stdout=PIPE, **options
    )


async def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()


@functools.lru_cache(8)
def _slots(loop: asyncio.AbstractEventLoop, bounds: Bounds) -> asyncio.Semaphore:
    return asyncio.Semaphore(bounds.at_once)


async def run(function: str, data: bytes, *more: str, bounds: Bounds = PARSING) -> bytes:
    """`function` is a path under `sayso.adapters`. When cancelled, it leaves nothing running."""
    async with _slots(asyncio.get_running_loop(), bounds):
        process = await _python(
            *("-c", f"import sys; from {__name__} import serve; serve(*sys.argv[1:])"),
            *(str(bounds.seconds), str(bounds.megabytes), function, *more),
            stderr=DEVNULL,
            # Each thread would reserve memory.
            env=_environment(bounds.inherit)
            | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C lets the gateway finish its work.
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(data), bounds.seconds)
        except TimeoutError:
            raise Unreadable(
                Text("Reading it took more than {seconds} seconds.", seconds=f"{bounds.seconds:g}")
            ) from None
        finally:
            await _kill(process)
    if process.returncode in (_REFUSED, _ABSENT):
        reason = Text.from_json(json.loads(output))
        raise (Absent if process.returncode == _ABSENT else Unreadable)(reason)
    if process.returncode == -signal.SIGABRT:  # How native code ends when it gets no more memory.
        raise Unreadable(
            Text(
                "Reading it probably takes more than {megabytes} MB of memory.",
                megabytes=bounds.megabytes,
            )
        )
    if process.returncode:
        raise Unreadable(
            Text(
                "The program that reads it stopped with status {status}.", status=process.returncode
            )
        )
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
        status, output = (
            _REFUSED,
            Text("Reading it takes more than {megabytes} MB of memory.", megabytes=megabytes),
        )
    except Exception as error:  # Parsers raise anything at all over a bad file.
        status, output = (
            _REFUSED,
            Text("The program that reads it failed ({error}).", error=type(error).__name__),
        )
    if status:  # What cannot be encoded is replaced below, as it is in any other output.
        output = json.dumps(as_text(output).to_json(), ensure_ascii=False)
    out.write(output.encode(errors="replace") if isinstance(output, str) else output)
    out.flush()
    os._exit(status)


async def start(*arguments: str, orders: object, inherit: tuple[str, ...], **how: Any) -> Process:
    """Start a program that speaks in lines of JSON, and exits when its standard input closes.

    The `orders` go through the pipe, since anyone can read a command line.
    """
    process = await _python(*arguments, env=_environment(inherit), **how)
    assert process.stdin
    process.stdin.write(f"{json.dumps(orders)}\n".encode())
    return process


async def report(process: Process) -> Any:
    """The next one, or None once the program has ended."""
    assert process.stdout
    line = await process.stdout.readline()
    return json.loads(line) if line else None


async def ends_within(process: Process, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), seconds)
    return process.returncode is not None


async def stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    if not await ends_within(process, GRACE_SECONDS):
        await _kill(process)
