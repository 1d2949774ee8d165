"""Text as the terms that it is found by. Whatever is stored must be read again if this changes.

A term holds only letters, digits and marks. Scripts that are written without spaces give each
character, and each pair of neighbours, so no dictionary is needed.
"""

import functools
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator

MAX_TERM_CHARACTERS = 64
STRESSED = "·"
_HIRAGANA = "\u3041-\u3096"
_HAN = "\u3005-\u3007\u3400-\u9fff\U00020000-\U000323af"
_KATAKANA, _HANGUL, _THAI_AND_LAO = "\u30a1-\u30fa\u30fc", "\uac00-\ud7a3", "\u0e01-\u0edf"
_UNSPACED = _HAN + _HIRAGANA + _KATAKANA + _HANGUL + _THAI_AND_LAO
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # Their vowel signs are no letters to `\w`.
_RUNS = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]+|[{_INDIC}])+)")
_ACCENTS = re.compile("[\u00ad\u0300-\u036f\u05b0-\u05bd\u064b-\u065f]")
_GRAMMAR = re.compile(f"[{_HIRAGANA}的了是在有和吗嗎呢吧这這那哪什么麼怎我你他她它们們请請]")
_MAY_BE_A_WORD = re.compile(f"[{_HAN}{_HANGUL}]")
_FILLERS = frozenset(
    "a about an and any are as at be but by can could did do does for from had has have how i if "
    "in is it its me my of on or our s should so t than that the their them then there these they "
    "this to was we were what when where which who why will with would you your".split()
)


def of_passage(text: str) -> str:
    """Each with a space on either side. Those that make up much of it come again, `STRESSED`."""
    found = list(_of_text(text))
    often = 1 + len(found) / 50
    stressed = [term + STRESSED for term, count in Counter(found).items() if count > often]
    return " ".join(["", *found, *stressed, ""])


def _of_text(text: str) -> Iterator[str]:
    stem = _stemmer()
    for run, word in _runs(text):
        if word:
            yield stem(word[:MAX_TERM_CHARACTERS])
        else:
            yield from run
            yield from _pairs(run)


def of_query(query: str) -> dict[str, float]:
    """With their weights. A passage is no match unless its terms together weigh 1."""
    stem, runs = _stemmer(), _runs(query)
    firm, weak, fillers = list[str](), set[str](), list[str]()
    for run, word in runs:
        if word:
            (fillers if word in _FILLERS else firm).append(stem(word[:MAX_TERM_CHARACTERS]))
        elif len(run) == 1:
            (fillers if _GRAMMAR.match(run) else firm).append(run)
        else:
            pairs = _pairs(run)
            firm += [pair for pair in pairs if not _GRAMMAR.search(pair)]
            weak |= {pair for pair in pairs if _GRAMMAR.search(pair)}
            if len(run) > 2:  # A sentence may hold words of one character.
                weak |= set(_MAY_BE_A_WORD.findall(_GRAMMAR.sub("", run)))
    weights = {term: _share(term, weak) for term in sorted(weak)} | dict.fromkeys(firm, 1.0)
    return weights or dict.fromkeys(fillers, 1.0)


def _share(term: str, weak: set[str]) -> float:
    """Half of the query's single characters make a match, and so do half of its weak pairs."""
    return min(1.0, 2 / sum(len(other) == len(term) for other in weak))


def _runs(text: str) -> list[tuple[str, str]]:
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return _RUNS.findall(unicodedata.normalize("NFC", plain))


def _pairs(run: str) -> list[str]:
    return list(map(operator.add, run, run[1:]))


@functools.cache
def _stemmer() -> Callable[[str], str]:
    from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

    return functools.lru_cache(20_000)(SnowballStemmer("english").stem_word)
