"""Splits text into search terms. If this changes, everything must be indexed again.

A term contains only letters, digits and combining marks. In scripts that are written without
spaces, each character and each pair of adjacent characters is a term, so no dictionary is needed.
"""

import functools
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator

MAX_TERM_CHARACTERS = 64
STRESSED = "·"  # Appended to a term to mark it as frequent in its passage.
_HIRAGANA = "\u3041-\u3096"
HAN = "\u3005-\u3007\u3400-\u9fff\U00020000-\U000323af"
_KATAKANA, _HANGUL, _THAI_AND_LAO = "\u30a1-\u30fa\u30fc", "\uac00-\ud7a3", "\u0e01-\u0edf"
_UNSPACED = HAN + _HIRAGANA + _KATAKANA + _HANGUL + _THAI_AND_LAO
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # `\w` does not match the vowel signs of these scripts.
_RUNS = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]+|[{_INDIC}])+)")
_ACCENTS = re.compile("[\u00ad\u0300-\u036f\u05b0-\u05bd\u064b-\u065f]")
# One word as it is written, or one character of a script without spaces.
WORD = re.compile(rf"([{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_INDIC}]|{_ACCENTS.pattern})+)")
_GRAMMAR = re.compile(f"[{_HIRAGANA}的了是在有和吗嗎呢吧这這那哪什么麼怎我你他她它们們请請]")
_MAY_BE_A_WORD = re.compile(f"[{HAN}{_HANGUL}]")
_STOP_WORDS = frozenset(
    "a about an and any are as at be but by can could did do does for from had has have how i if "
    "in is it its me my of on or our s should so t than that the their them then there these they "
    "this to was we were what when where which who why will with would you your".split()
)


def of_passage(text: str) -> str:
    """Return a passage's terms as one string, with a space on each side of every term.

    Each frequent term is repeated once at the end, with the `STRESSED` mark.
    """
    found = list(terms(text))
    threshold = 1 + len(found) / 50
    stressed = [term + STRESSED for term, count in Counter(found).items() if count > threshold]
    return " ".join(["", *found, *stressed, ""])


def terms(text: str) -> Iterator[str]:
    """Yield a text's terms in order, with repeats."""
    stem = _stemmer()
    for run, word in _runs(text):
        if word:
            yield stem(word[:MAX_TERM_CHARACTERS])
        else:
            yield from run
            yield from _pairs(run)


def of_query(query: str) -> dict[str, float]:
    """Return a query's terms and weights. A passage matches if its terms weigh at least 1."""
    stem, runs = _stemmer(), _runs(query)
    strong, weak, stop_words = list[str](), set[str](), list[str]()
    for run, word in runs:
        if word:
            (stop_words if word in _STOP_WORDS else strong).append(stem(word[:MAX_TERM_CHARACTERS]))
        elif len(run) == 1:
            (stop_words if _GRAMMAR.match(run) else strong).append(run)
        else:
            pairs = _pairs(run)
            strong += [pair for pair in pairs if not _GRAMMAR.search(pair)]
            weak |= {pair for pair in pairs if _GRAMMAR.search(pair)}
            if len(run) > 2:  # A longer run may contain words of a single character.
                weak |= set(_MAY_BE_A_WORD.findall(_GRAMMAR.sub("", run)))
    weights = {term: _weak_weight(term, weak) for term in sorted(weak)} | dict.fromkeys(strong, 1.0)
    return weights or dict.fromkeys(stop_words, 1.0)


def _weak_weight(term: str, weak: set[str]) -> float:
    """Weigh a weak term so that half of the weak terms of its length add up to a match."""
    return min(1.0, 2 / sum(len(other) == len(term) for other in weak))


def _runs(text: str) -> list[tuple[str, str]]:
    """Split text into pairs of (unspaced run, word). One part of each pair is empty."""
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return _RUNS.findall(unicodedata.normalize("NFC", plain))


def _pairs(run: str) -> list[str]:
    return list(map(operator.add, run, run[1:]))


@functools.cache
def _stemmer() -> Callable[[str], str]:
    from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

    return functools.lru_cache(20_000)(SnowballStemmer("english").stem_word)
