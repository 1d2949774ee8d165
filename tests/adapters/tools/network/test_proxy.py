"""The proxy by itself, spoken to byte by byte, in front of a site on loopback."""

import asyncio
import contextlib
import socket
import ssl
import sys

import pytest
from yarl import URL

from sayso.adapters.tools.network import connection, policy, proxy
from sayso.adapters.tools.network.certificates import authority
from sayso.adapters.tools.network.credentials import Credential
from sayso.adapters.tools.network.policy import Policy, Refusal
from sayso.runtime.core.hosts import Host
from tests.fakes.proxy import PASSWORD, FakeProxy
from tests.fakes.site import TOKEN

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the proxy")


class Client:
    def __init__(self):
        self.problems, self.uses, self.may_record = [], [], True

    async def record(self, name, method, url):
        if not self.may_record:
            raise Refusal("The audit log is full.")
        self.uses.append((name, method, url.path))

    async def connect(self, tunnel=None, *, secure=False):
        reader, writer = await asyncio.open_connection(*self.address)
        self.stack.callback(writer.close)
        if tunnel:
            writer.write(f"CONNECT {tunnel} HTTP/1.1\r\nHost: {tunnel}\r\n\r\n".encode())
            assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
        if secure:
            tls = ssl.create_default_context(cadata=authority().certificate.decode())
            tls.verify_flags |= ssl.VERIFY_X509_STRICT
            await writer.start_tls(tls, server_hostname=tunnel.partition(":")[0])
        return reader, writer

    async def send(self, data, *tunnel, **options):
        """Everything that comes back, up to the end of the connection."""
        reader, writer = await self.connect(*tunnel, **options)
        writer.write(data.encode("latin-1"))
        async with asyncio.timeout(20):
            return (await reader.read()).decode("latin-1")

    async def ask(self, url, method="GET", more="", body=""):
        host = URL(url).raw_authority
        head = f"HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n{more}\r\n"
        if url.startswith("http:"):
            return await self.send(f"{method} {url} {head}{body}")
        path = url.partition(host)[2]
        return await self.send(f"{method} {path} {head}{body}", host, secure=True)


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as stack:

        async def start(**rights):
            client = Client()
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            client.address, client.stack = listener.getsockname(), stack
            server = proxy.Proxy(Policy(**rights), client.record, client.problems.append)
            task = asyncio.create_task(server.serve(listener))
            stack.push_async_callback(asyncio.wait, [task])
            stack.callback(task.cancel)
            return client

        yield start


def hosts(*sites):
    return [Host.parse(site.host) for site in sites]


def credential(site):
    facts = {"header": "Authorization", "value": f"Bearer {TOKEN}", "secrets": [TOKEN]}
    return Credential(name="api", url=URL(f"{site.url}/api/"), tenants=["default"], **facts)


def status(answer):
    return int(answer.split(" ", 2)[1])


async def test_a_connection_serves_several_requests_with_their_paths_unchanged(serve, start):
    site = await serve()
    client, paths = await start(listed=hosts(site)), ["/@a%2fb?x=%41+b", "//c/./d"]
    heads = [f"GET {path} HTTP/1.1\r\nHost: {site.host}\r\n" for path in paths]
    answer = await client.send(f"{heads[0]}\r\n{heads[1]}Connection: close\r\n\r\n", site.host)
    assert answer.count("served 0") == 2 and [seen.path for seen in site.seen] == paths
    assert [seen.headers for seen in site.seen] == [{"host": site.host}] * 2


@pytest.mark.parametrize("secure", [False, True])
async def test_a_request_for_another_host_than_its_tunnels_is_refused(serve, start, secure):
    site, other = await serve(secure=secure), await serve(secure=secure)
    client = await start(listed=hosts(site, other))
    for target, host in (("/", other.host), (f"{other.url}/", site.host), ("/", "127.0.0.2")):
        request = f"GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n"
        assert status(await client.send(request, site.host, secure=secure)) == 421
    assert site.seen == other.seen == [] and "named another host" in client.problems[0]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("nonsense\r\n\r\n", 400),
        ("SSH-2.0-OpenSSH_9\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: HOST\r\n\r\n", 400),
        ("GET ftp://HOST/ HTTP/1.1\r\nHost: HOST\r\n\r\n", 400),
        ("GET http://me@HOST/ HTTP/1.1\r\nHost: HOST\r\n\r\n", 400),
        ("GET http://HOST/ HTTP/1.1\r\nHost: HOST\r\nHost: HOST\r\n\r\n", 400),
        ("GET http://HOST/ HTTP/1.1\r\nHost: HOST\r\nX: \xff\r\n\r\n", 400),
        ("GET http://HOST/ HTTP/1.1\r\nHost: HOST\r\nX: a\x01b\r\n\r\n", 400),
        ("get http://HOST/ HTTP/1.1\r\nHost: HOST\r\n\r\n", 400),
        ("CONNECT *.test:443 HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        ("GET http://HOST/ HTTP/1.1\r\nHost: 127.0.0.3\r\n\r\n", 421),
        ("PUT http://HOST/ HTTP/1.1\r\nHost: HOST\r\nContent-Length: -1\r\n\r\n", 400),
        ("PUT http://HOST/ HTTP/1.1\r\nHost: HOST\r\nContent-Length: 9999999999\r\n\r\n", 413),
        (
            "PUT http://HOST/ HTTP/1.1\r\nHost: HOST\r\nContent-Length: 1\r\n"
            "Transfer-Encoding: chunked\r\n\r\n5\r\nGET /\r\n0\r\n\r\n",
            400,
        ),
        pytest.param(f"GET http://HOST/ HTTP/1.1\r\nX: {'x' * 66_000}", 431, id="large"),
        ("GET http://HOST/ HTTP/1.1\r\nHo", 408),
        ("PUT http://HOST/ HTTP/1.1\r\nHost: HOST\r\nContent-Length: 5\r\n\r\nab", 408),
    ],
)
async def test_a_bad_request_is_refused_and_harms_no_other(
    serve, start, monkeypatch, request_, expected
):
    site = await serve()
    client = await start(listed=hosts(site), opened=hosts(site))
    with monkeypatch.context() as patch:
        for name in ("HEAD_SECONDS", "STALL_SECONDS") if expected == 408 else ():
            patch.setattr(connection, name, 0.3)
        assert status(await client.send(request_.replace("HOST", site.host))) == expected
    assert site.seen == [] and len(client.problems) == 1
    assert status(await client.ask(f"{site.url}/")) == 200


async def test_a_chunked_fetch_is_cut_off_at_its_limit(serve, start, monkeypatch):
    monkeypatch.setattr(policy, "MAX_GIT_FETCH_BYTES", 4)
    site = await serve()
    client = await start(listed=hosts(site))
    more = "Content-Type: application/x-git-upload-pack-request\r\nTransfer-Encoding: chunked\r\n"
    url = f"{site.url}/r/git-upload-pack"
    assert "served 4" in await client.ask(url, "POST", more, "4\r\nabcd\r\n0\r\n\r\n")
    assert status(await client.ask(url, "POST", more, "5\r\nabcde\r\n0\r\n\r\n")) == 413
    assert len(site.seen) == 1


async def test_connections_over_the_limit_wait_and_do_not_affect_another_command(
    serve, start, monkeypatch
):
    monkeypatch.setattr(proxy, "MAX_CONNECTIONS", 2)
    site = await serve()
    client, other = await start(listed=hosts(site)), await start(listed=hosts(site))
    held = [await client.connect(site.host) for _ in range(2)]
    waiting = asyncio.create_task(client.ask(f"{site.url}/waiting"))
    assert status(await other.ask(f"{site.url}/other")) == 200
    assert [seen.path for seen in site.seen] == ["/other"]
    held[0][1].close()
    assert status(await waiting) == 200


@pytest.mark.parametrize("secure", [False, True])
async def test_an_echoed_credential_is_masked_even_for_a_later_command(serve, start, secure):
    site = await serve(secure=secure)
    known = [credential(site)]
    using = await start(credentials=known, known=known)
    later = await start(listed=hosts(site), known=known)
    for client in (using, later):
        for path in ("echo", "zipped"):
            answer = await client.ask(f"{site.url}/api/{path}", more="Accept-Encoding: gzip\r\n")
            assert "Bearer ****" in answer and "tok-" not in answer and "gzip" not in answer
        assert status(await client.ask(f"{site.url}/api/zipped?as=x-gzip")) == 502
    assert [seen.token for seen in site.seen] == [f"Bearer {TOKEN}"] * 3 + [None] * 3
    assert using.uses[0] == ("api", "GET", "/api/echo") and later.uses == []


async def test_a_credential_is_not_used_if_that_cannot_be_audited(serve, start):
    site = await serve()
    client = await start(credentials=[credential(site)])
    client.may_record = False
    assert "The audit log is full" in await client.ask(f"{site.url}/api/x") and site.seen == []


async def test_a_servers_certificate_is_checked(serve, start):
    site = await serve(secure=True, is_trusted=False)
    client = await start(credentials=[credential(site)])
    answer = await client.ask(f"{site.url}/api/x")
    assert status(answer) == 502 and "CERTIFICATE_VERIFY_FAILED" in answer and site.seen == []


async def test_a_change_is_not_sent_twice_when_its_connection_breaks(serve, start):
    site = await serve()
    client = await start(listed=hosts(site), opened=hosts(site))
    await client.ask(f"{site.url}/first")  # aiohttp repeats a request on a used connection.
    answer = await client.ask(f"{site.url}/drop", "PUT", "Content-Length: 2\r\n", "hi")
    assert status(answer) == 502 and "may have acted" in answer
    assert [seen.method for seen in site.seen] == ["GET", "PUT"]


async def test_the_address_that_a_name_leads_to_is_judged(serve, start):
    site = await serve(address="127.0.0.1")
    named, url = [Host("localhost", site.port)], f"http://localhost:{site.port}/"
    asked = await start(opened=named)
    assert "is a private address" in await asked.ask(url) and site.seen == []
    assert status(await (await start(listed=named)).ask(url)) == 200


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_the_operators_own_proxy_is_used(serve, start, monkeypatch, scheme, secure):
    site = await serve(address="127.0.0.1", secure=secure)
    async with FakeProxy() as office:
        monkeypatch.setenv("ALL_PROXY", office.url(scheme))
        known = [credential(site)]
        assert status(await (await start(credentials=known)).ask(f"{site.url}/api/x")) == 200
        assert len(office.ports) == 1 and site.seen[0].token == f"Bearer {TOKEN}"
        assert "private" in await (await start(opened=hosts(site))).ask(f"{site.url}/")

        monkeypatch.setenv("ALL_PROXY", office.url(scheme, "wrong-password"))
        answer = await (await start(listed=hosts(site))).ask(f"{site.url}/")
        assert status(answer) in (407, 502) and "wrong-password" not in answer
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert status(await (await start(listed=hosts(site))).ask(f"{site.url}/")) == 200
        assert len(office.ports) == 1 and PASSWORD not in str(site.seen[1:])
