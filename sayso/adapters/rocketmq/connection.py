"""Runs one of RocketMQ's blocking clients in a thread, and replaces it after any failure."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from sayso.adapters.rocketmq.internals import (
    ClientException,
    Consumer,
    Producer,
    grpc,
    protocol,
    rocketmq,
)

C = TypeVar("C", Producer, Consumer)
T = TypeVar("T")

REQUEST_SECONDS = 3
MAX_REASON_CHARACTERS = 300


class Failure(Exception):
    """A request to the broker failed. The message gives the cause."""


@dataclass(frozen=True, slots=True)
class Access:
    """Where the broker is, and what Sayso uses there."""

    endpoints: tuple[str, ...]
    topic: str
    group: str
    namespace: str = ""
    access_key: str = field(default="", repr=False)
    secret_key: str = field(default="", repr=False)
    tls: bool = False

    def configuration(self) -> Any:
        credentials = rocketmq.Credentials(self.access_key, self.secret_key)
        endpoints = ";".join(self.endpoints)
        return rocketmq.ClientConfiguration(endpoints, credentials, self.namespace, REQUEST_SECONDS)


class Connection(Generic[C]):
    """A client that starts when it is first used.

    A client cannot be kept after a failure: a proxy that restarts forgets the client's settings,
    and the client sends them again only every five minutes.
    """

    def __init__(self, access: Access, create: Callable[[], C]) -> None:
        self._access = access
        self._create: Callable[[], C] = create
        self._client: C | None = None
        self._closed = False
        self._lock = threading.Lock()  # Held while a client starts or stops.
        # The client sets its thread's event loop, so it cannot borrow one of asyncio's threads.
        self._thread = ThreadPoolExecutor(1, "rocketmq")

    async def run(self, job: Callable[[C], T]) -> T:
        """Run a job with the started client, or raise `Failure`."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, job)

    async def close(self) -> None:
        """Stop the client, which also ends a job that is waiting for the broker."""
        self._closed = True
        await asyncio.to_thread(self._stop)
        self._thread.shutdown(wait=False)

    def _run(self, job: Callable[[C], T]) -> T:
        try:
            with self._lock:
                if self._closed:
                    raise Failure("the queue is closed")
                if (client := self._client) is None:
                    client = self._client = self._create()
                    client.start(self._access.topic)
            return job(client)
        except Exception as error:  # The client raises plain `Exception` too.
            self._stop()
            raise Failure(_describe(error, self._access)) from error

    def _stop(self) -> None:
        with self._lock:
            client, self._client = self._client, None
            if client:
                client.stop()


def _describe(error: Exception, access: Access) -> str:
    """Return the cause of an error, followed by the broker's or the library's own words."""
    cause, words = "", str(error) or type(error).__name__
    if isinstance(error, grpc.RpcError):
        words = error.details() or error.code().name
        cause = {
            grpc.StatusCode.UNAVAILABLE: "it cannot be reached",
            grpc.StatusCode.DEADLINE_EXCEEDED: "it does not answer",
            grpc.StatusCode.UNIMPLEMENTED: "it is not the proxy of RocketMQ 5",
        }.get(error.code(), "")
    elif isinstance(error, ClientException):
        words, code = str(error.args[0]), protocol.Code
        cause = {
            code.UNAUTHORIZED: "it refused access_key or secret_key",
            code.FORBIDDEN: "a permission is missing",
            code.TOPIC_NOT_FOUND: f"the topic {access.topic} does not exist",
            code.CONSUMER_GROUP_NOT_FOUND: f"the consumer group {access.group} does not exist",
            code.TOO_MANY_REQUESTS: "it limits the rate of requests",
        }.get(error.code, "")
        if "accept message types" in words:
            return f"the topic {access.topic} must have the message type NORMAL"
        if access.access_key:  # The broker may name the user, and `/readyz` is public.
            words = words.replace(access.access_key, "***")
    words = " ".join(words.split())[:MAX_REASON_CHARACTERS].rstrip(".")
    return f"{cause} ({words})" if cause else words
