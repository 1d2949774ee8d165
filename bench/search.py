"""Times the search of conversations as they grow: `python -m bench.search [POSTGRES_URL]`.

The messages are written straight into the index. Each has 12 words, which are drawn from 50,000 by
Zipf's law, and belongs to one of 20 chats. A PostgreSQL database must be empty.
"""

import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from sayso.adapters.conversation_search.index import scope_term
from sayso.runtime.core.records import Entry, MessageTerms
from sayso.runtime.core.values import Message
from tests.support.world import World

SIZES, PAGE, REPEATS = (100_000, 1_000_000), 10_000, 21
WORDS = [f"w{rank}" for rank in range(1, 50_001)]
WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
QUERIES = {
    "A common word": "w3",
    "A rarer word": "w300",
    "A very rare word": "w40000",
    "An absent word": "zebra",
    "Three words that seldom meet": "w20 w300 w4000",
}


def add_messages(tx, session_id: str, first: int, rng: random.Random) -> None:
    chats, entries, rows = [scope_term(f"chat {number}") for number in range(20)], [], []
    for seq in range(first, first + PAGE):
        words = rng.choices(WORDS, cum_weights=WEIGHTS, k=12)
        place = {"tenant": "default", "session_id": session_id, "seq": seq}
        facts = {"run_id": str(seq), "turn_id": "", "kind": "message", "created_at": 0}
        entries.append(Entry(message=Message("user", " ".join(words)), **place, **facts))
        rows.append(MessageTerms(terms=" ".join([rng.choice(chats), *set(words)]), **place))
    tx.entries.add(*entries)
    tx.message_terms.add(*rows)


async def main(folder: Path, database_url: str | None) -> None:
    async with World(folder, database_url) as world:
        api, rng, times = await world.start(), random.Random(1), {name: [] for name in QUERIES}
        session_id, engine = (await api.chat("hi"))["sessionId"], world.engine
        for done, size in itertools.pairwise([0, *SIZES]):
            for first in range(done + 10, size + 10, PAGE):
                await engine.store.write(lambda tx, n=first: add_messages(tx, session_id, n, rng))
            if database_url:
                world.rows("ANALYZE")
            for name, query in QUERIES.items():
                found = []
                for _ in range(REPEATS):
                    began = time.perf_counter()
                    await engine.search.find_closest("chat 7", query, 40)
                    found.append((time.perf_counter() - began) * 1000)
                times[name].append(statistics.median(found))
        for name, (small, large) in times.items():
            print(f"{name}: {small:.1f} ms, and then {large:.1f} ms ({large / small:.1f} times)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(main(Path(name).resolve(), sys.argv[1] if sys.argv[1:] else None))
