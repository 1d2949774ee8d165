"""BM25 keyword search, at a cost that hardly grows with the size of the knowledge base.

The full-text index returns a bounded number of candidate passages. Only those are read and scored.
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
# The index returns at most this many passages for a term. Such a term counts as common.
COMMON = 800
MAX_SCORED = 256  # The number of candidate passages that are read and scored.
K1, B = 1.2, 0.75


def search(tx: Tx, agent_id: int, size: int, query: Mapping[str, float]) -> list[Passage]:
    """Return the passages that match the query, best first.

    `size` is the number of passages that the agent has. `query` maps each term to its weight.
    """
    index = fts.index(tx, agent_id)
    find = partial(index.find_passages, limit=COMMON)
    ids_by_term: dict[str, set[int]] = {}
    term_weights: dict[str, float] = {}  # The weight in the query, times the IDF.
    common: list[str] = []
    for term in heapq.nlargest(MAX_TERMS, query, key=query.__getitem__):
        if count := len(ids := find([term])):
            if count == COMMON:
                count = max(count, index.estimate(term))
                common.append(term)
            ids_by_term[term] = set(ids)
            term_weights[term] = query[term] * math.log(
                1 + (max(size - count, 0) + 0.5) / (count + 0.5)
            )
    # A common term's passages were cut off at the limit. Find more of them by searching for several
    # terms together.
    if common:
        for group in (term_weights, common):
            terms = sorted(group, key=term_weights.__getitem__, reverse=True)[:MAX_JOINED]
            while len(terms) > 1 and not set(common).isdisjoint(terms):
                ids = find(terms)
                for term in terms:
                    ids_by_term[term].update(ids)
                terms = terms[:-1] if len(ids) < MAX_SCORED else []
    # Estimate each score from the index alone, to choose which passages to read.
    estimates = defaultdict[int, float](float)
    for term, weight in term_weights.items():
        stressed = find([term + STRESSED])
        for passage_id in ids_by_term[term].union(stressed):
            estimates[passage_id] += weight
        for passage_id in stressed:
            estimates[passage_id] += weight * 0.7
    return _rank(
        read_passages(tx, heapq.nlargest(MAX_SCORED, estimates, key=estimates.__getitem__)),
        query,
        term_weights,
    )


def read_passages(tx: Tx, ids: Iterable[int]) -> list[Passage]:
    return tx.passages.find(id=pad_ids(ids), order="id")


def pad_ids(ids: Iterable[int]) -> tuple[int, ...]:
    """Pad the ids with zeros to a multiple of 64.

    The store compiles one statement for each number of ids, and padding keeps those few.
    """
    given = tuple(ids)
    return given + (0,) * (-len(given) % 64)


def _rank(
    passages: list[Passage], query: Mapping[str, float], term_weights: Mapping[str, float]
) -> list[Passage]:
    average_length, scores = sum(len(p.terms) for p in passages) / max(len(passages), 1), {}
    for passage in passages:
        counts = {term: n for term in term_weights if (n := passage.terms.count(f" {term} "))}
        damping = K1 * (1 - B + B * len(passage.terms) / average_length)
        # The matched terms must weigh at least 1 in the query, allowing for rounding.
        if sum(map(query.__getitem__, counts)) > 0.99:
            scores[passage.id] = sum(
                term_weights[term] * n / (n + damping) for term, n in counts.items()
            )
    return sorted((p for p in passages if p.id in scores), key=lambda p: -scores[p.id])
