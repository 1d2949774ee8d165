"""Where a run's words came from, which decides what it may do unasked."""

import re
from collections.abc import Iterator, Sequence

from sayso.runtime.core.records import Entry

MAX_LINKS = 200
_LINK = re.compile(r"(?:https?://|(?<![\w./@-])www\.)[^\s<>\"`]{1,8000}", re.IGNORECASE | re.ASCII)


def links(text: str) -> tuple[str, ...]:
    """The addresses in a person's words, with and without the punctuation that may end them."""
    found = _LINK.findall(text.replace("](", "] ("))[:MAX_LINKS]
    return tuple(dict.fromkeys(reading for link in found for reading in _readings(link)))


def _readings(link: str) -> Iterator[str]:
    """Each is a start of what was typed, so none can carry anything out."""
    link = f"https://{link}" if link[0] in "wW" else link
    yield link
    # Chinese and Japanese go on without a space.
    for end in (r"[\s。，、；！？（）「」”’]", r"[^!-~]"):
        start = re.split(end, link, maxsplit=1)[0].rstrip(".,;:!?")
        yield from (start, start.removesuffix(")"), start.rstrip(".,;:!?)]'*_"))


def vouched_links(entries: Sequence[Entry]) -> frozenset[str]:
    """Those that people typed in this conversation, and that searches returned."""
    return frozenset(link for entry in entries for link in entry.message.links)
