"""Where a run's words came from, which decides what it may do unasked."""

import re
from collections.abc import Iterable, Mapping, Sequence

from sayso.runtime.ports.tool import Tool
from sayso.runtime.records import Entry, Run, Step

MAX_LINKS = 200


def links(text: str) -> tuple[str, ...]:
    """The addresses in a person's words, with and without the punctuation that may end them."""
    found = re.findall(r"https?://[^\s<>\"`]+", text, re.IGNORECASE)[:MAX_LINKS]
    trimmed = (link.rstrip(ends) for link in found for ends in ("", ".,;:!?。，", ".,;:!?。，)]'*"))
    return tuple(dict.fromkeys(trimmed))


def vouched_links(entries: Sequence[Entry]) -> frozenset[str]:
    """Those that people typed in this conversation, and that searches returned."""
    return frozenset(link for entry in entries for link in entry.message.links)


def read_outside(
    run: Run, entries: Sequence[Entry], journal: Iterable[Step], tools: Mapping[str, Tool]
) -> bool:
    """Whether the run has seen words that neither its sender nor the operator wrote."""
    own = [entry.message for entry in entries if entry.run_id == run.id]
    waiting = {step.call.id for step in journal}
    made = (call for message in own for call in message.calls if call.id not in waiting)
    return run.outside or any(c.tool not in tools or tools[c.tool].outside for c in made)
