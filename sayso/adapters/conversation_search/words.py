"""Turns messages and queries into terms, and finds a query's terms in a text."""

import re
from itertools import pairwise

from sayso.adapters.knowledge import tokenizer
from sayso.runtime.ports.search import Excerpt

MAX_TERMS = 32  # Of a query.
MAX_SCANNED = 200_000  # The characters of a text that are searched for its first match.
_PIECE = re.compile(r"\S{1,80}")
# Burmese and Khmer have no spaces either, but the tokenizer splits them only at vowel signs.
# Changing that would mean indexing every knowledge base again.
_BURMESE_AND_KHMER = "[\u1000-\u1049\u1050-\u109d\u1780-\u17d3\u17e0-\u17e9]"
_PHRASE = re.compile(f"{_BURMESE_AND_KHMER}+")
_LETTER_OR_WORD = re.compile(f"({_BURMESE_AND_KHMER})|{tokenizer.WORD.pattern}")
_HAN = re.compile(f"[{tokenizer.HAN}]")


def terms_of(text: str) -> list[str]:
    """Return the terms under which a text is indexed, with repeats."""
    letters = (term for phrase in _PHRASE.findall(text) for term in (*phrase, *_pairs(phrase)))
    return [*tokenizer.terms(_PHRASE.sub(" ", text)), *letters]


def query_terms(query: str) -> list[str]:
    weights = tokenizer.of_query(_PHRASE.sub(" ", query))
    weights |= {term: 1 for phrase in _PHRASE.findall(query) for term in _pairs(phrase) or [phrase]}
    return ([term for term, weight in weights.items() if weight >= 1] or list(weights))[:MAX_TERMS]


def readings(query: str) -> list[list[str]]:
    """Return the lists of terms to try in turn, until one has matches.

    In Chinese, nothing shows where a word ends. So if the characters are not found in the query's
    order, they are looked for one by one. Letters and syllables are not, as most texts have them
    all. The last forms are for Turkish, in which the small letter of `I` has no dot.
    """
    apart = _HAN.sub(r" \g<0> ", query)
    forms = (query, apart, query.replace("I", "ı"), query.replace("ı", "I"))
    return [list(terms) for terms in dict.fromkeys(tuple(query_terms(f)) for f in forms) if terms]


def has_words(text: str, query: str) -> bool:
    found = set(terms_of(text))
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
    split = ["", *filter(None, _LETTER_OR_WORD.split(part)), ""]
    for before, piece, after in zip(split, split[1:], split[2:], strict=False):
        pairs = (before + piece, piece + after) if _LETTER_OR_WORD.match(piece) else ()
        matches = not wanted.isdisjoint([*terms_of(piece), *pairs])
        if pieces and pieces[-1][1] == matches:
            piece = pieces.pop()[0] + piece
        pieces.append((piece, matches))
    return pieces


def _first(text: str, terms: list[str]) -> int | None:
    wanted, pieces = set(terms), _PIECE.finditer(text, 0, MAX_SCANNED)
    return next((p.start() for p in pieces if not wanted.isdisjoint(terms_of(p[0]))), None)


def _pairs(phrase: str) -> list[str]:
    return [one + other for one, other in pairwise(phrase)]
