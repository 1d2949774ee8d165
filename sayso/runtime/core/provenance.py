"""Tracks which web addresses came from a person or a search, rather than from a model.

A model could leak private data by putting it in an address. An address that a person typed or a
search returned holds no such data, so it can be fetched without approval.
"""

import re
from collections.abc import Iterator, Sequence

from sayso.runtime.core.records import Entry

MAX_LINKS = 200
_LINK = re.compile(r"(?:https?://|(?<![\w./@-])www\.)[^\s<>\"`]{1,8000}", re.IGNORECASE | re.ASCII)


def find_links(text: str) -> tuple[str, ...]:
    """Return the addresses in a person's text, each with and without trailing punctuation."""
    found = _LINK.findall(text.replace("](", "] ("))[:MAX_LINKS]
    return tuple(dict.fromkeys(variant for link in found for variant in _variants(link)))


def _variants(link: str) -> Iterator[str]:
    """Yield the places where the address could end. Each is a prefix of it, so none adds data."""
    link = f"https://{link}" if link[0] in "wW" else link
    yield link
    # In Chinese and Japanese, text can follow an address without a space.
    for end in (r"[\s。，、；！？（）「」”’]", r"[^!-~]"):
        start = re.split(end, link, maxsplit=1)[0].rstrip(".,;:!?")
        yield from (start, start.removesuffix(")"), start.rstrip(".,;:!?)]'*_"))


def trusted_links(entries: Sequence[Entry]) -> frozenset[str]:
    """Return the addresses that people typed in this conversation or that searches returned."""
    return frozenset(link for entry in entries for link in entry.message.links)
