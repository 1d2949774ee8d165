"""Measures a download through the sandbox's proxy: `python -m bench.proxy`.

It needs bubblewrap and curl. The gateway, the site and curl are separate processes, and the CPU
time of a download is the sum of all three.
"""

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import uvloop

from tests.fakes.model import call
from tests.fakes.site import TOKEN, FakeSite
from tests.support.api import Api
from tests.support.world import World, allow

REPEATS = 5


def cpu_seconds(*processes: psutil.Process) -> float:
    """The CPU time of these processes, and of their children that have ended."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def run_sites(folder: Path, ready: Connection) -> None:
    async def serve() -> None:
        async with FakeSite() as a, FakeSite(secure=True) as b, FakeSite(secure=True) as c:
            (folder / "site.pem").write_bytes(b.authority.certificate + c.authority.certificate)
            ready.send([a.url, b.url, c.url])
            await asyncio.Event().wait()

    uvloop.run(serve())


async def reply_milliseconds(api: Api) -> float:
    began = time.perf_counter()
    await api.chat("hi")
    return (time.perf_counter() - began) * 1000


async def replies_during(api: Api, download: asyncio.Future[object]) -> float:
    times = []
    while not download.done():
        times.append(await reply_milliseconds(api))
        await asyncio.sleep(0.02)
    return statistics.median(times)


async def measure(world: World, server: int, site: str, label: str, **rights: list[str]) -> None:
    gateway, api = psutil.Process(world.process.pid), world.api
    processes = gateway, psutil.Process(server), psutil.Process()

    async def direct(megabytes: int) -> None:
        words = ["--cacert", world.folder / "site.pem", "-so", "/dev/null"]
        url = f"{site}/api/large?megabytes={megabytes}"
        assert await (await asyncio.create_subprocess_exec("curl", *words, url)).wait() == 0

    async def proxied(megabytes: int) -> None:
        url = f"{site}/api/large?megabytes={megabytes}"
        command = f"curl -so /dev/null -w %{{size_download}} {url}"
        world.model.on("download", call("shell", command=command, **rights), "done")
        await api.chat("download")
        result = world.model.about("download")[-1]["messages"][-1]["content"]
        assert result == str(megabytes * 2**20), result

    await proxied(1)
    costs, memory = {direct: [], proxied: []}, gateway.memory_info().rss
    for download, found in costs.items():
        for _ in range(REPEATS):
            before = cpu_seconds(*processes)
            await download(100)
            found.append(cpu_seconds(*processes) - before)
    plain, through = map(statistics.median, costs.values())
    usual = await replies_during(api, asyncio.ensure_future(asyncio.sleep(1)))
    beside = await replies_during(api, asyncio.ensure_future(direct(1000)))
    busy = await replies_during(api, asyncio.ensure_future(proxied(300)))
    print(
        f"{label}: {through:.2f} s of CPU against {plain:.2f} s ({through / plain:.1f} times); "
        f"replies take {busy:.1f} ms against {usual:.1f} ms, "
        f"and {beside:.1f} ms beside a direct download; "
        f"memory grew by {(gateway.memory_info().rss - memory) / 2**20:.0f} MB"
    )


async def main(folder: Path, server: int, plain: str, secure: str, private: str) -> None:
    async with World(folder) as world:
        await world.spawn(
            variables={"SSL_CERT_FILE": str(folder / "site.pem")},
            shell={"hosts": [url.partition("//")[2] for url in (plain, secure)]},
            credentials={"api": {"url": private, "value": TOKEN}},
            guard=[allow("shell"), allow("shell", credentials="api")],
            limits={"messages_per_minute": "off"},
        )
        await measure(world, server, plain, "HTTP")
        await measure(world, server, secure, "HTTPS")
        await measure(world, server, private, "HTTPS with a credential", credentials=["api"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        ours, theirs = multiprocessing.Pipe()
        sites = multiprocessing.Process(target=run_sites, args=(Path(name), theirs), daemon=True)
        sites.start()
        uvloop.run(main(Path(name).resolve(), sites.pid, *ours.recv()))
