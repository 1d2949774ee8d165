"""How long deleting holds up the event loop, and how long a rewrite holds up writes, on SQLite.

.venv/bin/python -m bench.deleting
"""

import asyncio
import tempfile
import time
from pathlib import Path

from tests.support.team import client
from tests.support.world import World

RECEIPTS = """
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000000)
INSERT INTO inbox SELECT hex(randomblob(16)), 'default', hex(randomblob(16)), iif(i % 5, 2e9, 1)
FROM n"""


async def longest_stall(work):
    task, longest, began = asyncio.ensure_future(work), 0, time.monotonic()
    while not task.done():
        before = time.monotonic()
        await asyncio.sleep(0.001)
        longest = max(longest, time.monotonic() - before)
    task.result()
    return f"{time.monotonic() - began:.1f} s, the loop stalled {longest * 1000:.0f} ms at most"


async def main():
    with tempfile.TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            await world.start()
            await (await client(world, "ann")).chat("hello")
            await world.stop()
            world.rows(RECEIPTS)
            await world.start()

            async def cleaned():
                while await world.engine.read(
                    lambda tx: tx.inbox.pluck("key", created_at=1, limit=1)
                ):
                    await asyncio.sleep(0.1)

            print("200,000 of a million receipts:", await longest_stall(cleaned()))
            size = (world.data / "sayso.db").stat().st_size // 2**20
            erasing = world.api.data("DELETE", "/api/v1/people/web:ann")
            print(f"Erasing a person from {size} MiB:", await longest_stall(erasing))


if __name__ == "__main__":
    asyncio.run(main())
