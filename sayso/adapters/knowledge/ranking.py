"""The passages that best fit a query's words, by BM25, at a cost that hardly grows with the base.

The index yields a bounded number of likely passages, and only those are read and scored.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sayso.adapters.knowledge import fts
from sayso.runtime.ports.library import Passage
from sayso.runtime.ports.store import Tx

MAX_TERMS = 64
COMMON = 1000  # A term in this many passages is not followed to all of them.
READ = 128  # Of the passages with the rarer terms, and again of those with the common ones.
K1, B = 1.2, 0.75


def best(tx: Tx, agent_id: int, size: int, query: Mapping[str, float]) -> list[Passage]:
    """`size` is the number of the agent's passages."""
    hidden, worth, common = _hidden(tx, agent_id), dict[str, float](), list[str]()
    promise = defaultdict[int, float](float)
    for term in heapq.nlargest(MAX_TERMS, query, key=query.__getitem__):
        if not (count := len(ids := fts.holding(tx, agent_id, [term], COMMON, hidden))):
            continue
        if count == COMMON:
            count = max(count, fts.estimate(tx, agent_id, term))
            common.append(term)
        worth[term] = gain = query[term] * math.log(
            1 + (max(size - count, 0) + 0.5) / (count + 0.5)
        )
        if len(ids) < COMMON:
            for passage_id in ids:
                promise[passage_id] += gain
    likely = set(heapq.nlargest(READ, promise, key=promise.__getitem__))
    if common:
        for terms in (worth, common):
            ordered = sorted(terms, key=worth.__getitem__, reverse=True)
            likely.update(_with_most(tx, agent_id, ordered, hidden))
    return _scored(read(tx, likely), query, worth)


def read(tx: Tx, ids: Iterable[int]) -> list[Passage]:
    return tx.passages.find(id=padded(ids))


def padded(ids: Iterable[int]) -> tuple[int, ...]:
    """The store compiles a statement for each number of choices, so keep to a few."""
    given = tuple(ids)
    return given + (0,) * (-len(given) % 64)


def _with_most(tx: Tx, agent_id: int, terms: list[str], hidden: Sequence[fts.Span]) -> list[int]:
    """Passages with all of the terms, then with all but the last, and so on."""
    found: dict[int, None] = {}
    for count in range(min(len(terms), 8), 0, -1):
        found |= dict.fromkeys(fts.holding(tx, agent_id, terms[:count], READ, hidden))
        if len(found) >= READ:
            break
    return list(found)[:READ]


def _scored(
    passages: list[Passage], query: Mapping[str, float], worth: Mapping[str, float]
) -> list[Passage]:
    usual, scores = sum(len(p.terms) for p in passages) / max(len(passages), 1), {}
    for passage in passages:
        counts = {term: n for term in worth if (n := passage.terms.count(f" {term} "))}
        damping = K1 * (1 - B + B * len(passage.terms) / usual)
        if sum(map(query.__getitem__, counts)) > 0.99:
            scores[passage.id] = sum(worth[term] * n / (n + damping) for term, n in counts.items())
    return sorted((p for p in passages if p.id in scores), key=lambda p: -scores[p.id])


def _hidden(tx: Tx, agent_id: int) -> list[fts.Span]:
    """Passages that are half written or half cleared away. One document is written at a time."""
    spans = []
    for document in tx.documents.find(agent_id=agent_id, current=False):
        ends = (tx.passages.find(document_id=document.id, order=o, limit=1) for o in ("id", "-id"))
        if ids := [passage.id for end in ends for passage in end]:
            spans.append((ids[0], ids[1]))
    return spans
