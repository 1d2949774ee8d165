"""What the first page weighs, and what each page costs with 1,000 runs stored and with 100,000.

.venv/bin/python -m bench.console
"""

import asyncio
import contextlib
import shutil
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from playwright.async_api import async_playwright

from bench.scale import cpu_seconds
from sayso.adapters.store import database
from sayso.runtime.audit import chain
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import new_id
from tests.fakes.model import call
from tests.support.browser import answers, enter, say
from tests.support.team import client
from tests.support.world import World
from tests.web.conftest import BROWSERS, FLAGS

SIZES = (1000, 100_000)
ROUNDS, REQUESTS = 7, 5
PEOPLE = ("ada", "bo", "cy", "di", "ed")
OTHERS = "usage schedules agents connections people tokens grants knowledge memory"
PAGES = [
    ("admin", "/?session={session}"),
    ("admin", "/console/runs"),
    ("admin", "/console/runs?cursor={run}"),
    ("admin", "/console/runs?status=FAILED"),
    ("ada", "/console/runs"),
    ("ada", "/console/runs?status=CANCELLED"),  # There are none.
    ("new", "/console/runs?status=FAILED"),  # Only other people have some.
    ("admin", "/console/conversations"),
    ("admin", "/console/conversations?cursor={time}"),
    ("ada", "/console/conversations"),
    ("admin", "/console/approvals"),
    ("ada", "/console/approvals"),
    ("admin", "/console/audit"),
    ("admin", "/console/audit?kind=vote"),
    ("admin", "/console/runs/{run}"),
    ("admin", "/console/search?q={trace}"),
    ("admin", "/console/search?q=report"),
    ("admin", "/console/search?q=nowhere"),
    *(("admin", f"/console/{name}") for name in OTHERS.split()),
]


def multiply(tx, run_id, size):
    """Copy one approved run, with all that is stored about it, to one a minute and two a session.

    Returns the copy in the middle.
    """
    run = tx.runs.get(id=run_id)
    session, decision = tx.sessions.get(id=run.session_id), tx.decisions.get(run_id=run_id)
    events, entries = tx.events.find(session_id=session.id), tx.entries.find(session_id=session.id)
    for number in range(size):
        at, turn = run.created_at - 60 * (size - number), number % 2
        ids = [f"{int(at * 1000):012x}{new_id()[12:]}" for _ in range(5)]
        sender = replace(run.sender, user=PEOPLE[number // 2 % len(PEOPLE)])
        if not turn:
            home = replace(session, id=ids[4], owner=sender.id, created_at=at, active_at=at + 60)
            home.last_event, home.last_entry = 2 * len(events), 2 * len(entries)
            tx.sessions.add(home)
        names = dict(zip(("id", "message_id", "turn_id", "trace_id"), ids, strict=False))
        copy = replace(
            run,
            **names,
            client_message_id=names["message_id"],
            session_id=home.id,
            sender=sender,
            sender_id=sender.id,
            status=Status.COMPLETED if number % 13 else Status.FAILED,
            after_event=turn * len(events),
            after_entry=turn * len(entries),
            created_at=at,
        )
        tx.runs.add(copy)
        own = {"session_id": home.id, "run_id": copy.id, "created_at": at}
        tx.events.add(*(replace(e, seq=e.seq + turn * len(events), **own) for e in events))
        tx.entries.add(*(replace(e, seq=e.seq + turn * len(entries), **own) for e in entries))
        tx.decisions.add(asked := replace(decision, id=new_id()[::-1], asker=sender, **own))
        for kind in ("vote", "settled"):
            chain.append(tx, "default", kind, sender.id, {"request": asked.id, "run": copy.id})
        if number == size // 2:
            middle = copy
    return middle


async def filled(world, fill, size):
    """Fill a gateway to this size, and return a function that gives one page's CPU time in ms."""
    api = await world.spawn()
    world.model.on("Write the report", call("write_file", path="a", content="a"), "The report.")
    callers = {"admin": api} | {name: await client(world, name) for name in ("ada", "new")}
    await api.decide(run := await callers["ada"].chat("Write the report"))
    await api.reaches(run, "COMPLETED")
    await world.stop()
    with database.transaction(world.data / "sayso.db", write=True) as tx:
        middle = fill(tx, run["runId"], size)
    await world.spawn()
    # A search first indexes any backlog, which is no part of a page's usual cost.
    while not (await api.data("GET", "/api/v1/search?query=nowhere"))["complete"]:
        pass
    while await api.code("GET", "/api/v1/audit/search?limit=1") == 503:
        pass

    async def cost(who, page):
        path = page.format(
            run=middle.id, session=middle.session_id, trace=middle.trace_id, time=middle.created_at
        )
        before = cpu_seconds(world.process.pid)
        for _ in range(REQUESTS):
            async with callers[who].request("GET", path) as response:
                assert response.status == 200, path
                if response.content_type == "text/event-stream":  # Its first update has everything.
                    while not (await response.content.readany()).endswith(b"}\n\n"):
                        pass
                else:
                    await response.read()
        return (cpu_seconds(world.process.pid) - before) * 1000 / REQUESTS

    return cost


async def first_page(world):
    """All that Chromium asks for, with an empty cache, until the chat shows a first answer."""
    executable, asked = next(filter(None, map(shutil.which, BROWSERS))), []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, args=FLAGS)
        page = await browser.new_page()
        page.on("request", lambda request: asked.append(request.url))
        await enter(world, page)
        await say(page, "hi")
        await answers(page).wait_for()
        size = sum(await page.evaluate("performance.getEntries().map(e => e.transferSize ?? 0)"))
    outside = sum(not url.startswith(f"{world.api.url}/") for url in asked)
    print(f"The first page: {size:,} bytes in {len(asked)} requests, {outside} to another host.")


async def compare(fill, sizes, unit, pages):
    async with contextlib.AsyncExitStack() as stack:
        costs = []
        for size in sizes:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            costs.append(await filled(await stack.enter_async_context(World(folder)), fill, size))
        print(f"The gateway's CPU time for a page, with {sizes[0]:,} and {sizes[1]:,} {unit}:")
        for who, page in pages:
            rounds = [[await cost(who, page) for cost in costs] for _ in range(ROUNDS)]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            print(f"{who:6}{page:52}{small:7.1f} ms{large:7.1f} ms{large / small:7.2f}x")


async def main():
    with tempfile.TemporaryDirectory() as empty:
        async with World(Path(empty)) as world:
            await first_page(world)
    await compare(multiply, SIZES, "runs", PAGES)


if __name__ == "__main__":
    asyncio.run(main())
