"""Nodes and commands behind a real PgBouncer in transaction mode."""

import asyncio

import pytest

from tests.conftest import serving
from tests.support import servers
from tests.support.api import at
from tests.support.team import says
from tests.support.world import mark

CHANGED = "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'"


@pytest.fixture
def pooler(postgres):
    yield from serving(servers.PgBouncer(postgres))


async def test_the_main_job_works_and_leaves_nothing_on_pooled_connections(world, cluster, pooler):
    im, url = await world.platform("telegram"), pooler.url(world.database_url)
    one, other = await cluster.start(2, database_url=url)  # They also make the tables through it.

    async def approved(name):
        world.model.on(name, mark(name), "Done.")
        await other.api.decide(run := await one.api.chat(name))
        await one.api.reaches(run, "COMPLETED")
        return world.marks(name)

    assert await asyncio.gather(*(approved(f"job{n:02}") for n in range(20))) == [1] * 20
    await im.say(im.member, "hello")
    await im.wait_for(says("echo: hello"))
    assert await other.api.code("POST", "/api/v1/audit/verify", {}) == 200
    for command in (("audit", "verify"), ("token", "create", "ada"), ("backup", "copy.db")):
        assert (await world.command(*command, "--config", one.config.name))[0] == 0

    for _ in range(8):  # Twice round the pool.
        assert servers.query(url, CHANGED) == []
        assert servers.query(url, "SELECT name FROM pg_prepared_statements") == []


async def test_a_restart_of_the_pooler_loses_nothing(world, cluster, pooler):
    node = await cluster.node(database_url=pooler.url(world.database_url))
    runs = await asyncio.gather(*(node.api.chat(f"m{n}") for n in range(10)))
    pooler.stop()
    pooler.start()
    for run in runs:
        assert await node.api.code("POST", at(run, "chat"), {"content": "again"}) == 200
    assert world.rows("SELECT count(*) FROM runs WHERE status = 'COMPLETED'") == [(20,)]
