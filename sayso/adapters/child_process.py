"""Runs Python in a child process: a function with limits, or a program that reports in JSON.

A parser may spend minutes and gigabytes on a bad file. A process can be killed; a thread cannot.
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
_EXIT_UNREADABLE = 3  # With this exit status, the output is an error message: the JSON of a `Text`.
_EXIT_MISSING_EXTRA = 4  # The same, for the error that an extra is not installed.
# The environment variables that Python and native libraries need. Secrets are not passed on.
_BASIC_VARIABLES = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
HUB_SETTINGS = (  # For a child that downloads from Hugging Face.
    *("HF_", "HUGGINGFACE_", "XDG_CACHE_HOME", "TERM"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("SSL_CERT_", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)


class Unreadable(Exception):
    """A file cannot be read. The message is for a person, and refers to the file as "it"."""


class MissingParser(Unreadable):
    """The file's parser is not installed. The message gives the command that installs it."""


@dataclass(frozen=True, slots=True)
class Bounds:
    """Limits for child processes: the time and memory of each, and how many run at once."""

    seconds: float = 60
    megabytes: int = 1024
    at_once: int = 4
    inherit: tuple[str, ...] = ()  # Prefixes of further environment variables to pass on.


PARSING = Bounds()


def _environment(inherit: tuple[str, ...]) -> dict[str, str]:
    return {
        k: v
        for k, v in os.environ.items()
        if k in _BASIC_VARIABLES or k.upper().startswith(inherit)
    }


async def _start_python(*arguments: str, **options: Any) -> Process:
    # -P prevents imports from the current folder, which the agent may be able to write to.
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


async def run(function: str, data: bytes, *arguments: str, bounds: Bounds = PARSING) -> bytes:
    """Call a function with `data` and `arguments` in a child process, and return its output.

    `function` is a path under `sayso.adapters`, such as "documents.parsers:html". The child is
    killed if this call is cancelled. Raises `Unreadable`.
    """
    async with _slots(asyncio.get_running_loop(), bounds):
        process = await _start_python(
            *("-c", f"import sys; from {__name__} import serve; serve(*sys.argv[1:])"),
            *(str(bounds.seconds), str(bounds.megabytes), function, *arguments),
            stderr=DEVNULL,
            # Each extra thread would reserve memory that counts toward the limit.
            env=_environment(bounds.inherit)
            | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"},
            # Ctrl-C must not reach the child, so that the gateway can finish its work.
            start_new_session=True,
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(data), bounds.seconds)
        except TimeoutError:
            raise Unreadable(
                Text("Reading it took more than {seconds} seconds.", seconds=f"{bounds.seconds:g}")
            ) from None
        finally:
            await _kill(process)
    if process.returncode in (_EXIT_UNREADABLE, _EXIT_MISSING_EXTRA):
        reason = Text.from_json(json.loads(output))
        raise (MissingParser if process.returncode == _EXIT_MISSING_EXTRA else Unreadable)(reason)
    if process.returncode == -signal.SIGABRT:  # Native code aborts when an allocation fails.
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


def serve(seconds: str, megabytes: str, path: str, *arguments: str) -> None:
    """The entry point of a child that `run` starts. The input is on stdin, the output on stdout."""
    # This ends the child even if the gateway has been killed.
    signal.alarm(int(float(seconds)) + 5)
    os.nice(5)
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (int(megabytes) * 2**20,) * 2)
    out, sys.stdout = sys.stdout.buffer, sys.stderr  # Keep libraries' prints out of the output.
    function = pkgutil.resolve_name(f"sayso.adapters.{path}")
    try:
        status, output = 0, function(sys.stdin.buffer.read(), *arguments)
    except Unreadable as error:
        status, output = (
            _EXIT_MISSING_EXTRA if isinstance(error, MissingParser) else _EXIT_UNREADABLE,
            str(error),
        )
    except MemoryError:
        status, output = (
            _EXIT_UNREADABLE,
            Text("Reading it takes more than {megabytes} MB of memory.", megabytes=megabytes),
        )
    except Exception as error:  # Parsers raise all kinds of exceptions for a bad file.
        status, output = (
            _EXIT_UNREADABLE,
            Text("The program that reads it failed ({error}).", error=type(error).__name__),
        )
    if status:  # Characters that cannot be encoded are replaced below, as in any other output.
        output = json.dumps(as_text(output).to_json(), ensure_ascii=False)
    out.write(output.encode(errors="replace") if isinstance(output, str) else output)
    out.flush()
    os._exit(status)


async def start(
    *arguments: str, config: object, inherit: tuple[str, ...], **options: Any
) -> Process:
    """Start a program that reports in lines of JSON, and exits when its standard input closes.

    `config` is sent as the first line of input, because any user can read a command line.
    """
    process = await _start_python(*arguments, env=_environment(inherit), **options)
    assert process.stdin
    process.stdin.write(f"{json.dumps(config)}\n".encode())
    return process


async def read_report(process: Process) -> Any:
    """Return the program's next report, or None once it has ended."""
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
