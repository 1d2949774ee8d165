"""All that surrounds a gateway in a test: a folder, a model, chat platforms and an HTTP client."""

import asyncio
import contextlib
import json
import shutil
import socket
import sqlite3

import aiohttp
import psycopg

from sayso import app, config
from sayso.adapters.store import database
from sayso.adapters.store.postgres import database as postgres
from sayso.runtime.core.secrets import Secrets
from sayso.wiring.startup_messages import greet
from tests.fakes.discord import FakeDiscord
from tests.fakes.model import FakeModel, call
from tests.fakes.slack import FakeSlack
from tests.fakes.telegram import FakeTelegram
from tests.support import servers
from tests.support.api import ADMIN_TOKEN, Api, eventually
from tests.support.process import Process

PLATFORMS = {"telegram": FakeTelegram, "slack": FakeSlack, "discord": FakeDiscord}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(toml(item) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def allow(tool, **match):
    return {"tool": tool, "match": match, "action": "allow"}


def mark(name, then=""):
    """A call whose every run leaves a line in the file `name`; `World.marks` counts them."""
    return call("shell", command=f"echo ran >> {name}{then}")


class World:
    def __init__(self, folder, database_url=None):
        self.database_url = database_url
        self.folder, self.data = folder, folder / "data"
        self.config = folder / "sayso.toml"
        self.model = FakeModel()
        self.channels, self.platforms = {}, []
        self.said = []  # What an in-process gateway printed.
        self.gateway = self.process = self._serving = None
        self._stack = contextlib.AsyncExitStack()
        self._settings = (
            {"database_url": database_url, "cluster": {"lease": "10m"}} if database_url else {}
        )

    async def __aenter__(self):
        await self._stack.enter_async_context(self.model)
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        http = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        await self._stack.enter_async_context(http)
        # Bound and never listening, this keeps the port from other tests across restarts.
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self.port = holder.getsockname()[1]
        self.api = Api(http, f"http://127.0.0.1:{self.port}")
        return self

    async def __aexit__(self, *_):
        async with self._stack:
            await self.stop()

    @property
    def violations(self):
        """What a real model or platform would have refused."""
        return [v for fake in (self.model, *self.platforms) for v in fake.violations]

    async def platform(self, kind, **settings):
        """A platform with an admin, twenty members and a stranger. Its channel is named `kind`."""
        fake = await self._stack.enter_async_context(PLATFORMS[kind]())
        fake.admin, fake.stranger = fake.user(1), fake.user(99)
        fake.members = [fake.user(number) for number in range(2, 22)]
        fake.member = fake.members[0]
        people = {"admins": [fake.admin], "allow": fake.members}
        self.channels[kind] = fake.settings | people | settings
        self.platforms.append(fake)
        return fake

    async def matrix(self, synapse, *, encrypted=True, **settings):
        """Matrix on a real server, with an admin. Its channel is named `matrix`."""
        from tests.support.matrix import Matrix  # Only these tests pay for importing nio.

        im = await self._stack.enter_async_context(Matrix(synapse, encrypted=encrypted))
        im.admin = im.user(1)
        self.channels["matrix"] = im.settings | {"admins": [im.admin]} | settings
        self.platforms.append(im)
        return im

    def configure(self, **settings):
        """Write the settings file. What is given here also holds for later starts."""
        self._settings |= settings
        self.write_settings(self.config, self.port)

    def write_settings(self, path, port, /, **own):
        table = {
            "data_dir": "data",
            "models": {"default": self.model.settings},
            "channels": self.channels,
            "shell": {"sandbox": "off"},
            "web": {"search_url": self.model.url},  # No test may reach the real search service.
        }
        table |= self._settings | own
        server = {"port": port, "admin_token": ADMIN_TOKEN, "drain": "100ms"}
        table["server"] = server | table.get("server", {})
        path.write_text("".join(f"{k} = {toml(v)}\n" for k, v in table.items()))

    async def start(self, *, ready=True, **settings):
        """Run the gateway in this process, in place of any earlier one."""
        await self.stop()
        self.configure(**settings)
        loaded, started = config.load(self.config, {}), asyncio.Event()
        self._stopping = asyncio.Event()

        async def serve():
            async with app.running(loaded, Secrets(loaded.secrets), self.said.append) as gateway:
                self.gateway, self.engine = gateway, gateway.engine
                await greet(
                    self.engine, gateway.settings, gateway.url, self.said.append, watched=True
                )
                started.set()
                await self._stopping.wait()

        self._serving = asyncio.create_task(serve())
        self._serving.add_done_callback(lambda _: started.set())
        await started.wait()
        if self._serving.done():
            await self.stop()
        if ready:
            await eventually(self.api.is_ready)
            # A write through `rows` holds up the loop, so the start's own writes must be over.
            await self.engine.write(lambda _: None)
        return self.api

    async def spawn(self, *, doom=None, variables=(), **settings):
        """Run `sayso serve` as a process. An earlier one gets `kill -9`."""
        await self.stop()
        self.configure(**settings)
        self.process = Process(self.folder, "serve", doom=doom, variables=variables)

        async def ready():
            assert self.process.alive, self.process.output
            return await self.api.is_ready()

        await eventually(ready)
        return self.api

    async def stop(self):
        if self.process:
            await self.process.kill()
            if self.database_url:  # In place of waiting for its lease to end.
                with contextlib.suppress(psycopg.Error):
                    self.rows(f"UPDATE nodes SET expires_at = 0 WHERE name LIKE '%:{self.port}'")
        if serving := self._serving:
            self._serving = None
            self._stopping.set()
            await serving

    async def command(self, *arguments, **surroundings):
        """Run another `sayso` command to its end. Returns its exit status and its output."""
        process = Process(self.folder, *map(str, arguments), **surroundings)
        return await process.exited(), process.output

    def wipe(self):
        """As if nothing had ever run here."""
        if self.data.exists():
            shutil.rmtree(self.data)
        if self.database_url:
            servers.empty(self.database_url)

    def transaction(self, *, write=False):
        """On the database itself, which is made ready if no gateway has done so."""
        self.data.mkdir(exist_ok=True)
        kind, place = (
            (postgres, self.database_url)
            if self.database_url
            else (database, self.data / "sayso.db")
        )
        kind.prepare(place)
        return kind.transaction(place, write=write)

    def rows(self, query):
        if self.database_url:
            return servers.query(self.database_url, query)
        with contextlib.closing(sqlite3.connect(self.data / "sayso.db")) as file, file:
            return file.execute(query).fetchall()

    def audit_entries(self):
        """The kind, actor and facts of each entry, also of those that are not linked yet."""
        rows = self.rows(
            "SELECT 0, seq, kind, actor, facts FROM audit "
            "UNION ALL SELECT 1, id, entry, '', '' FROM audit_queue ORDER BY 1, 2"
        )
        return [
            json.loads(kind) if queued else {"kind": kind, "actor": actor, "facts": facts}
            for queued, _, kind, actor, facts in rows
        ]

    async def audit_linked(self):
        await eventually(lambda: not self.rows("SELECT 1 FROM audit_queue"))

    async def all_sent(self):
        await eventually(lambda: not self.rows("SELECT 1 FROM outbox WHERE status = 'pending'"))

    def marks(self, name):
        files = (self.data / "workspaces").glob(f"*/{name}")
        return sum(len(file.read_text().splitlines()) for file in files)
