"""One running coding agent, as the runtime sees it. Every wait here ends if the agent does."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sayso.adapters.coding_agents import client
from sayso.adapters.coding_agents.definition import Definition
from sayso.adapters.coding_agents.events import Events
from sayso.adapters.coding_agents.home import Home, SavedSession
from sayso.adapters.coding_agents.model_proxy import ModelProxy
from sayso.adapters.coding_agents.transport import MAX_LINE_BYTES, Lines
from sayso.runtime.core.i18n import Text, as_text, sentences
from sayso.runtime.core.processes import Ending
from sayso.runtime.core.tasks import cancel_and_wait, retrieve_exception, wait_for_event
from sayso.runtime.ports import coding_process as port
from sayso.runtime.ports.coding_agents import CodingAgentFailed

T = TypeVar("T")
START_SECONDS = 120
EXIT_SECONDS = 5  # For the agent to save its session, before it is killed.
_QUOTED_CHARACTERS = 600


@dataclass(kw_only=True)
class Process:
    agent: Definition
    home: Home
    saved: SavedSession | None
    events: Events
    proxy: ModelProxy
    ending: asyncio.Task[Ending]  # It ends when the sandbox does.
    mask: Callable[[str], str]

    _lines: Lines = field(init=False)
    _client: client.Client = field(init=False)
    _turn: asyncio.Task[port.TurnEnded] | None = field(default=None, init=False)
    _unsaved: port.Bookmark | None = field(default=None, init=False)

    @property
    def bookmark(self) -> port.Bookmark | None:
        return self.saved.bookmark if self.saved else None

    async def connect(self, listener: socket.socket, stack: contextlib.AsyncExitStack) -> None:
        """Take the two connections that the sandbox makes before the agent's program starts."""
        listener.setblocking(False)
        with listener:
            _, writer = await self._accept(listener, stack)
            reader, _ = await self._accept(listener, stack)
        megabytes = self.agent.caps.output_megabytes
        self._lines = Lines(reader, writer, self.events.has_room, megabytes, self.mask)
        self._client = client.Client(self._lines, self.events, self.mask)
        stack.push_async_callback(self._close)

    async def open_session(self, *, resume: bool) -> bool:
        earlier, agent = self.saved.id if self.saved and resume else None, self.agent
        opening = self._client.open_session(earlier, agent.mode, agent.preset.session_options)
        if not await self._starts(task := asyncio.create_task(opening)):
            raise await self._exit_failure(self._lines.problem)
        return await self._result(task)

    def prompt(self, text: str, bookmark: port.Bookmark) -> None:
        self.events.is_open = True
        self._unsaved, self._turn = bookmark, asyncio.create_task(self._client.prompt(text))
        self._turn.add_done_callback(retrieve_exception)
        self._turn.add_done_callback(lambda _: self.events.arrived.set())

    async def next_event(self) -> port.AgentEvent:
        event = await self._wait_for_event()
        if self._unsaved and not isinstance(event, port.ModelRequest):
            saved, self._unsaved = SavedSession(self._client.session_id, self._unsaved), None
            await asyncio.to_thread(self.home.save, saved)
        # Some agents give their model's error as an ordinary answer.
        if isinstance(event, port.TurnEnded) and self.proxy.problem:
            raise self._failure(self.proxy.problem)
        return event

    async def finish(self) -> None:
        """End the agent's turn and its input, and give it a moment to save its session."""
        with contextlib.suppress(TimeoutError, *client.ERRORS):
            async with asyncio.timeout(EXIT_SECONDS):
                if self._turn and not self._turn.done():
                    await self._client.cancel()
                    self.events.close()
                    await asyncio.wait([self._turn])
                await self._close()
                await asyncio.wait([self.ending])

    async def _close(self) -> None:
        self.events.close()
        await self._client.close()
        await cancel_and_wait([self._turn] if self._turn else [])

    async def _accept(
        self, listener: socket.socket, stack: contextlib.AsyncExitStack
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        accepting = asyncio.create_task(asyncio.get_running_loop().sock_accept(listener))
        if not await self._starts(accepting):
            raise await self._exit_failure()
        channel, _ = accepting.result()
        reader, writer = await asyncio.open_connection(sock=channel, limit=MAX_LINE_BYTES)
        stack.callback(writer.close)
        return reader, writer

    async def _wait_for_event(self) -> port.AgentEvent:
        assert self._turn
        waiting_since, silence = time.monotonic(), self.agent.silence
        while (event := self.events.take()) is None:
            if self._turn.done():
                return await self._result(self._turn)
            active_at = max(waiting_since, self._lines.heard_at, self.proxy.active_at)
            if (left := active_at + silence - time.monotonic()) <= 0:
                hung = Text(
                    "It was silent for {seconds} s, so it was stopped.", seconds=f"{silence:g}"
                )
                raise self._failure(hung, self.proxy.problem)
            await wait_for_event(self.events.arrived, left)
        return event

    async def _starts(self, step: asyncio.Task[Any]) -> bool:
        """Wait for a step of the start. Returns False if the sandbox ends first."""
        seconds = min(START_SECONDS, self.agent.silence)
        try:
            waits = [step, self.ending]
            done, _ = await asyncio.wait(
                waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            await cancel_and_wait([step])
        if not done:
            raise self._failure(Text("It did not start in {seconds} s.", seconds=f"{seconds:g}"))
        return step in done

    async def _result(self, task: Awaitable[T]) -> T:
        try:
            return await task
        except ConnectionError:
            raise await self._exit_failure(self._lines.problem) from None
        except client.ERRORS as error:
            why = client.describe_error(error, self.mask)
            raise self._failure(self.proxy.problem or why) from None
        except CodingAgentFailed as error:
            raise self._failure(as_text(error)) from None

    async def _exit_failure(self, bad_output: str | None = None) -> CodingAgentFailed:
        if bad_output:
            return self._failure(bad_output)
        if not (await asyncio.wait([self.ending], timeout=EXIT_SECONDS))[0]:
            return self._failure(Text("It stopped answering, but its process did not end."))
        ending = self.ending.result()
        status = ending.status.partition(". Its outcome")[0]
        ended = Text("Its process ended ({status}).", status=status)
        last = ending.output[-_QUOTED_CHARACTERS:].strip()
        return self._failure(ended, last and Text("Its last output was: “{text}”", text=last))

    def _failure(self, *reasons: str | None) -> CodingAgentFailed:
        return failure(self.agent.name, *reasons)


def failure(name: str, *reasons: str | None) -> CodingAgentFailed:
    failed = Text("The coding agent {name} failed.", name=name)
    return CodingAgentFailed(sentences(failed, *filter(None, reasons)))
