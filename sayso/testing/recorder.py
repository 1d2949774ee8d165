"""A receiver that records what a channel passes on."""

import asyncio
from collections.abc import Mapping
from typing import Self

from sayso.channels.markup import Part
from sayso.channels.port import (
    Channel,
    Click,
    FilledForm,
    FormResult,
    Incoming,
    Invitation,
    StateEntry,
)
from sayso.runtime.core.values import Address, Button, new_id
from sayso.testing.platform import Platform, Post

TIMEOUT = 20.0
BUTTONS = (Button("Approve", "yes:1", "primary"), Button("Deny", "no:1", "danger"))


class Recorder:
    def __init__(self, platform: Platform, channel: Channel) -> None:
        self.platform = platform
        self.channel = channel
        self.clicks: list[Click] = []
        self.forms: list[FilledForm] = []
        self.deletions: list[tuple[str, str]] = []  # The chat and the id of each deleted message.
        self.moves: list[tuple[str, str]] = []
        self.notices: list[tuple[Address, str]] = []
        self.state: dict[str, str] = {}  # What the channel has stored.
        self.faults: list[Exception] = []  # The errors of the events that could not be read.
        self.error: Exception | None = None  # If set, it is raised instead of storing an event.
        self.storing = asyncio.Event()  # Clear this event to make every call wait.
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

    def restarted(self) -> "Recorder":
        """Return a recorder of a new instance of the channel, which has the same stored state."""
        recorder = Recorder(self.platform, self.platform.channel(self.channel.name))
        recorder.state = self.state
        return recorder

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
        line = f"Noted <{click.data}>"
        if click.address is None:
            return line
        await self.channel.send(click.address, Part(line), (), key=click.id, doubtful=False)
        return ""

    async def submit(self, form: FilledForm) -> FormResult:
        self.forms.append(form)
        await self._store()
        return FormResult(True)

    async def invited(self, invitation: Invitation) -> bool:
        return True

    async def notify(self, address: Address, user: str, text: str, *, key: str) -> None:
        self.notices.append((address, text))
        await self._store()

    async def load_state(self) -> dict[str, str]:
        return dict(self.state)

    async def save_state(self, changes: Mapping[str, StateEntry | None]) -> None:
        for name, entry in changes.items():
            if entry is None:
                self.state.pop(name, None)
            else:
                self.state[name] = entry.value

    async def _store(self) -> None:
        await self.storing.wait()
        if self.error:
            raise self.error

    async def next(self) -> Incoming:
        return await asyncio.wait_for(self._messages.get(), TIMEOUT)

    async def hear(self, post: Post) -> Incoming:
        """Wait until the channel passes on this message, skipping any earlier messages."""
        while (incoming := await self.next()).id != post.id:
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
        """Start listening, and return once connected. An error from `listen` is raised here."""
        self._connected.clear()
        self._listening = asyncio.create_task(self.channel.listen(self))
        connected = asyncio.create_task(self._connected.wait())
        await asyncio.wait(
            [self._listening, connected], timeout=TIMEOUT, return_when=asyncio.FIRST_COMPLETED
        )
        connected.cancel()
        if not self._connected.is_set():
            await self.ended()

    async def ended(self) -> None:
        """Wait for `listen` to end, and raise its error."""
        assert self._listening is not None
        await asyncio.wait_for(self._listening, TIMEOUT)

    async def stop(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
            await asyncio.gather(self._listening, return_exceptions=True)
