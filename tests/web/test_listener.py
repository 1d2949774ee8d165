"""The port, as the web server is loaded behind it and stopped."""

import asyncio
import threading

import pytest
from quart import Quart

from sayso.web.listener import Port
from sayso.web.server import UvicornServer
from tests.support.api import PATIENCE

REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


async def test_a_stop_ends_the_connections_though_the_serving_task_was_cancelled():
    """As it is when another of the gateway's tasks dies."""
    with Port("127.0.0.1", 0) as port:
        serving = asyncio.create_task(port.serve(lambda: UvicornServer(Quart(__name__))))
        reader, writer = await asyncio.open_connection("127.0.0.1", port.number)
        writer.write(REQUEST)
        await reader.readuntil(b"404")
        serving.cancel()
        await port.stop()
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection("127.0.0.1", port.number)
        await asyncio.wait_for(reader.read(), PATIENCE)
        writer.close()


async def test_a_stop_does_not_wait_for_the_server_to_load():
    loading, loaded = threading.Event(), threading.Event()

    def load():
        loading.set()
        loaded.wait(PATIENCE)
        return UvicornServer(Quart(__name__))

    with Port("127.0.0.1", 0) as port:
        serving = asyncio.create_task(port.serve(load))
        _, writer = await asyncio.open_connection("127.0.0.1", port.number)
        await asyncio.to_thread(loading.wait, PATIENCE)
        await port.stop()
        serving.cancel()
        await asyncio.wait([serving])
    loaded.set()
    writer.close()
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", port.number)
