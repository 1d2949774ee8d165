"""The contract of the queue's port. Another broker passes it by joining the `queue` fixture."""

import asyncio

import pytest

from sayso.adapters.queue import MemoryQueue
from sayso.adapters.redis import RedisBroker
from tests.support.api import PATIENCE, eventually


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.extended)])
async def queue(request):
    in_memory = request.param == "memory"
    made = MemoryQueue() if in_memory else RedisBroker(request.getfixturevalue("redis").url())
    yield made
    await made.close()


async def take(queue, count=1):
    async with asyncio.timeout(PATIENCE):
        return [await queue.take() for _ in range(count)]


async def test_offers_wait_and_are_taken_oldest_first_as_they_were_made(queue):
    offers = ["b", "a", "a", "会话 1", *map(str, range(200))]
    for offer in offers:
        queue.offer(offer)
    assert await take(queue, len(offers)) == offers


async def test_each_offer_goes_to_one_of_those_who_wait(queue):
    takers = [asyncio.create_task(take(queue, 10)) for _ in range(3)]
    await asyncio.sleep(0)
    for number in range(30):
        queue.offer(f"{number:02}")
    taken = [offer for some in await asyncio.gather(*takers) for offer in some]
    assert sorted(taken) == [f"{number:02}" for number in range(30)]


async def test_an_empty_queue_is_waited_for_until_that_is_cancelled(queue):
    queue.offer("first")
    await take(queue)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(queue.take(), 0.05)

    taker = asyncio.create_task(take(queue))
    await eventually(lambda: taker.done() or queue.offer("second"))  # One may be lost.
    assert await taker == ["second"]


@pytest.mark.parametrize("queue", ["redis"], indirect=True)
async def test_a_taker_waits_through_a_flush_and_an_outage(queue, redis):
    taker = asyncio.create_task(take(queue))
    await eventually(lambda: redis.command("EXISTS", "sayso:submit"))
    redis.command("FLUSHALL")
    queue.offer("after the flush")
    assert await taker == ["after the flush"]

    taker = asyncio.create_task(take(queue))
    redis.stop()
    await eventually(lambda: queue.problem)
    redis.start()
    await eventually(lambda: taker.done() or queue.offer("after the outage"))
    assert (await taker, queue.problem) == (["after the outage"], None)
