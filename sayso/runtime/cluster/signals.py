"""What nodes say to each other, and what a node does when it hears it."""

import asyncio
import base64
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.values import Address, Json, new_id
from sayso.runtime.node.channels import Reply
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.cluster import Bus, Signal

FORWARD_SECONDS = 2.5  # Of the three in which Slack wants its answer.
UNREACHED = 503, "The node that holds this channel did not answer. Send the event again."


class Signals:
    def __init__(self, bus: Bus | None) -> None:
        self.name = new_id()[-10:]  # This process's. Each lease that it takes adds a suffix.
        self.handlers: dict[str, Callable[..., object]] = {}  # Given the sender, and the rest.
        self._bus = bus
        self._awaited: dict[str, asyncio.Future[Reply]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, node: LocalNode, look: Callable[[], None]) -> None:
        self._node = node
        self.handlers |= {
            "look": lambda _: look(),
            "wake": lambda _, session_id: node.dispatcher.wake(session_id),
            "interrupt": lambda _, session, run: node.dispatcher.interrupt(session, run),
            "deliver": self._deliver,
            "posted": self._posted,
            "answered": self._answered,
        }

    async def run(self) -> None:
        if self._bus:
            await self._bus.listen(self.name, self._receive)

    def send(self, *signal: object, to: str | None = None) -> None:
        if self._bus:
            self._bus.send([self.name, *signal], to and to.partition(".")[0])

    async def forward(
        self, node: str, channel: str, headers: Mapping[str, str], body: bytes
    ) -> Reply:
        answer = self._awaited[key := new_id()] = asyncio.Future[Reply]()
        self.send("posted", key, channel, dict(headers), base64.b64encode(body).decode(), to=node)
        try:
            return await asyncio.wait_for(answer, FORWARD_SECONDS if self._bus else 0)
        except TimeoutError:
            return UNREACHED
        finally:
            del self._awaited[key]

    def _receive(self, signal: Signal) -> None:
        try:
            sender, kind, *arguments = signal
            if sender != self.name and kind in self.handlers:  # A newer node may know more kinds.
                self.handlers[kind](sender, *arguments)
        except Exception as error:
            self._node.faults.report("a signal from another node", error)

    def _deliver(self, sender: str, address: Json) -> None:
        if channel_sender := self._node.senders.get(address["channel"]):
            channel_sender.deliver(Address(**address))

    def _posted(self, sender: str, key: str, channel: str, headers: Any, body: str) -> None:
        async def answer() -> None:
            reply = UNREACHED
            with (
                contextlib.suppress(StoreUnavailable),
                self._node.faults.contained(f"a forwarded event of {channel}"),
            ):
                duty = self._node.channels[channel]
                reply = await duty.posted(headers, base64.b64decode(body))
            self.send("answered", key, *reply, to=sender)

        self._tasks.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._tasks.discard)

    def _answered(self, sender: str, key: str, status: int, text: str) -> None:
        if (answer := self._awaited.get(key)) and not answer.done():
            answer.set_result((status, text))
