"""What approvals, runs, the audit log and usage cost to show, with 10,000 messages and a million.

.venv/bin/python -m bench.oversight [postgres]

Each run has four messages, one approved request and five audit entries. The runs are spread over 90
days and 50 people, so the larger history is a hundred times as dense. One request in a thousand
is still open.
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from bench.scale import cpu_seconds
from sayso.adapters.audit_search.index import next_batch, store_batch
from sayso.runtime.core.records import Policy, Spending
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import iso_time, new_id
from tests.fakes.model import call
from tests.support import servers
from tests.support.team import client
from tests.support.world import World

MESSAGES = (10_000, 1_000_000)
DAYS, PEOPLE, ROUNDS, REQUESTS = 90, 50, 7, 3
YESTERDAY = "since={0}&until={0}".format((datetime.now(UTC) - timedelta(days=1)).date())
PAGES = [
    ("admin", "/console/approvals"),
    ("user1", "/console/approvals"),
    ("approver", "/console/approvals"),  # Every open request is reserved for someone else.
    ("admin", "/console/memory"),  # An empty page, for the cost of its badge.
    ("user1", "/console/memory"),
    ("approver", "/console/memory"),
    ("admin", "/console/runs"),
    ("admin", "/console/runs?status=FAILED"),
    ("user1", "/console/runs"),
    ("admin", "/console/runs/{run}"),
    ("admin", "/console/audit"),
    ("admin", "/console/audit?q=nowhere"),
    ("admin", "/console/audit?q=report+nowhere&tool=write_file"),
    ("admin", "/console/audit?q=nowhere&" + YESTERDAY),
    ("admin", "/console/audit?q=report"),
    ("admin", "/console/audit?q={run}"),
    ("admin", "/console/audit?person=web:user1&tool=write_file"),
    ("admin", "/console/audit?q=report&person=web:admin&" + YESTERDAY),
    ("admin", "/console/usage"),
    ("user1", "/console/usage"),
]


def multiply(tx, run_id, count):
    """Copy one approved run with its request, messages and audit entries. Returns the middle copy.

    One run in ten gets its events too. The copies' hashes are not valid, which no page checks.
    """
    run = tx.runs.get(id=run_id)
    session, decision = tx.sessions.get(id=run.session_id), tx.decisions.get(run_id=run_id)
    events, entries = tx.events.find(session_id=session.id), tx.entries.find(session_id=session.id)
    log = tx.audit.find(order="seq")
    audited = [entry for entry in log if run.id in entry.facts or decision.id in entry.facts]
    assert (len(entries), len(audited)) == (4, 5)
    seq, rows = (
        log[-1].seq,
        {name: [] for name in "sessions runs entries events decisions audit".split()},
    )
    for number in range(count):
        at = run.created_at - DAYS * 86_400 * (count - number) / count
        run_id, session_id = (f"{int(at * 1000):012x}{new_id()[12:]}" for _ in range(2))
        sender = replace(run.sender, user=f"user{number % PEOPLE}")
        own = {"session_id": session_id, "created_at": at}
        times = {"created_at": at, "active_at": at, "indexed_entry": session.last_entry}
        rows["sessions"].append(replace(session, id=session_id, owner=sender.id, **times))
        status = Status.COMPLETED if number % 13 else Status.FAILED
        by = {"sender": sender, "sender_id": sender.id, "client_message_id": run_id}
        rows["runs"].append(copy := replace(run, id=run_id, status=status, **by, **own))
        own["run_id"] = run_id
        rows["entries"] += [replace(entry, **own) for entry in entries]
        rows["events"] += [replace(event, **own) for event in events if number % 10 == 0]
        asked = replace(decision, id=new_id()[:7:-1], asker=sender, settled_at=at, **own)
        if number % 1000 == 0:
            waiting = {"status": "pending", "votes": (), "settled_at": None, "remind_at": None}
            asked = replace(asked, policy=Policy(("web:dba",)), **waiting)
        rows["decisions"].append(asked)
        for entry in audited:
            facts = entry.facts.replace(run.id, run_id).replace(decision.id, asked.id)
            changed = {
                "facts": facts.replace(decision.call.id, f"call_{run_id}"),
                "at": iso_time(at),
            }
            actor = sender.id if entry.actor == run.sender_id else entry.actor
            text = entry.text and entry.text.replace("NUMBER", f"n{number}")
            rows["audit"].append(
                replace(entry, seq=(seq := seq + 1), actor=actor, text=text, **changed)
            )
        if number == count // 20 * 10:
            middle = copy
        if number % 1000 == 999 or number == count - 1:
            for name, batch in rows.items():
                getattr(tx, name).add(*batch)
                batch.clear()
    today, each = int(run.created_at // 86_400), 30 * count // DAYS // PEOPLE + 1
    holders = {f"web:user{n}": each for n in range(PEOPLE)}
    holders |= dict.fromkeys(("tenant", "agent/1"), each * PEOPLE)
    for day in range(today - DAYS, today):
        tx.spending.add(
            *(Spending(tenant="default", holder=h, day=day, tokens=n) for h, n in holders.items())
        )
    return middle


def build_index(world):
    """Index the log as a gateway does after an upgrade, but without its pauses."""
    began, has_more = time.monotonic(), True
    while has_more:
        with world.transaction(write=True) as tx:
            for _ in range(50):
                progress, changed, has_more = next_batch(tx)
                store_batch(progress, changed, tx)
    [[count]] = world.rows("SELECT count(*) FROM audit")
    print(f"Indexing {count:,} audit entries took {time.monotonic() - began:.0f} s.", flush=True)


async def filled(world, messages):
    """Fill a gateway, and return a function that gives one page's cost in ms."""
    api = await world.spawn()
    world.model.on("go", call("write_file", path="report-NUMBER.txt", content="a"), "The report.")
    callers = {"admin": api, "user1": await client(world, "user1")}
    callers["approver"] = await client(world, "approver", "approver")
    await api.decide(run := await callers["user1"].chat("go"))
    await api.reaches(run, "COMPLETED")
    await world.audit_linked()
    await world.stop()
    with world.transaction(write=True) as tx:
        middle = multiply(tx, run["runId"], messages // 4)
    if world.database_url:
        world.rows("ANALYZE")
    build_index(world)
    if world.database_url:
        world.rows("ANALYZE")
    await world.spawn()
    # PostgreSQL's own work is not in the gateway's CPU time, so there the time to answer is taken.
    now = time.monotonic if world.database_url else lambda: cpu_seconds(world.process.pid)

    async def cost(who, page):
        before = now()
        for _ in range(REQUESTS):
            async with callers[who].request("GET", page.format(run=middle.id)) as response:
                assert response.status == 200 and 'role="alert">The' not in await response.text()
        return (now() - before) * 1000 / REQUESTS

    return cost


async def main(on_postgres):
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(servers.Postgres()) if on_postgres else None
        costs = []
        for messages in MESSAGES:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            world = await stack.enter_async_context(World(folder, server and server.database()))
            costs.append(await filled(world, messages))
        print(f"A page's cost with {MESSAGES[0]:,} and {MESSAGES[1]:,} messages:")
        for who, page in PAGES:
            rounds = [[await cost(who, page) for cost in costs] for _ in range(ROUNDS)]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{who:9}{page:78}{small:7.1f} ms{large:7.1f} ms{large / small:7.2f}x", flush=True
            )


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] == ["postgres"]))
