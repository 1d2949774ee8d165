"""The passages that best fit a query's words, by BM25, at a cost that hardly grows with the base.

The index yields a bounded number of likely passages, and only those are read and scored.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

from sayso.adapters.knowledge import fts
from sayso.adapters.knowledge.tokenizer import STRESSED
from sayso.runtime.core.records import Passage
from sayso.runtime.ports.store import Tx

MAX_TERMS, MAX_JOINED = 64, 8
COMMON = 800  # A term in this many passages is not followed to all of them.
READ = 256  # So many passages are scored.
K1, B = 1.2, 0.75


def best(tx: Tx, agent_id: int, size: int, query: Mapping[str, float]) -> list[Passage]:
    """`size` is the number of the agent's passages."""
    index = fts.index(tx, agent_id)
    holding = partial(index.holding, limit=COMMON)
    holders, worth, common = dict[str, set[int]](), dict[str, float](), list[str]()
    for term in heapq.nlargest(MAX_TERMS, query, key=query.__getitem__):
        if count := len(ids := holding([term])):
            if count == COMMON:
                count = max(count, index.estimate(term))
                common.append(term)
            holders[term] = set(ids)
            worth[term] = query[term] * math.log(1 + (max(size - count, 0) + 0.5) / (count + 0.5))
    if common:  # Their later holders count too, where they also hold the rarer terms.
        for some in (worth, common):
            terms = sorted(some, key=worth.__getitem__, reverse=True)[:MAX_JOINED]
            while len(terms) > 1 and not set(common).isdisjoint(terms):
                ids = holding(terms)
                for term in terms:
                    holders[term].update(ids)
                terms = terms[:-1] if len(ids) < READ else []
    promise = defaultdict[int, float](float)
    for term, gain in worth.items():
        stressed = holding([term + STRESSED])
        for passage_id in holders[term].union(stressed):
            promise[passage_id] += gain
        for passage_id in stressed:
            promise[passage_id] += gain * 0.7
    return _scored(read(tx, heapq.nlargest(READ, promise, key=promise.__getitem__)), query, worth)


def read(tx: Tx, ids: Iterable[int]) -> list[Passage]:
    return tx.passages.find(id=padded(ids), order="id")


def padded(ids: Iterable[int]) -> tuple[int, ...]:
    """The store compiles a statement for each number of choices, so keep to a few."""
    given = tuple(ids)
    return given + (0,) * (-len(given) % 64)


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
