"""Turns a query into terms, and finds those terms in a text."""

import re

from sayso.adapters.knowledge import tokenizer
from sayso.runtime.ports.search import Excerpt

MAX_TERMS = 32  # Of a query.
MAX_SCANNED = 200_000  # The characters of a text that are searched for its first match.
_PIECE = re.compile(r"\S{1,80}")


def query_terms(query: str) -> list[str]:
    weights = tokenizer.of_query(query)
    return ([term for term, weight in weights.items() if weight >= 1] or list(weights))[:MAX_TERMS]


def readings(query: str) -> list[list[str]]:
    """Return the lists of terms to try in turn, until one has matches.

    In a script without spaces, nothing shows where a word ends. So if the characters are not found
    in the query's order, they are looked for one by one. The last forms are for Turkish, in which
    the small letter of `I` has no dot.
    """
    apart = " ".join(tokenizer.WORD.findall(query))
    forms = (query, apart, query.replace("I", "ı"), query.replace("ı", "I"))
    return [list(terms) for terms in dict.fromkeys(tuple(query_terms(f)) for f in forms) if terms]


def has_words(text: str, query: str) -> bool:
    found = set(tokenizer.terms(text))
    return any(found.issuperset(terms) for terms in readings(query))


def excerpt(text: str, query: str, length: int) -> Excerpt:
    """Return the part of a text around its first match, on one line, with the matches marked."""
    text, start, tried = " ".join(text.split()), 0, readings(query)
    if len(text) > length:
        first = next((at for terms in tried if (at := _first(text, terms)) is not None), 0)
        start = max(0, min(first - length // 4, len(text) - length))
    end, wanted = start + length, {term for terms in tried for term in terms}
    part = ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")
    pieces: Excerpt = []
    for piece in filter(None, tokenizer.WORD.split(part)):
        matches = not wanted.isdisjoint(tokenizer.terms(piece))
        if pieces and pieces[-1][1] == matches:
            piece = pieces.pop()[0] + piece
        pieces.append((piece, matches))
    return pieces


def _first(text: str, terms: list[str]) -> int | None:
    wanted, pieces = set(terms), _PIECE.finditer(text, 0, MAX_SCANNED)
    return next((p.start() for p in pieces if not wanted.isdisjoint(tokenizer.terms(p[0]))), None)
