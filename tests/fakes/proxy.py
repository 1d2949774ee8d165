"""A proxy on loopback that wants a password, speaks HTTP and SOCKS5, and leads only to loopback."""

import asyncio
import base64
import contextlib
import socket
from urllib.parse import quote, urlsplit

USER, PASSWORD = "office", "p@ss/word-of-the-proxy"


class FakeProxy:
    def __init__(self):
        self.ports = set()  # From which it has connected onward.
        self.working = True
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self.stop_working()

    def url(self, scheme="http", password=PASSWORD):
        return f"{scheme}://{USER}:{quote(password, safe='')}@{self.address}"

    async def stop_working(self):
        self.working = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        self._tasks.add(asyncio.create_task(self._serve(reader, writer)))

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            if not self.working:
                return
            first = await reader.readexactly(1)
            asked = await (
                _socks(reader, writer) if first == b"\5" else _http(first, reader, writer)
            )
            if asked and asked[0] == "127.0.0.1":
                far_reader, far_writer = await asyncio.open_connection(*asked[:2])
                self.ports.add(far_writer.get_extra_info("sockname")[1])
                far_writer.write(asked[2])
                await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))


async def _http(first, reader, writer):
    head = first + await reader.readuntil(b"\r\n\r\n")
    method, target, _ = head.decode().split(" ", 2)
    if base64.b64encode(f"{USER}:{PASSWORD}".encode()) not in head:
        writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
        return None
    if "localhost" in target:
        writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        return None
    if method == "CONNECT":
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        target, head = f"//{target}", b""
    return urlsplit(target).hostname, urlsplit(target).port, head


async def _socks(reader, writer):
    async def counted():
        return await reader.readexactly((await reader.readexactly(1))[0])

    await counted()
    writer.write(b"\5\2")
    await reader.readexactly(1)
    known = (await counted(), await counted()) == (USER.encode(), PASSWORD.encode())
    writer.write(b"\1\0" if known else b"\1\1")
    named = (await reader.readexactly(4))[3] == 3
    host = (await counted()).decode() if named else socket.inet_ntoa(await reader.readexactly(4))
    port = int.from_bytes(await reader.readexactly(2))
    writer.write(b"\5\0\0\1" + bytes(6))
    return (host, port, b"") if known else None


async def _pump(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
