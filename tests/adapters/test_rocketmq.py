"""Apache's real client against a simulated proxy: access, failures, and what it must not do."""

import asyncio
import contextlib
import json
import os
import socket
import sys
import threading

import pytest

from sayso.adapters.rocketmq import Access, RocketMqQueue
from sayso.adapters.rocketmq.queue import OFFER
from tests.adapters.test_queues import drain, passes, take
from tests.support.api import eventually
from tests.support.cluster import Cluster
from tests.support.relay import Relay
from tests.support.world import allow, mark
from tests.web.test_console import read, said

KEYS = {"access_key": "the-gateway", "secret_key": "not-for-any-log"}


@pytest.fixture
async def connect(rocketmq):
    def connect(**changes):
        endpoints = (rocketmq.settings()["endpoints"],)
        usual = {"endpoints": endpoints, "topic": "sayso", "group": "sayso"}
        stack.push_async_callback((queue := RocketMqQueue(Access(**usual | changes))).close)
        return queue

    async with contextlib.AsyncExitStack() as stack:
        yield connect


async def doctor(world, **surroundings):
    _, output = await world.command("doctor", "--json", **surroundings)
    [found] = [row for row in json.loads(output)["findings"] if row["part"] == "rocketmq"]
    return f"{found['status']}: {found['text']}"


async def health(api):
    answer = await api.ask("GET", "/readyz")
    assert answer["code"] == 200
    return answer["data"]["rocketmq"]


async def health_says(api, words):
    async def says():
        return words in await health(api)

    await eventually(says)


# The hook sees Python's own sockets and folders, and refuses before anything happens.
WATCHED = """
import asyncio, logging, os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        forbidden = isinstance(arguments[1], tuple) and arguments[1][0] != "127.0.0.1"
    else:
        forbidden = event == "os.mkdir" and str(arguments[0]).startswith(os.environ["HOME"])
    if forbidden:
        print(event, arguments, flush=True)
        os._exit(1)

class Handler(logging.StreamHandler):
    def close(self):
        print("a log handler was closed")

sys.addaudithook(watch)
logging.root.addHandler(Handler())
from sayso.adapters.rocketmq import Access, RocketMqQueue
from opentelemetry.sdk.metrics import MeterProvider
MeterProvider.__init__ = lambda *_, **__: print("metrics are exported")

async def main():
    queue = RocketMqQueue(Access((sys.argv[1],), "sayso", "sayso"))
    assert await queue.check() is None, queue.problem
    taker = asyncio.create_task(queue.take())
    while not taker.done():
        queue.offer("taken")
        await asyncio.wait([taker], timeout=0.2)
    await queue.close()
    print(taker.result(), flush=True)
    os._exit(0)

asyncio.run(main())
"""


async def test_the_client_contacts_only_the_broker_and_writes_nothing(rocketmq, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        rocketmq.metrics_port = port = elsewhere.getsockname()[1]
        proxies = dict.fromkeys(
            ("grpc_proxy", "https_proxy", "http_proxy"), f"http://127.0.0.1:{port}"
        )
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", WATCHED, rocketmq.settings()["endpoints"]),
            env={"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path), **proxies},
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        assert (await process.communicate())[0].decode() == "taken\n"
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):  # gRPC's sockets are not Python's, so look here too.
            elsewhere.accept()
    assert list(tmp_path.iterdir()) == []


async def test_keys_a_namespace_and_other_names_are_used(rocketmq, connect):
    rocketmq.users, rocketmq.namespace = {KEYS["access_key"]: KEYS["secret_key"]}, "team"
    rocketmq.topics, rocketmq.groups = {"work": "NORMAL"}, {"nodes"}
    queue = connect(topic="work", group="nodes", namespace="team", **KEYS)
    assert await queue.check() is None
    await passes(queue, "one")
    assert b"one" in rocketmq.acknowledged
    await queue.close()
    assert rocketmq.clients == {}
    await eventually(lambda: not rocketmq.polls)


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("users", {"someone": "else"}, "it refused access_key or secret_key"),
        ("denied", {"publish"}, "a permission is missing (This user may not publish)"),
        ("denied", {"subscribe"}, "a permission is missing (This user may not subscribe)"),
        ("topics", {}, "the topic sayso does not exist"),
        ("topics", {"sayso": "FIFO"}, "the topic sayso must have the message type NORMAL"),
        ("throttled", True, "it limits the rate of requests"),
    ],
)
async def test_a_refusal_is_named_and_ends_when_it_is_corrected(
    rocketmq, connect, setting, value, cause
):
    right = getattr(rocketmq, setting)
    setattr(rocketmq, setting, value)
    queue = connect()
    assert f"RocketMQ at 127.0.0.1:{rocketmq.port} cannot be used: {cause}" in await queue.check()
    setattr(rocketmq, setting, right)
    await passes(queue, "one")
    await eventually(lambda: queue.problem is None)


async def test_offers_that_the_broker_did_not_take_are_sent_later(rocketmq, connect):
    await passes(queue := connect(), "warm-up")
    await drain(queue)
    rocketmq.stop()
    for offer in "abc":
        queue.offer(offer)
    assert "it cannot be reached" in await eventually(lambda: queue.problem)
    rocketmq.start()
    assert await take(queue, 3) == [*"abc"]


async def test_a_broker_that_falls_silent_is_reported_and_reached_again(rocketmq, connect):
    async with Relay(rocketmq.port) as relay:
        rocketmq.public_port = relay.port
        await passes(queue := connect(), "before")
        relay.silence()
        queue.offer("meanwhile")
        assert "it does not answer" in await eventually(lambda: queue.problem)
        relay.reset()
        relay.mend()
        await passes(queue, "after")
        await queue.close()


async def test_failures_leave_no_threads_behind(rocketmq, connect, monkeypatch):
    def threads():
        return {t for t in threading.enumerate() if "@" in t.name or "rocketmq" in t.name}

    monkeypatch.setattr("sayso.adapters.rocketmq.queue.RETRY_SECONDS", 0)
    rocketmq.groups, before, clients = set(), threads(), set()
    taker = asyncio.create_task((queue := connect()).take())
    await eventually(lambda: clients.update(rocketmq.clients.copy()) or len(clients) > 5)
    assert "the consumer group sayso does not exist" in queue.problem
    taker.cancel()
    await queue.close()
    await eventually(lambda: threads() <= before)


async def test_a_topic_with_several_queues_loses_only_the_order(rocketmq, connect):
    await passes(queue := connect(), "warm-up")
    await drain(queue)
    rocketmq.queues, offers = 8, [f"{number:02}" for number in range(20)]
    for offer in offers:
        queue.offer(offer)
    await eventually(lambda: rocketmq.messages[-1].body == b"19")
    assert sorted(taken := await take(queue, 20)) == offers != taken


@pytest.mark.both_databases
async def test_another_program_s_messages_do_no_harm(world, rocketmq):
    api = await world.start(rocketmq=rocketmq.settings())
    await eventually(lambda: rocketmq.polls)
    rocketmq.publish(b"an order", "orders")
    for body in (b"\xff\xfe", b"a\0b", b"x" * 100_000):
        rocketmq.publish(body, OFFER)
    await api.reaches(run := await api.submit("hello"), "COMPLETED")
    await eventually(lambda: run["sessionId"].encode() in rocketmq.acknowledged)
    assert b"an order" not in rocketmq.acknowledged
    assert (await health(api), world.engine.node.faults.current) == ("ok", {})


@pytest.mark.both_databases
async def test_work_goes_through_the_broker_and_goes_on_without_it(world, rocketmq):
    async def page():
        return said(await read(api, "/console/connections"), "//*[@id='rocketmq']/*")

    world.model.on("deploy", mark("deployed"), "Deployed.")
    api = await world.spawn(rocketmq=rocketmq.settings(), guard=[allow("shell")])
    await eventually(lambda: rocketmq.polls)
    await api.reaches(run := await api.submit("deploy"), "COMPLETED")
    await eventually(lambda: rocketmq.acknowledged == [run["sessionId"].encode()])
    assert world.marks("deployed") == 1
    assert (await health(api), await page()) == ("ok", ["RocketMQ", "Connected"])
    assert (await doctor(world)).startswith("ok")

    rocketmq.stop()
    await api.reaches(await api.submit("without"), "COMPLETED")
    down = f"RocketMQ at 127.0.0.1:{rocketmq.port} cannot be used: it cannot be reached"
    await health_says(api, down)
    assert down in (await page())[1]
    assert (await doctor(world)).startswith(f"problem: {down}")

    rocketmq.start()
    await eventually(lambda: "works again" in world.process.output)
    assert await health(api) == "ok"
    assert await world.process.terminate() == 0
    assert rocketmq.clients == {} and "Traceback" not in world.process.output


async def test_a_wrong_key_shows_in_health_and_stops_nothing(world, rocketmq):
    rocketmq.users = {KEYS["access_key"]: "another"}
    api = await world.spawn(rocketmq=rocketmq.settings(**KEYS))
    told = [await health(api), await doctor(world), world.process.output]
    for text in told:
        assert "it refused access_key or secret_key" in text
        assert not any(key in text for key in KEYS.values())
    await api.reaches(await api.submit("hello"), "COMPLETED")


async def test_doctor_repeats_what_only_the_running_gateway_sees(world, rocketmq):
    api = await world.start(rocketmq=rocketmq.settings(group="absent"))
    await health_says(api, cause := "the consumer group absent does not exist")
    assert cause in await doctor(world)


async def test_tls_checks_the_certificate(world, rocketmq, certificate):
    rocketmq.stop()
    rocketmq.certificate = certificate
    rocketmq.start()
    trusted = {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(certificate)}
    world.configure(rocketmq=rocketmq.settings(tls=True))
    assert (await doctor(world, variables=trusted)).startswith("ok")
    assert "CERTIFICATE_VERIFY_FAILED" in await doctor(world)


@pytest.mark.database("postgres")
async def test_beside_redis_it_is_the_queue_and_redis_carries_the_signals(world, rocketmq, redis):
    async def redis_is(working):
        async def so():
            return ((await api.data("GET", "/readyz"))["redis"] == "ok") == working

        await eventually(so)

    api = await world.start(rocketmq=rocketmq.settings(), redis_url=redis.url())
    await eventually(lambda: rocketmq.polls)
    await api.reaches(await api.submit("hello"), "COMPLETED")
    await eventually(lambda: rocketmq.acknowledged)
    assert redis.command("XLEN", "sayso:submit") == 0
    redis.stop()
    await redis_is(False)
    assert await health(api) == "ok"
    redis.start()
    await redis_is(True)


@pytest.mark.database("postgres")
async def test_two_nodes_share_the_topic_and_one_may_be_killed(world, rocketmq):
    async def completes(node):
        await node.api.reaches(run := await node.api.submit("hello"), "COMPLETED")
        await eventually(lambda: run["sessionId"].encode() in rocketmq.acknowledged)

    async with Cluster(world, None) as cluster:
        killed, other = await cluster.start(2, rocketmq=rocketmq.settings())
        await eventually(lambda: rocketmq.polls == 2)
        await asyncio.gather(*map(completes, [killed, other] * 5))
        assert len(rocketmq.acknowledged) == len(set(rocketmq.acknowledged)) == 10
        await killed.process.kill()
        await completes(other)
