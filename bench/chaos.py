"""Strike three nodes and their servers again and again under traffic, and count the damage.

    .venv/bin/python -m bench.chaos [--faults 100] [--seed 1] [--lease 4] [--sabotage]

People write on three platforms and over HTTP all the while. One message in five runs a command.
The admin approves some, and answers "Did this run?" by looking at the file that each appends to.
A skewed clock stays skewed, and a cut from Redis lasts into the next faults.
`--sabotage` makes the database break its promises, to show that each counter can rise.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp

from bench import soak
from tests.fakes.model import Reply
from tests.support import servers
from tests.support.api import at
from tests.support.cluster import Cluster
from tests.support.team import says
from tests.support.world import PLATFORMS, World, allow, mark

MESSAGES_A_SECOND, CHATS, PATIENCE = 4, 3, 120
SKEWS = (-86_400, -3600, -30, 30, 3600, 86_400)
DAMAGE = ("lost", "misordered", "side effects missing", "side effects repeated")
UNFINISHED = """SELECT id FROM runs WHERE status NOT IN ('COMPLETED', 'FAILED', 'CANCELLED')
    UNION ALL SELECT slot FROM outbox WHERE status = 'pending'"""
# It takes the newest message first, forgets that calls have begun, and drops some replies.
SABOTAGE = """
CREATE FUNCTION muddle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.position = -abs(NEW.position);
    NEW.checkpoint = replace(NEW.checkpoint, '"attempts":1', '"attempts":0');
    RETURN NEW; END $$;
CREATE TRIGGER muddle BEFORE INSERT OR UPDATE ON runs FOR EACH ROW EXECUTE FUNCTION muddle();
CREATE FUNCTION mislay() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.status = 'dead'; RETURN NEW; END $$;
CREATE TRIGGER mislay BEFORE INSERT ON outbox FOR EACH ROW
    WHEN (NEW.text ~ 'done-m\\d+77$') EXECUTE FUNCTION mislay();
"""


class Callers:
    """HTTP clients behind a load balancer. Each repeats a message until it is acknowledged."""

    def __init__(self, cluster):
        self._cluster, self._turns = cluster, itertools.count()
        self.unsent = defaultdict(asyncio.Queue)

    async def ask(self, method, path, body=None):
        while True:
            node = self._cluster.nodes[next(self._turns) % len(self._cluster.nodes)]
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                answer = await asyncio.wait_for(node.api.ask(method, path, body), 2)
                if answer["code"] != 503:
                    assert answer["code"] in (200, 409), answer
                    return answer["data"]
            await asyncio.sleep(0.1)

    async def say(self, session, text):
        self.unsent[session].put_nowait(text)

    async def send(self, session):
        while text := await self.unsent[session].get():
            body = {"content": text, "clientMessageId": text}
            await self.ask("POST", at(session, "chat?stream=true&sse=async"), body)

    async def recover(self, choices):
        while True:
            for one in await self.ask("GET", "/api/v1/approvals?status=pending"):
                if one["sessionId"] in self.unsent:
                    ran = self._cluster.world.marks(re.search(r"m\d{5}", str(one["arguments"]))[0])
                    body = {"action": "done" if ran else "retry"}
                    if await self.ask("POST", f"/api/v1/runs/{one['runId']}/recover", body):
                        choices["It ran" if ran else "Run again"] += 1
            await asyncio.sleep(1)

    async def count(self, plan):
        total = Counter()
        for session in self.unsent:
            own = {n: acts for n, (*where, acts) in enumerate(plan) if where == [self, session]}
            history = await self.ask("GET", at(session, "messages?limit=1000"))
            texts = [message["content"] for message in history]
            begun = [int(text[1:]) for text in texts if re.fullmatch(r"m\d+", text)]
            answers = [int(n) for text in texts for n in re.findall(r"done-m(\d+)$", text)]
            total.update(soak.damage(self._cluster.world, own, answers, begun))
        return total


class Faults:
    """Each method strikes, and mends what it broke."""

    def __init__(self, cluster, postgres, plan, options):
        self.cluster, self.postgres, self.plan = cluster, postgres, plan
        self.chance, self.lease = random.Random(options.seed), options.lease
        self.takeovers = defaultdict(list)

    async def kill(self, node):
        async with self._taken_over(node):
            await node.process.kill()
        node.to_redis.mend()  # It refuses to start without Redis.
        await node.start()

    async def freeze(self, node):
        async with self._taken_over(node):
            node.freeze()
        node.thaw()

    async def cut_from_postgres(self, node):
        async with self._taken_over(node):
            self.chance.choice([node.to_database.silence, node.to_database.reset])()
        node.to_database.mend()

    async def cut_from_redis(self, node):
        self.chance.choice([node.to_redis.silence, node.to_redis.reset])()
        asyncio.get_running_loop().call_later(self.chance.uniform(1, 10), node.to_redis.mend)

    async def flush_redis(self, _):
        self.cluster.redis.command("FLUSHALL")

    async def restart_postgres(self, _):
        await asyncio.to_thread(self.postgres.stop)
        await asyncio.sleep(self.chance.choice([0, self.lease / 3, self.lease + 1]))
        await asyncio.to_thread(self.postgres.start)

    async def skew_clock(self, node):
        node.skew.value = self.chance.choice(SKEWS)

    @contextlib.asynccontextmanager
    async def _taken_over(self, node):
        """Time it by the table of nodes, and by a message written just after the fault."""
        world, lease, held = self.cluster.world, node.lease, node.holds
        chats = [(im, im.members[-1]) for im in world.platforms if im.kind in held]
        began = time.monotonic()
        yield
        probes = {im: await say(world, self.plan, im, user) for im, user in chats}
        async with asyncio.timeout(PATIENCE):
            while True:  # In a thread, as this loop also carries the nodes' traffic.
                holders = dict(
                    await asyncio.to_thread(world.rows, "SELECT channel, node FROM channel_leases")
                )
                gone = (lease,) not in await asyncio.to_thread(world.rows, "SELECT id FROM nodes")
                if gone and holders.keys() >= set(held):
                    break
                await asyncio.sleep(0.1)
        times = {"Held by another node": time.monotonic() - began} if held else {}
        for im, user in chats:
            answered = began + PATIENCE
            with contextlib.suppress(TimeoutError):  # If it never comes, it counts as lost.
                answered = (await im.wait_for(says(probes[im]), user, PATIENCE)).at
            times[f"Answering in {im.kind}"] = answered - began
        for what, seconds in times.items():
            self.takeovers[what].append(seconds)
            print(f"  {what} after {seconds:.1f} s", file=sys.stderr)


async def say(world, plan, where, chat, *, then=None, pace=0):
    """Returns the answer to expect. With `then`, it asks for a command that ends so."""
    name = f"m{len(plan):05}"
    plan.append((where, chat, bool(then)))
    answer = Reply(f"Here is a reply. done-{name}", pace=pace)
    world.model.on(name, *([mark(name, then)] if then else []), answer)
    world.model.requests.clear()
    await where.say(chat, name)
    return answer.text


async def talk(world, chance, chats, plan):
    while True:
        where, chat = chance.choice(chats)
        asks = where in world.platforms and chance.random() < 0.3
        then = "; sleep 0.5" + " # ask" * asks if chance.random() < 0.2 else None
        await say(world, plan, where, chat, then=then, pace=chance.choice([0] * 8 + [0.02, 0.1]))
        await asyncio.sleep(chance.expovariate(MESSAGES_A_SECOND))


async def strike(faults, options):
    """Every kind equally often, in a seeded order. Two in three hit a node that holds a channel."""
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    order = list(itertools.islice(itertools.cycle(kinds), options.faults))
    faults.chance.shuffle(order)
    nodes = faults.cluster.nodes
    for number, kind in enumerate(order, 1):
        await asyncio.sleep(faults.chance.uniform(0.5, 3))
        victim = faults.chance.choice([*PLATFORMS, *PLATFORMS, *nodes])
        node = victim if victim in nodes else faults.cluster.holder(victim) or nodes[0]
        print(f"{time.strftime('%X')} {number}: {kind}, node {node.port}", file=sys.stderr)
        await getattr(faults, kind)(node)
        await asyncio.gather(*(node.ready() for node in nodes))
    return Counter(order)


async def open_chats(world, callers):
    for im in world.platforms:  # Slack and Discord can only be read back in chats that we know.
        for user in (*im.members[:CHATS], im.members[-1]):
            await im.say(user, "!whoami")
            (await im.wait_for(lambda post: "You are" in post.text, user)).deleted = True
    runs = [await callers.ask("POST", at("new", "chat"), {"content": "hi"}) for _ in range(CHATS)]
    sessions = [(callers, run["sessionId"]) for run in runs]
    return [(im, user) for im in world.platforms for user in im.members[:CHATS]] + sessions


async def chaos(cluster, postgres, options):
    world, callers, plan, choices = cluster.world, Callers(cluster), [], Counter()
    ims = [await world.platform(kind) for kind in PLATFORMS]
    limits = {"max_queued_per_session": 1000, "messages_per_minute": "off"}
    ask = {"tool": "shell", "match": {"command": "*# ask"}, "action": "ask"}
    world.configure(limits=limits, guard=[ask, allow("shell")])
    await cluster.start(3, f"{options.lease}s")
    chats = await open_chats(world, callers)
    if options.sabotage:
        world.rows(SABOTAGE)
    faults = Faults(cluster, postgres, plan, options)

    async with asyncio.TaskGroup() as tasks:
        helping = [soak.decide(world, im, choices) for im in ims] + [callers.recover(choices)]
        helping += [callers.send(chat) for where, chat in chats if where is callers]
        helping = [tasks.create_task(job) for job in helping]
        talking = tasks.create_task(talk(world, random.Random(-options.seed), chats, plan))
        struck = await strike(faults, options)
        talking.cancel()
        for _ in range(PATIENCE // 2):
            await asyncio.sleep(2)
            idle = not world.rows(UNFINISHED)
            totals = soak.count(world, plan) | {"http": await callers.count(plan)}
            if idle and not any(counts["lost"] for counts in totals.values()):
                break
        for task in helping:
            task.cancel()

    soak.show(totals)
    print(f"{options.faults} faults: {dict(struck)}.\nButtons pressed: {dict(choices)}.")
    for what, times in faults.takeovers.items():
        late = sum(seconds > options.lease + 2 for seconds in times)
        print(
            f"{what}: median {statistics.median(times):.1f} s, slowest"
            f" {max(times):.1f} s. {late} of {len(times)} took over the lease plus 2 s."
        )
    tracebacks = sum(log.read_text().count("Traceback") for log in world.folder.glob("*.log"))
    print(f"Tracebacks in the nodes' logs: {tracebacks}.")
    print(f"Requests that a real service would have refused: {world.violations[:5] or 'none'}.")
    return any(counts[kind] for counts in totals.values() for kind in DAMAGE)


async def main(options):
    with tempfile.TemporaryDirectory() as folder, servers.Postgres() as postgres:
        (folder := options.keep or Path(folder)).mkdir(exist_ok=True)
        with servers.Redis() as redis:
            async with World(folder, postgres.database()) as world, Cluster(world, redis) as nodes:
                return await chaos(nodes, postgres, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lease", type=int, default=4, help="in seconds")
    parser.add_argument("--sabotage", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs")
    sys.exit(asyncio.run(main(parser.parse_args())))
