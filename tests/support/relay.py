"""The network between a node and one of our servers, on loopback, with ways to fail."""

import asyncio
import contextlib
from dataclasses import dataclass, field


@dataclass
class Trap:
    request: bytes
    answer: bytes | None
    hang: bool
    sprung: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    def __init__(self, server_port):
        self._server_port = server_port
        self._flowing, self._refusing = asyncio.Event(), False
        self._flowing.set()
        self._connections = set()
        self._trap = None

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.reset()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def silence(self):
        """Nothing gets through, and neither end is told. What was sent arrives after `mend`."""
        self._flowing.clear()

    def reset(self):
        """End every connection, and each new one."""
        self._refusing = True
        for connection in self._connections:
            connection.cancel()

    def mend(self):
        self._refusing = False
        self._flowing.set()

    def trap(self, request, answer=None, *, hang=False):
        """Once, cut a connection in place of passing on these bytes of a request; or, given
        `answer`, those of what the server sends after it. With `hang`, it only falls silent."""
        self._trap = Trap(request, answer, hang)
        return self._trap.sprung

    def _accept(self, reader, writer):
        if self._refusing:
            writer.transport.abort()
            return
        self._connections.add(connection := asyncio.create_task(self._carry(reader, writer)))
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _carry(self, from_node, to_node):
        armed = None

        async def pump(reader, writer):
            nonlocal armed
            with contextlib.suppress(OSError):
                while data := await reader.read(2**18):
                    await self._flowing.wait()
                    if (trap := self._trap) and reader is from_node and trap.request in data:
                        armed = trap
                    due = trap and armed is trap
                    if due and (
                        not trap.answer or (reader is not from_node and trap.answer in data)
                    ):
                        self._trap = None
                        trap.sprung.set()
                        if trap.hang:
                            hung.set()
                        return
                    writer.write(data)
                    await writer.drain()

        with contextlib.suppress(OSError):
            await self._flowing.wait()
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
            hung = asyncio.Event()
            ways = (from_node, to_server), (from_server, to_node)
            pumps = [asyncio.create_task(pump(*way)) for way in ways]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
                for task in pumps:
                    task.cancel()
                await (asyncio.Future() if hung.is_set() else self._flowing.wait())
            finally:
                for task in pumps:
                    task.cancel()
                to_server.close()
