"""Nodes that start together, and settings with which one cannot."""

import asyncio

import pytest

from sayso.adapters.store import database
from tests.support.api import ADMIN_TOKEN, eventually
from tests.support.world import World

PASSWORD = "s3cret-pa55"


async def test_nodes_start_together_on_an_empty_database(world, cluster):
    nodes = [await cluster.add() for _ in range(3)]
    for node in nodes:  # They have to agree on the admin's token too.
        settings = node.config.read_text()
        node.config.write_text(settings.replace(f'"admin_token" = "{ADMIN_TOKEN}", ', ""))
    await asyncio.gather(*(node.start() for node in nodes))
    token = world.data / "admin_token"
    for node in nodes:
        node.api.token = token.read_text().strip()
        assert (await node.api.chat("hi"))["content"] == "echo: hi"
    assert world.rows("SELECT (SELECT count(*) FROM agents), count(*) FROM nodes") == [(1, 3)]
    assert await nodes[0].api.code("POST", "/api/v1/audit/verify", {}) == 200


@pytest.mark.parametrize(
    ("key", "url", "cause"),
    [
        ("database_url", "postgresql://sayso:{}@127.0.0.1:{}/sayso", "PostgreSQL at 127.0.0.1:"),
        ("redis_url", "redis://:{}@127.0.0.1:{}/0?colour=red", "no option 'colour'"),
    ],
)
async def test_an_unusable_server_is_named_without_its_password(tmp_path, key, url, cause):
    async with World(tmp_path) as world:  # Nothing listens on its port.
        world.configure(**{key: url.format(PASSWORD, world.port)})
        status, output = await world.command("serve")
    assert status and cause in output
    assert PASSWORD not in output and "Traceback" not in output


async def test_a_node_starts_without_redis_and_catches_up(world, redis):
    async def health():
        return (await api.data("GET", "/readyz"))["redis"]

    async def recovered():
        return await health() == "ok"

    redis.stop()
    api = await world.start(redis_url=redis.url())
    assert f"Redis at 127.0.0.1:{redis.port}" in await health()
    await api.reaches(await api.submit("without it"), "COMPLETED")
    redis.start()
    await eventually(recovered)
    await api.reaches(await api.submit("through Redis"), "COMPLETED")
    assert redis.command("XLEN", "sayso:submit")


async def test_redis_with_sqlite_is_one_node(tmp_path, redis):
    async with World(tmp_path) as world:
        api = await world.spawn(redis_url=redis.url())
        await api.reaches(await api.submit("through Redis"), "COMPLETED")
        assert redis.command("XLEN", "sayso:submit") == 1
        status, output = await world.command("serve")
        assert status and str(world.data) in output
        redis.stop()
        await api.reaches(await api.submit("without it"), "COMPLETED")


async def test_nodes_of_different_formats_refuse_each_other(world, cluster):
    running, starting = await cluster.node(), await cluster.add()

    async def refusal(node):
        assert await node.process.exited()
        return node.process.output

    world.rows(f"UPDATE alembic_version SET version_num = '{database.REVISIONS[-2]}'")
    starting.launch()
    assert "older nodes are still running" in (output := await refusal(starting))
    assert f":{running.port}" in output

    world.rows("UPDATE alembic_version SET version_num = '9999'")
    world.rows("UPDATE schema_compatibility SET oldest_format = '9999'")
    starting.launch()
    running.end_lease()  # It was away during the upgrade.
    for node in (starting, running):
        assert "written by a newer Sayso" in await refusal(node)
    assert world.rows("SELECT * FROM alembic_version") == [("9999",)]
