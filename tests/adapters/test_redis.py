"""Redis as it is deployed: with passwords, TLS and Sentinel. All servers here are real."""

import asyncio
import contextlib

import pytest

from sayso.adapters.redis import RedisBroker, Unusable
from sayso.runtime.core.tasks import cancel_and_wait
from tests.support import servers
from tests.support.api import eventually


@pytest.fixture
def start(redis):
    """Starts further servers. `redis` has the test skipped where there is none."""
    with contextlib.ExitStack() as stack:
        yield lambda *lines, **more: stack.enter_context(servers.Redis(*lines, **more))


def with_tls(certificate):
    files = [f"tls-{part}-file {certificate}" for part in ("cert", "key", "ca-cert")]
    return ["port 0", "tls-port {port}", "tls-replication yes", *files]


def watching(master):
    name = "sentinel monitor main 127.0.0.1"
    return [f"{name} {master.port} 1", "sentinel down-after-milliseconds main 300"]


@contextlib.asynccontextmanager
async def connected(url):
    """Gives a function that waits until an offer and a signal have come through."""
    broker, taken, heard = RedisBroker(url), [], []

    async def take():
        while True:
            taken.append(await broker.take())

    async def passes(word):
        def came():
            broker.offer(word)
            broker.send([word], None)
            return word in taken and [word] in heard

        await eventually(came)

    tasks = []
    try:
        assert await broker.check() is None
        tasks += map(asyncio.create_task, (take(), broker.listen("me", heard.append)))
        yield passes
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await broker.close()


async def refusal(url):
    with pytest.raises(Unusable) as raised:
        async with connected(url):
            pass
    return str(raised.value)


async def test_tls_works_directly_and_through_sentinel_and_checks_the_certificate(
    start, certificate
):
    master = start(*with_tls(certificate))
    sentinel = start(*with_tls(certificate), *watching(master), sentinel=True)
    for address in (
        f"rediss://127.0.0.1:{master.port}/1?",
        f"redis://127.0.0.1:{master.port}/2?ssl=true&",
        f"rediss+sentinel://127.0.0.1:{sentinel.port}/main?",
    ):
        url = f"{address}ssl_certfile={certificate}"
        assert "certificate verify failed" in await refusal(url)
        async with connected(f"{url}&ssl_ca_certs={certificate}") as passes:
            await passes("one")


async def test_the_queue_and_the_bus_follow_a_failover(start):
    shared = ["requirepass p@ss", "masterauth p@ss", "repl-diskless-sync-delay 0"]
    master = start(*shared)
    replica = start(*shared, f"replicaof 127.0.0.1 {master.port}")
    await eventually(lambda: "Finished with success" in replica.log)
    lines = [*watching(master), "sentinel auth-pass main p@ss", "requirepass other"]
    (gone := start()).stop()
    sentinel = start(*lines, sentinel=True)
    url = f"redis+sentinel://:p%40ss@127.0.0.1:{gone.port},127.0.0.1:{sentinel.port}/main/3"
    assert "sentinel_password" in await refusal(url)
    async with connected(f"{url}?sentinel_password=other") as passes:
        await passes("before")
        await eventually(lambda: "+slave" in sentinel.log)
        master.stop()
        await passes("after")


@pytest.mark.parametrize("waits_in", ["take", "listen"])
async def test_one_cancellation_ends_a_wait_whenever_it_comes(redis, waits_in):
    for steps in range(12):
        broker = RedisBroker(redis.url())
        assert await broker.check() is None
        task = asyncio.create_task(
            broker.take() if waits_in == "take" else broker.listen("me", print)
        )
        try:
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await eventually(task.cancelled, patience=10)
        finally:
            await cancel_and_wait([task])
            await broker.close()


async def test_a_server_that_cannot_work_is_refused_with_the_reason(redis, start, unused_tcp_port):
    sentinel = start(*watching(redis), sentinel=True)
    limited = start("requirepass right", "user ann on >pw +@all ~*")
    for url, reason in {
        sentinel.url(): "it is a Sentinel",
        start("cluster-enabled yes", f"cluster-port {unused_tcp_port}").url(): "cluster mode",
        start(f"replicaof 127.0.0.1 {redis.port}").url(): "it is a replica",
        redis.url(99): "DB index is out of range",
        f"redis://:wrong@127.0.0.1:{limited.port}": "invalid username-password",
        f"redis://ann:pw@127.0.0.1:{limited.port}": "permissions",
        f"redis+sentinel://127.0.0.1:{sentinel.port}/other": "of that name, but: main",
        f"redis+sentinel://127.0.0.1:{redis.port}/main": "not a Sentinel",
    }.items():
        assert reason in await refusal(url), url


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("redis://127.0.0.1:1/cache", "'cache' is not the number of a database"),
        ("redis://127.0.0.1:1,127.0.0.1:2/0", "only Sentinels can be listed"),
        ("redis+sentinel://127.0.0.1:1", "names no master"),
        ("redis+sentinel://127.0.0.1:1,/main", "host is missing"),
        ("redis://127.0.0.1:1?ssl_cert_reqs=none", "without TLS"),
        ("rediss://127.0.0.1:1?ssl_ca_certs=absent.pem", "absent.pem"),
        ("redis://127.0.0.1:1?socket_timeout=soon", "socket_timeout"),
    ],
)
def test_a_badly_written_address_is_refused_with_the_reason(url, reason):
    with pytest.raises(Unusable, match=reason):
        RedisBroker(url)
