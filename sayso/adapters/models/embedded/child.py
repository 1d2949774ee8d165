"""Child processes that speak in lines of JSON and exit when their standard input closes."""

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import PIPE, Process
from typing import Self

import orjson

from sayso.runtime.values import Json

# What Python and native libraries need in order to start. Keys and tokens are left behind.
BASICS = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
GRACE = 3


class Child:
    def __init__(self, process: Process) -> None:
        self.process = process

    @classmethod
    async def start(
        cls,
        *arguments: str,
        orders: Json,
        inherit: tuple[str, ...],
        errors: int | None = None,
        detached: bool = False,
    ) -> Self:
        """Run Python. The `orders` go through the pipe, since anyone can read a command line.

        `inherit` holds the prefixes of further environment variables to pass on. A `detached`
        child does not get the terminal's Ctrl-C.
        """
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in BASICS or name.upper().startswith(inherit)
        }
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # Never import from the current folder: the agent may be able to write there.
            *arguments,
            stdin=PIPE,
            stdout=PIPE,
            stderr=errors,
            env=environment,
            start_new_session=detached,
        )
        assert process.stdin
        process.stdin.write(orjson.dumps(orders) + b"\n")
        return cls(process)

    async def read(self) -> Json | None:
        """The next report, or None once the child has ended."""
        assert self.process.stdout
        line = await self.process.stdout.readline()
        return orjson.loads(line) if line else None

    async def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), seconds)
        return self.process.returncode is not None

    async def stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        if not await self.ends_within(GRACE):
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()
