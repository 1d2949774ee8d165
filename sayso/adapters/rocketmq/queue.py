"""The queue on RocketMQ. Losing its messages loses no work, which is in the store."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from sayso.adapters.rocketmq.connection import Access, C, Connection, Failure
from sayso.adapters.rocketmq.internals import Consumer, Producer, rocketmq
from sayso.runtime.core.tasks import cancel_and_wait

log = logging.getLogger(__name__)

# The tags of messages. Nodes subscribe only to offers, so nobody receives a check.
OFFER, CHECK = "sayso-offer", "sayso-check"
MAX_UNSENT = 10_000
WAIT_SECONDS, INVISIBLE_SECONDS = 5, 10  # The least that a proxy allows by default.
RETRY_SECONDS = 1


class RocketMqQueue:
    """Implements `Queue` as a topic that all nodes read as one consumer group."""

    name = "RocketMQ"

    def __init__(self, access: Access) -> None:
        self._topic, self._label = access.topic, f"RocketMQ at {', '.join(access.endpoints)}"
        settings, tls = access.configuration(), access.tls
        offers = {access.topic: rocketmq.FilterExpression(OFFER)}
        self._producer = Connection(access, lambda: Producer(settings, [*offers], tls_enable=tls))
        self._consumer = Connection(
            access, lambda: Consumer(settings, access.group, offers, WAIT_SECONDS, tls_enable=tls)
        )
        self._failures: dict[object, str] = {}  # By connection, since one can fail by itself.
        self._unsent: deque[tuple[str, str]] = deque()
        self._received: deque[str] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._receiver: asyncio.Task[None] | None = None

    @property
    def problem(self) -> str | None:
        reason = next(iter(self._failures.values()), None)
        return reason and f"{self._label} cannot be used: {reason}."

    async def check(self) -> str | None:
        """Return the reason why offers cannot be sent or received, if there is one."""
        sent, _ = await asyncio.gather(
            self._attempt(self._producer, partial(self._send, CHECK, "check")),
            self._attempt(self._consumer, lambda consumer: consumer.check_group(self._topic)),
        )
        if not sent:  # Keep trying, so that the problem clears even if no offer is made.
            self._enqueue(CHECK, "check")
        return self.problem

    def offer(self, session_id: str) -> None:
        self._enqueue(OFFER, session_id)

    async def take(self) -> str:
        while not self._received:
            self._receiver = self._receiver or asyncio.create_task(self._receive(), name="rocketmq")
            # A request cannot be withdrawn. If this caller leaves, the next gets its result.
            await asyncio.shield(self._receiver)
        return self._received.popleft()

    async def close(self) -> None:
        if self._sender and not self._failures:
            await asyncio.wait([self._sender], timeout=RETRY_SECONDS)
        await cancel_and_wait(filter(None, (self._sender, self._receiver)))
        await asyncio.gather(self._producer.close(), self._consumer.close())

    def _enqueue(self, tag: str, body: str) -> None:
        if len(self._unsent) < MAX_UNSENT:
            self._unsent.append((tag, body))
        self._sender = self._sender or asyncio.create_task(self._send_all(), name="rocketmq")

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                if await self._attempt(self._producer, partial(self._send, *self._unsent[0])):
                    self._unsent.popleft()
                else:
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._sender = None

    async def _receive(self) -> None:
        try:
            if not await self._attempt(self._consumer, self._receive_one):
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._receiver = None

    async def _attempt(self, connection: Connection[C], job: Callable[[C], object]) -> bool:
        """Run a job in the connection's thread, record how it ended, and return if it worked."""
        try:
            await connection.run(job)
        except Failure as failure:
            worked = not self._failures
            self._failures[connection] = str(failure)
            if worked:
                log.warning("%s Work goes on, more slowly.", self.problem)
            return False
        if self._failures.pop(connection, None) and not self._failures:
            log.warning("%s works again.", self._label)
        return True

    def _send(self, tag: str, body: str, producer: Producer) -> None:
        message = rocketmq.Message()
        message.topic, message.tag, message.body = self._topic, tag, body.encode()
        producer.send(message)

    def _receive_one(self, consumer: Consumer) -> None:
        # One at a time, so that a burst of offers spreads over the nodes.
        for message in consumer.receive(1, INVISIBLE_SECONDS):
            # This need not wait for the run, because the store shows which work is unfinished.
            consumer.ack(message)
            if b"\0" in message.body:  # PostgreSQL would refuse to look for such an id.
                log.warning("Something other than Sayso sends offers to its topic in RocketMQ.")
            else:
                self._received.append(message.body.decode(errors="replace"))
