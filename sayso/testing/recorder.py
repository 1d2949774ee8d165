"""A receiver that records what a channel passes on."""

import asyncio
from typing import Self

from sayso.channels.port import Channel, Click, Incoming
from sayso.runtime.core.values import Button, new_id
from sayso.testing.platform import Platform, Post

PATIENCE = 20.0
BUTTONS = (Button("Approve", "yes:1", "primary"), Button("Deny", "no:1", "danger"))


class Recorder:
    def __init__(self, platform: Platform, channel: Channel) -> None:
        self.platform = platform
        self.channel = channel
        self.clicks: list[Click] = []
        self.deletions: list[tuple[str, str]] = []  # Each one's chat and message id.
        self.moves: list[tuple[str, str]] = []
        self.faults: list[Exception] = []  # Of the events that could not be read.
        self.error: Exception | None = None  # Raised in place of storing.
        self.storing = asyncio.Event()  # Clear it to hold every call up.
        self.storing.set()
        self._messages: asyncio.Queue[Incoming] = asyncio.Queue()
        self._connected = asyncio.Event()
        self._listening: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.storing.set()
        await self.stop()
        await self.channel.close()

    def connected(self) -> None:
        self._connected.set()

    async def message(self, incoming: Incoming) -> None:
        self._messages.put_nowait(incoming)
        await self._store()

    async def deleted(self, chat: str, message_id: str) -> None:
        self.deletions.append((chat, message_id))
        await self._store()

    async def moved(self, chat: str, new_chat: str) -> None:
        self.moves.append((chat, new_chat))
        await self._store()

    async def unreadable(self, error: Exception) -> None:
        self.faults.append(error)
        await self._store()

    async def click(self, click: Click) -> str:
        self.clicks.append(click)
        await self._store()
        return f"Noted <{click.data}>"

    async def _store(self) -> None:
        await self.storing.wait()
        if self.error:
            raise self.error

    async def next(self) -> Incoming:
        return await asyncio.wait_for(self._messages.get(), PATIENCE)

    async def hear(self, said: Post) -> Incoming:
        """What was passed on for this message, skipping any before it."""
        while (incoming := await self.next()).id != said.id:
            pass
        return incoming

    async def post(self, incoming: Incoming, markdown: str, *, buttons: bool = False) -> Post:
        """Answer with one message, and return it as people see it."""
        [part] = self.channel.render(markdown)
        sent = await self.channel.send(
            incoming.address, part, BUTTONS if buttons else (), key=new_id(), doubtful=False
        )
        shown = {(post.chat, post.id): post for post in self.platform.messages()}
        return shown[incoming.address.chat, sent]

    async def start(self) -> None:
        """Listen, and return once connected. Raises what `listen` raises before that."""
        self._connected.clear()
        self._listening = asyncio.create_task(self.channel.listen(self))
        connected = asyncio.create_task(self._connected.wait())
        await asyncio.wait(
            [self._listening, connected], timeout=PATIENCE, return_when=asyncio.FIRST_COMPLETED
        )
        connected.cancel()
        if not self._connected.is_set():
            await self.ended()

    async def ended(self) -> None:
        """Raises what ends `listen`."""
        assert self._listening is not None
        await asyncio.wait_for(self._listening, PATIENCE)

    async def stop(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
            await asyncio.gather(self._listening, return_exceptions=True)
