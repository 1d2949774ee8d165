"""The nodes and Redis on the Connections page."""

import asyncio
import socket

import pytest

from tests.fakes.model import Reply
from tests.support.api import eventually
from tests.support.team import client, says
from tests.support.world import World
from tests.web.test_console import read, said

PAGE = "/console/connections"


@pytest.fixture
def database_url(postgres):
    return postgres.database()


async def test_nodes_are_shown_with_what_they_hold_and_only_to_those_who_host(world, redis):
    async def nodes():
        found = (await read(other.api, PAGE)).xpath("//tbody[@id='nodes']/tr")
        return {
            int(said(row, "td/b")[0].removeprefix(f"{socket.gethostname()}:")): (
                said(row, "td[1]/span") + said(row, "td[2]/*") + said(row, "td[3]")
            )
            for row in found
        }

    async def show(expected):
        async def same():
            return await nodes() == expected

        await eventually(same)

    async def about_redis():
        return said(await read(other.api, PAGE), "//*[@id='redis']/div")[0]

    async def redis_is_missed():
        return f"Not workingRedis at 127.0.0.1:{redis.port} cannot be used" in await about_redis()

    im, go = await world.platform("telegram"), asyncio.Event()
    world.model.on("slow", Reply("at last", before=go))
    shared = {"redis_url": redis.url(), "cluster": {"lease": "10m"}}
    await world.start(**shared)
    (folder := world.folder / "other").mkdir()
    (folder / "data").symlink_to(world.data)
    async with World(folder, world.database_url) as other:
        await other.start(channels=world.channels, **shared)
        await im.say(im.admin, "slow")
        spare = ["This one", "Stands by for telegram", "Idle"]
        await show({world.port: ["telegram", "1 running"], other.port: spare})
        assert await about_redis() == "Connected"
        foreign = await read(await client(world, "boss", "admin", "acme"), PAGE)
        assert said(foreign, "//*[@id='nodes' or @id='redis']") == []
        go.set()
        await im.wait_for(says("at last"))

        redis.stop()
        await eventually(redis_is_missed)
        await world.stop()
        await show({other.port: ["This one", "telegram", "Idle"]})
