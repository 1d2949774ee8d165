"""Measures a download through the sandbox's proxy: `python -m bench.proxy`.

It needs bubblewrap and curl. The gateway, the site and curl are separate processes, and the CPU
time of a download is the sum of all three.
"""

import asyncio
import resource
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from tests.fakes.model import call
from tests.fakes.site import FakeSite
from tests.support.api import Api
from tests.support.world import World, allow

REPEATS = 5


def cpu_seconds(gateway: psutil.Process) -> float:
    """The CPU time of the gateway, of this process with its site, and of their ended children."""
    ours = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(gateway.cpu_times()[:4]) + sum(used.ru_utime + used.ru_stime for used in ours)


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


async def measure(world: World, site: FakeSite, label: str, **rights: list[str]) -> None:
    gateway, api = psutil.Process(world.process.pid), world.api

    async def direct(megabytes: int) -> None:
        words = ["--cacert", world.folder / "site.pem", "-so", "/dev/null"]
        url = f"{site.url}/api/large?megabytes={megabytes}"
        assert await (await asyncio.create_subprocess_exec("curl", *words, url)).wait() == 0

    async def proxied(megabytes: int) -> None:
        url = f"{site.url}/api/large?megabytes={megabytes}"
        command = f"curl -so /dev/null -w %{{size_download}} {url}"
        world.model.on("download", call("shell", command=command, **rights), "done")
        await api.chat("download")
        result = world.model.about("download")[-1]["messages"][-1]["content"]
        assert result == str(megabytes * 2**20), result

    await proxied(1)
    costs, memory = {direct: [], proxied: []}, gateway.memory_info().rss
    for download, found in costs.items():
        for _ in range(REPEATS):
            before = cpu_seconds(gateway)
            await download(100)
            found.append(cpu_seconds(gateway) - before)
    plain, through = map(statistics.median, costs.values())
    usual = await replies_during(api, asyncio.ensure_future(asyncio.sleep(1)))
    busy = await replies_during(api, asyncio.ensure_future(proxied(1000)))
    print(
        f"{label}: {through:.2f} s of CPU against {plain:.2f} s ({through / plain:.1f} times); "
        f"replies take {busy:.1f} ms against {usual:.1f} ms; "
        f"memory grew by {(gateway.memory_info().rss - memory) / 2**20:.0f} MB"
    )


async def main(folder: Path) -> None:
    async with (
        World(folder) as world,
        FakeSite() as plain,
        FakeSite(secure=True) as secure,
        FakeSite(secure=True) as private,
    ):
        (folder / "site.pem").write_bytes(secure.authority.certificate + private.authority.certificate)
        await world.spawn(
            variables={"SSL_CERT_FILE": str(folder / "site.pem")},
            shell={"hosts": [plain.host, secure.host]},
            credentials={"api": private.credential()},
            guard=[allow("shell"), allow("shell", credentials="api")],
            limits={"messages_per_minute": "off"},
        )
        await measure(world, plain, "HTTP")
        await measure(world, secure, "HTTPS")
        await measure(world, private, "HTTPS with a credential", credentials=["api"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(main(Path(name).resolve()))
