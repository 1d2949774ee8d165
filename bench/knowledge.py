"""Search over 10,000 and 100,000 passages, its relevance, and what indexing does to chats.

.venv/bin/python -m bench.knowledge [--postgres]

The text is the installed packages' source and documentation, in a fixed shuffled order. The
vectors are random, so the hybrid figure is the search's own cost, without a model's.
With --postgres it starts a server, and measures only search, with the server's CPU time counted.
"""

import asyncio
import contextlib
import random
import re
import sqlite3
import statistics
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

from sayso.adapters.knowledge import chunks, tokenizer
from sayso.adapters.knowledge.service import KnowledgeService
from sayso.adapters.knowledge.vector_search import VectorSearch
from sayso.adapters.store import database
from sayso.adapters.store.postgres import database as postgres
from sayso.adapters.store.postgres.store import PostgresStore
from sayso.adapters.store.sqlite import SqliteStore
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.records import Agent, NodeLease
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.node.hub import Hub
from sayso.runtime.node.local import LocalNode
from sayso.runtime.tools.toolbox import Toolbox
from tests.support import servers
from tests.support.world import World

SIZES = (10_000, 100_000)
AGENT = Agent(id=1, tenant="default", name="reader")
COMMON = ["the", "self", "return value", "import from none", "if not self return type name"]


def files(passages):
    """Names and texts, until they make so many passages."""
    found = Path(sysconfig.get_path("purelib")).rglob("*")
    paths = sorted(p for p in found if p.suffix in (".py", ".pyi", ".md") or p.name == "METADATA")
    random.Random(1).shuffle(paths)
    for number, path in enumerate(paths):
        if 2000 < len(text := path.read_text(errors="ignore")) < 400_000 and "\0" not in text:
            yield (name := f"{number}/{path.name}"), text
            if (passages := passages - sum(1 for _ in chunks.passages(name, text))) <= 0:
                return
    raise SystemExit("Too little text is installed. Install every extra and group.")


def transaction(place, *, write):
    """A place is a file, or the URL of a database."""
    return (database if isinstance(place, Path) else postgres).transaction(place, write=write)


def questions(place):
    """Sentences that the smaller base holds, whole and as three of their words."""
    with transaction(place, write=False) as tx:
        texts = [passage.text for passage in tx.passages.find()]
    found = {m[0] for text in texts if (m := re.search(r"[A-Z][a-z]+( [a-z]+){7,14}", text))}
    chance = random.Random(2)
    sentences = chance.sample(sorted(found), 200)
    words = ([word for word in s.split() if len(word) > 3] or [s] for s in sentences)
    keywords = [" ".join(chance.sample(some, min(3, len(some)))) for some in words]
    return {"sentences": sentences, "three keywords": keywords, "common words": COMMON * 20}


class RandomVectors:
    name, delay = "random", None

    async def embed(self, texts, *, query):
        return np.random.default_rng().standard_normal((len(texts), 384))

    async def close(self):
        pass


@contextlib.asynccontextmanager
async def opened(place, *, hybrid=False):
    if isinstance(place, Path):
        store = SqliteStore(place)
    else:
        store = PostgresStore(place, lease=7200, connections=4)
        await store.registry.join(
            NodeLease(id=place[-9:], tenant="", name="", version="", channels=())
        )
    meaning = VectorSearch(RandomVectors(), 0, store) if hybrid else None
    library = KnowledgeService(store, LocalNode(Hub(Secrets()), 1), Toolbox(), [], meaning)
    running = asyncio.create_task(library.run(Faults()))
    yield library
    running.cancel()
    await asyncio.wait([running])
    await store.close()


async def build(place, size):
    (database if isinstance(place, Path) else postgres).prepare(place)
    with transaction(place, write=True) as tx:
        tx.agents.add(AGENT)
    async with opened(place) as library:
        began = time.process_time()
        for name, text in files(size):
            await library.put(AGENT, name, text.encode(), "text/plain")
        seconds = time.process_time() - began + spent_by(backends(place))
    if isinstance(place, Path):
        stored = place.stat().st_size
    else:
        [[stored]] = servers.query(place, "SELECT pg_database_size(current_database())")
    print(f"{size:,} passages: indexed in {seconds:.0f} CPU s, {stored / 2**20:.0f} MiB")


def backends(place):
    ours = "datname = current_database() AND application_name LIKE 'sayso%'"
    if isinstance(place, Path):
        return []
    return [pid for [pid] in servers.query(place, f"SELECT pid FROM pg_stat_activity WHERE {ours}")]


def spent_by(pids):
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


async def search(library, query):
    return await library.search(AGENT.id, query, 6)


async def costs(paths, kinds, *, hybrid):
    async with opened(paths[0], hybrid=hybrid) as small, opened(paths[1], hybrid=hybrid) as large:
        for library in (small, large):
            while (await search(library, "ready")).notes:
                await asyncio.sleep(0.5)
        pids = [pid for path in paths for pid in backends(path)]
        for kind, queries in kinds.items():
            spent = {small: [], large: []}
            for query in queries:
                for library, times in spent.items():
                    began = spent_by(pids) + time.process_time()
                    await search(library, query)
                    times.append(1000 * (time.process_time() + spent_by(pids) - began))
            few, many = map(statistics.mean, spent.values())
            print(
                f"{'Hybrid' if hybrid else 'Words'}, {kind}: {few:.1f} and {many:.1f} CPU ms "
                f"({many / few:.2f}x); slowest {max(spent[large]):.0f} ms"
            )


async def relevance(path, kinds):
    """Against FTS5's own BM25, which scores every match."""
    with contextlib.closing(sqlite3.connect(path)) as base:
        base.execute("CREATE VIRTUAL TABLE temp.every USING fts5(terms, tokenize = ascii)")
        base.execute("INSERT INTO every (rowid, terms) SELECT id, terms FROM passages")
        statement = (
            "SELECT text FROM passages WHERE id = "
            "(SELECT rowid FROM every WHERE every MATCH ? ORDER BY rank LIMIT 1)"
        )
        async with opened(path) as library:
            for kind in ("sentences", "three keywords"):
                agreed = 0
                for query in kinds[kind]:
                    any_term = " OR ".join(f'"{term}"' for term in tokenizer.of_query(query))
                    [[best]] = base.execute(statement, (any_term,))
                    agreed += any(hit.text == best for hit in (await search(library, query)).hits)
                share = agreed / len(kinds[kind])
                print(
                    f"{path.stem}, {kind}: a full ranking's best is among the six for {share:.0%}"
                )


async def chats(folder):
    async def turns(more):
        times = []
        while more(times):
            began = time.monotonic()
            await api.chat("hi")
            times.append(1000 * (time.monotonic() - began))
        return f"median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms"

    (large := folder / "large.txt").write_text("\n".join(text for _, text in files(SIZES[0])))
    async with World(folder) as world:
        api = await world.spawn()
        await api.chat("warm")
        idle = await turns(lambda times: len(times) < 200)
        with large.open("rb") as file:
            at = "/api/v1/agents/1/knowledge/documents/large.txt"
            upload = asyncio.create_task(api.data("PUT", at, data=file))
            busy = await turns(lambda _: not upload.done())
        print(f"A turn: {idle}. While {(await upload)['passages']:,} passages go in: {busy}")


async def searches(places):
    for place, size in zip(places, SIZES, strict=True):
        await build(place, size)
    kinds = questions(places[0])
    for hybrid in (False, True):
        await costs(places, kinds, hybrid=hybrid)
    return kinds


async def main(folder):
    kinds = await searches(paths := [folder / f"{size}.db" for size in SIZES])
    for path in paths:
        await relevance(path, kinds)
    await chats(folder)


if __name__ == "__main__":
    if "--postgres" in sys.argv:
        with servers.Postgres() as server:
            asyncio.run(searches([server.database() for _ in SIZES]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(main(Path(scratch)))
