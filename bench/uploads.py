"""Peak memory of a gateway that gets twelve 24 MB attachments at once.

.venv/bin/python -m bench.uploads [json|form] [memory cap in MiB]
"""

import asyncio
import base64
import json
import os
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from tests.support.api import at
from tests.support.world import World

UPLOADS, BYTES = 12, 24_000_000


def memory(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


def request(kind, number):
    text = (f"{number} " + os.urandom(38).hex() + "\n").encode()
    data = (text * (BYTES // len(text) + 1))[:BYTES]
    if kind == "form":
        form = aiohttp.FormData({"content": "Read this."})
        form.add_field("file", data, filename=f"{number}.txt")
        return {"data": form}
    attachment = {"name": f"{number}.txt", "data": base64.b64encode(data).decode()}
    body = json.dumps({"content": "Read this.", "attachments": [attachment]}).encode()
    return {"data": body, "headers": {"Content-Type": "application/json"}}


async def main(kind="json", cap=None):
    with tempfile.TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            api = await world.spawn()
            await api.chat("warm up")
            pid = world.process.pid
            if cap:
                resource.prlimit(pid, resource.RLIMIT_DATA, (int(cap) * 2**20,) * 2)
            idle, bodies = memory(pid, "VmRSS"), [request(kind, n) for n in range(UPLOADS)]
            began = time.monotonic()
            answers = await asyncio.gather(
                *(api.ask("POST", at("new", "chat"), **b) for b in bodies)
            )
            seconds, peak = time.monotonic() - began, memory(pid, "VmHWM")
            outcomes = Counter((a["data"] or {}).get("status") or a["code"] for a in answers)
            print(f"{idle} MiB idle, {peak} MiB at the peak, {seconds:.1f} s, {dict(outcomes)}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
