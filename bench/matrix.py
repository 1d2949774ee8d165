"""The gateway's CPU time for a turn on Matrix, beside Telegram.

.venv/bin/python -m bench.matrix [CHATS] [TURNS]

Matrix runs on a real Synapse, which `make synapse` installs. Each chat sends its next message as
soon as the last one is answered. Only the gateway's own process is measured. Synapse is much
slower than the simulated Telegram, so fewer turns share a commit. Telegram is therefore measured
again at Synapse's pace.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import nio
from nio.store import SqliteMemoryStore

from bench.scale import cpu_seconds
from bench.slack import process
from bench.stage import Model, Telegram
from tests.support.matrix import ENCRYPTION
from tests.support.synapse import Synapse
from tests.support.world import toml

numbers = itertools.count()
logging.getLogger("nio").setLevel(logging.ERROR)


class Person:
    def __init__(self, synapse):
        login = synapse.register(f"person{next(numbers)}", "Someone")
        self.client = nio.AsyncClient(synapse.url, config=nio.AsyncClientConfig(SqliteMemoryStore))
        self.client.restore_login(login["user_id"], login["device_id"], login["access_token"])

    async def open_chat(self, bot, encrypted):
        if encrypted:
            await self.client.keys_upload()
        state = [ENCRYPTION] if encrypted else []
        made = await self.client.room_create(is_direct=True, invite=[bot], initial_state=state)
        self.room = made.room_id
        await self.client.sync()

    async def turn(self):
        number = next(numbers)
        content = {"msgtype": "m.text", "body": f"hi no{number}x"}
        await self.client.room_send(self.room, "m.room.message", content, None, True)
        while True:
            news = (await self.client.sync(30_000)).rooms.join.values()
            if any(f"end{number}x" in str(e.source) for room in news for e in room.timeline.events):
                return


@contextlib.contextmanager
def gateway(model, channel):
    settings = {
        "server": {"port": 0},
        "models": {"default": model.settings},
        "channels": {"chat": channel | {"allow": ["*"]}},
    }
    with tempfile.TemporaryDirectory() as folder:
        lines = (f"{key} = {toml(value)}\n" for key, value in settings.items())
        Path(folder, "sayso.toml").write_text("".join(lines))
        variables = {"HOME": folder, "PATH": os.environ["PATH"], "PYTHONPATH": str(Path.cwd())}
        with process(sys.executable, "-m", "sayso", "serve", cwd=folder, env=variables) as pid:
            yield pid


async def measure(name, pid, chats, turns):
    """Each of `chats` takes one turn when it is called. The first turn of each is not counted."""

    async def talk(turn, count):
        for _ in range(count):
            await turn()

    await asyncio.gather(*(talk(turn, 1) for turn in chats))
    began, before = time.monotonic(), cpu_seconds(pid)
    await asyncio.gather(*(talk(turn, turns) for turn in chats))
    count, seconds = len(chats) * turns, time.monotonic() - began
    cost = (cpu_seconds(pid) - before) * 1000 / count
    print(f"{name}: {cost:.2f} ms of CPU a turn, at {count / seconds:.0f} turns a second")
    return cost, count / seconds


async def on_telegram(model, chats, turns, per_second=None):
    in_turn = asyncio.Lock()

    async def turn(person):
        if per_second:
            async with in_turn:
                await asyncio.sleep(1 / per_second)
        await telegram.turn(person)

    async with Telegram() as telegram:
        with gateway(model, telegram.settings) as pid:
            await telegram.connected(120)
            people = [partial(turn, n + 1) for n in range(chats)]
            return await measure("Telegram", pid, people, turns)


async def on_matrix(model, synapse, chats, turns, encrypted):
    bot = synapse.register(f"bot{next(numbers)}", "Sayso")
    channel = {"type": "matrix", "homeserver": synapse.url, "token": bot["access_token"]}
    people = [Person(synapse) for _ in range(chats)]
    with gateway(model, channel) as pid:
        for person in people:
            await person.open_chat(bot["user_id"], encrypted)
        rooms = "GET", "/_matrix/client/v3/joined_rooms", None, bot["access_token"]
        while len(synapse.call(*rooms)["joined_rooms"]) < chats:
            await asyncio.sleep(0.5)
        name = "Matrix, encrypted" if encrypted else "Matrix"
        result = await measure(name, pid, [person.turn for person in people], turns)
    await asyncio.gather(*(person.client.close() for person in people))
    return result


async def main(chats=100, turns=5):
    async with Model() as model:
        fastest, _ = await on_telegram(model, chats, turns)
        with Synapse() as synapse:
            cost, pace = await on_matrix(model, synapse, chats, turns, encrypted=False)
            paced, _ = await on_telegram(model, chats, turns, pace)
            print(f"Matrix: {cost / fastest:.2f} times Telegram, {cost / paced:.2f} at equal pace")
            await on_matrix(model, synapse, chats, turns, encrypted=True)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
