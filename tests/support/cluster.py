"""Several nodes as real processes, each with a relay of its own to each server."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
from urllib.parse import urlsplit

from tests.support.api import Api, eventually
from tests.support.process import Process
from tests.support.relay import Relay

LONG = "10m"  # A lease that no test could wait out, and no busy machine lets lapse.
SHORT = "2s"


class Node:
    def __init__(self, world, port, to_database, to_redis):
        self.to_database, self.to_redis = to_database, to_redis
        self.api = Api(world.api.http, f"http://127.0.0.1:{port}")
        self.skew = multiprocessing.RawValue("d")
        self.process, self.port, self._world = None, port, world
        self.config, self.own_settings = world.folder / f"node-{port}.toml", {}

    def write_settings(self):
        self._world.write_settings(self.config, self.port, **self.own_settings)

    def launch(self):
        arguments = "serve", "--config", self.config.name
        self.process = Process(self._world.folder, *arguments, skew=self.skew)

    async def start(self):
        self.launch()
        await self.ready()

    async def ready(self):
        async def answers():
            assert self.process.alive, self.process.output
            return await self.api.is_ready()

        await eventually(answers, 60)

    async def health(self):
        return await self.api.ask("GET", "/readyz")

    @property
    def lease(self):
        """Its id in the database, if it has one."""
        found = self._world.rows(f"SELECT id FROM nodes WHERE name LIKE '%:{self.port}'")
        return found[0][0] if found else None

    @property
    def holds(self):
        query = "SELECT channel FROM channel_leases JOIN nodes ON id = node WHERE name LIKE '%:{}'"
        return sorted(channel for [channel] in self._world.rows(query.format(self.port)))

    def end_lease(self):
        """In place of waiting for it."""
        self._world.rows(f"UPDATE nodes SET expires_at = 0 WHERE name LIKE '%:{self.port}'")

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)


class Cluster:
    def __init__(self, world, redis):
        self.world, self.redis, self.nodes = world, redis, []
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        async with self._stack:
            await asyncio.gather(*(node.process.kill() for node in self.nodes if node.process))

    async def add(self, lease=LONG, **settings):
        """A node that has its settings, and has not been started."""
        # Bound and never listening, this keeps the port from others while the node is down.
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        database = urlsplit(self.world.database_url)
        to_database = await self._stack.enter_async_context(Relay(database.port))
        url = f"postgresql://sayso@127.0.0.1:{to_database.port}{database.path}"
        own, to_redis = {"database_url": url, "cluster": {"lease": lease}}, None
        if self.redis:
            to_redis = await self._stack.enter_async_context(Relay(self.redis.port))
            own["redis_url"] = f"redis://127.0.0.1:{to_redis.port}/0"
        self.nodes.append(node := Node(self.world, holder.getsockname()[1], to_database, to_redis))
        node.own_settings = own | settings
        node.write_settings()
        return node

    async def node(self, lease=LONG, **settings):
        await (node := await self.add(lease, **settings)).start()
        return node

    async def start(self, count, lease=LONG, **settings):
        """All at once."""
        return await asyncio.gather(*(self.node(lease, **settings) for _ in range(count)))

    def holder(self, channel):
        return next((node for node in self.nodes if channel in node.holds), None)

    async def settles(self, *counts):
        """Wait until the running nodes hold these numbers of channels, and all are connected."""
        running = [node for node in self.nodes if node.process and node.process.alive]
        await eventually(lambda: sorted(len(node.holds) for node in running) == sorted(counts), 60)

        async def connected(node):
            return set((await node.health())["data"]["channels"].values()) == {"ok"}

        for node in running:
            await eventually(lambda node=node: connected(node), 60)
