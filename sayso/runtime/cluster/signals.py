"""Sends signals to other nodes over the bus, and handles the signals that they send."""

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

FORWARD_SECONDS = 2.5  # Slack expects its answer within three seconds.
NO_ANSWER = 503, "The node that holds this channel did not answer. Send the event again."


class Signals:
    def __init__(self, bus: Bus | None) -> None:
        self.name = new_id()[-10:]  # Identifies this process. Each of its lease ids adds a suffix.
        # By signal name. Each takes the sender, and then the signal's arguments.
        self.handlers: dict[str, Callable[..., object]] = {}
        self._bus = bus
        self._awaited: dict[str, asyncio.Future[Reply]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, node: LocalNode, poll_now: Callable[[], None]) -> None:
        """Register the handlers for a node's standard signals."""
        self._node = node
        self.handlers |= {
            "look": lambda _: poll_now(),
            "wake": lambda _, session_id: node.dispatcher.wake(session_id),
            "interrupt": lambda _, session, run: node.dispatcher.interrupt(session, run),
            "deliver": self._on_deliver,
            "posted": self._on_posted,
            "answered": self._on_answered,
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
        """Pass a webhook request to the node that holds its channel, and wait for the reply."""
        answer = self._awaited[key := new_id()] = asyncio.Future[Reply]()
        self.send("posted", key, channel, dict(headers), base64.b64encode(body).decode(), to=node)
        try:
            return await asyncio.wait_for(answer, FORWARD_SECONDS if self._bus else 0)
        except TimeoutError:
            return NO_ANSWER
        finally:
            del self._awaited[key]

    def _receive(self, signal: Signal) -> None:
        try:
            sender, kind, *arguments = signal
            if sender != self.name and kind in self.handlers:  # A newer node may know more kinds.
                self.handlers[kind](sender, *arguments)
        except Exception as error:
            self._node.faults.report("a signal from another node", error)

    def _on_deliver(self, sender: str, address: Json) -> None:
        if channel_sender := self._node.senders.get(address["channel"]):
            channel_sender.deliver(Address(**address))

    def _on_posted(self, sender: str, key: str, channel: str, headers: Any, body: str) -> None:
        async def answer() -> None:
            reply = NO_ANSWER
            with (
                contextlib.suppress(StoreUnavailable),
                self._node.faults.isolate(f"a forwarded event of {channel}"),
            ):
                managed = self._node.channels[channel]
                reply = await managed.posted(headers, base64.b64decode(body))
            self.send("answered", key, *reply, to=sender)

        self._tasks.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._tasks.discard)

    def _on_answered(self, sender: str, key: str, status: int, text: str) -> None:
        if (answer := self._awaited.get(key)) and not answer.done():
            answer.set_result((status, text))
