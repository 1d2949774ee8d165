"""The contract of the queue's port. Another broker passes it by joining `BROKERS`.

With SAYSO_TEST_ROCKETMQ set, it also runs against that real broker. See docs/contributing.md.
"""

import asyncio
import contextlib
import os
import tomllib
import uuid

import pytest

from sayso.adapters.queue import MemoryQueue
from sayso.adapters.redis import RedisBroker
from sayso.config import Settings
from sayso.config.rocketmq import RocketMqSettings
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.wiring.backends import rocketmq_queue
from tests.support.api import PATIENCE, eventually

REAL_ROCKETMQ = os.environ.get("SAYSO_TEST_ROCKETMQ")
OWN_SERVERS = [pytest.param(name, marks=pytest.mark.extended) for name in ("redis", "rocketmq")]
BROKERS = OWN_SERVERS + ([pytest.param("real rocketmq", id="real")] if REAL_ROCKETMQ else [])
everywhere = pytest.mark.parametrize("kind", ["memory", *BROKERS])


@pytest.fixture
def server(request, kind):
    return request.getfixturevalue(kind) if kind in ("redis", "rocketmq") else None


@pytest.fixture
async def connect(kind, server):
    """Gives a function that opens the queue for one more node."""

    def connect():
        if kind == "memory":
            made = MemoryQueue()
        elif kind == "redis":
            made = RedisBroker(server.url())
        else:
            table = server.settings() if server else tomllib.loads(f"t = {{{REAL_ROCKETMQ}}}")["t"]
            made = rocketmq_queue(Settings.model_construct(rocketmq=RocketMqSettings(**table)))
        stack.push_async_callback(made.close)
        return made

    async with contextlib.AsyncExitStack() as stack:
        yield connect
    if kind == "real rocketmq":  # A closed client's last request could take the next test's offer.
        await asyncio.sleep(6)


@pytest.fixture
async def queue(connect):
    """An empty queue that is in use. A broker may drop offers until a node first asks for one."""
    await passes(made := connect(), "warm-up")
    await drain(made)
    return made


async def take(queue, count=1):
    async with asyncio.timeout(PATIENCE):
        return [await queue.take() for _ in range(count)]


async def take_until(queue, offer):
    while await take(queue) != [offer]:
        pass


async def passes(queue, offer):
    """Repeat an offer, which may be lost, until it has been taken."""
    taker = asyncio.create_task(take_until(queue, offer))
    while not taker.done():
        queue.offer(offer)
        await asyncio.wait([taker], timeout=0.2)
    await taker


async def drain(queue):
    queue.offer(last := uuid.uuid4().hex)
    await take_until(queue, last)


@everywhere
async def test_offers_wait_and_are_taken_oldest_first_as_they_were_made(queue):
    offers = ["b", "a", "a", "会话\u3000 1", *map(str, range(200))]
    for offer in offers:
        queue.offer(offer)
    assert await take(queue, len(offers)) == offers


@everywhere
async def test_each_offer_goes_to_one_of_those_who_wait(queue):
    takers = [asyncio.create_task(take(queue, 10)) for _ in range(3)]
    await asyncio.sleep(0)
    for number in range(30):
        queue.offer(f"{number:02}")
    taken = [offer for some in await asyncio.gather(*takers) for offer in some]
    assert sorted(taken) == [f"{number:02}" for number in range(30)]


@everywhere
async def test_an_empty_queue_is_waited_for_until_that_is_cancelled(queue):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(queue.take(), 0.05)

    taker = asyncio.create_task(take(queue))
    await eventually(lambda: taker.done() or queue.offer("second"))  # One may be lost.
    assert await taker == ["second"]


@pytest.mark.parametrize("kind", BROKERS)
async def test_nodes_share_the_offers_and_none_is_taken_twice(queue, connect):
    async def work(node, taken):
        while True:
            taken.append(await node.take())

    first, second, offers = [], [], []
    workers = [asyncio.create_task(work(*each)) for each in [(queue, first), (connect(), second)]]
    try:
        async with asyncio.timeout(PATIENCE):
            while not (first and second):
                for _ in range(10):
                    offers.append(f"{len(offers):05}")
                    queue.offer(offers[-1])
                await eventually(lambda: len(first + second) >= len(offers))
    finally:
        await cancel_and_wait(workers)
    assert sorted(first + second) == offers


@pytest.mark.parametrize("kind", BROKERS)
async def test_a_node_that_stops_first_sends_its_last_offer(queue, connect):
    leaving = connect()
    assert await leaving.check() is None
    leaving.offer("last words")
    await leaving.close()
    assert await take(queue) == ["last words"]


@pytest.mark.parametrize("kind", OWN_SERVERS)
async def test_a_taker_waits_through_a_loss_of_data_and_an_outage(queue, server):
    server.wipe()
    await passes(queue, "after the loss")

    taker = asyncio.create_task(take_until(queue, "after the outage"))
    server.stop()
    queue.offer("during the outage")
    assert f"{queue.name} at 127.0.0.1:{server.port}" in await eventually(lambda: queue.problem)
    server.start()
    await eventually(lambda: taker.done() or queue.offer("after the outage"))
    await taker
    await eventually(lambda: queue.problem is None)


@pytest.mark.parametrize("kind", OWN_SERVERS)
async def test_a_broker_that_is_down_at_the_start_is_used_once_it_is_up(connect, server):
    server.stop()
    queue = connect()
    assert "cannot be used" in await queue.check()
    server.start()
    await passes(queue, "at last")
    await eventually(lambda: queue.problem is None)
