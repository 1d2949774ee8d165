"""Loads tool definitions on demand, when there are too many to send with every request.

The system message then lists only the names, and the model calls `load_tools` to get definitions.
The set of loaded tools is derived from the ledger, so it survives a restart without extra state.
"""

import copy
import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from pydantic import Field

from sayso.runtime.core.records import Entry
from sayso.runtime.ports.tool import Result, Tool, ToolContext, ToolError, ToolSpec
from sayso.runtime.tools.typed import Arguments, TypedTool

NAME = "load_tools"
UPFRONT_BYTES = 10_000  # If the added tools' definitions are larger than this, all are deferred.
# Then the list of names and the loaded definitions are limited to these sizes.
LISTED_BYTES, LOADED_BYTES = 4000, 7500
WRAPPING_BYTES = 70  # What a provider's format adds to each definition.
MAX_FOUND = 6
_NAME_WEIGHT = 3


class LoadArguments(Arguments):
    query: str = Field(min_length=1, max_length=2000, description="Tools' names, or keywords")


class LoadTools(TypedTool[LoadArguments]):
    outside = False
    deferred: Mapping[str, Tool]  # The deferred tools, by name.

    def __init__(self) -> None:
        super().__init__(
            NAME, "Load more tools, so that you can call them.", LoadArguments, read_only=True
        )

    def briefing(self, context: ToolContext) -> str:
        by_source: dict[str, list[str]] = {}
        for name in self.deferred:
            source, separator, rest = name.partition("__")
            by_source.setdefault(source + separator if rest else "", []).append(rest or name)
        whole = {source: f"- {source}*: {', '.join(names)}" for source, names in by_source.items()}
        lines: dict[str, str] = {}
        room = LISTED_BYTES
        # Short lists go first, so that the long lists share the remaining space.
        for source in sorted(whole, key=lambda source: len(whole[source])):
            line, share = whole[source].encode(), room // (len(whole) - len(lines))
            if len(line) > share:
                start = line[: max(0, share - 25)].rpartition(b", ")[0] or f"- {source}*:".encode()
                line = start + f" ... {len(by_source[source])} in all".encode()
            lines[source], room = line.decode(), room - len(line) - 1
        heading = f"More tools. Before use, load them with {NAME}, by name or by keywords:"
        return "\n".join([heading, *(lines[source] for source in whole)])

    async def call(self, arguments: LoadArguments, context: ToolContext) -> Result:
        terms = set(re.findall(r"[^\s,;'\"`]+", arguments.query.lower()))
        spellings = {
            name: {name.lower(), name.lower().partition("__")[2]} for name in self.deferred
        }
        found = [name for name in self.deferred if spellings[name] & terms]
        if terms.difference(*(spellings[name] for name in found)):
            found = list(dict.fromkeys(found + self._search(arguments.query)))
        if not found:
            raise ToolError("No tool fits that. Try its name from the list, or other words.")
        loaded = _within_budget(found, self.deferred)
        lines = ["You can now call:"]
        lines += [f"- {name}: {self.deferred[name].spec.description[:100]}" for name in loaded]
        if rest := [name for name in found if name not in loaded]:
            lines.append(f"These did not fit too; load one when you need it: {', '.join(rest)}")
        return Result("\n".join(lines), loaded=tuple(loaded))

    def _search(self, query: str) -> list[str]:
        """Rank tools by keywords. A word counts more in a name, and less if many tools have it."""
        words = _words(query)
        hits = {
            name: dict.fromkeys(words & _words(tool.spec.description), 1)
            | dict.fromkeys(words & _words(name), _NAME_WEIGHT)
            for name, tool in self.deferred.items()
        }
        spread = Counter(word for hit in hits.values() for word in hit)
        scores = {
            name: sum(weight * math.log(1 + len(hits) / spread[w]) for w, weight in hit.items())
            for name, hit in hits.items()
            if hit
        }
        return sorted(scores, key=scores.__getitem__, reverse=True)[:MAX_FOUND]


_LOADER = LoadTools()  # Built once and copied, because building its schema is slow.


def with_loader(tools: dict[str, Tool]) -> dict[str, Tool]:
    """Add `load_tools` to a run's tools, if their definitions are too large to send in full."""
    added = {name: tool for name, tool in tools.items() if tool.added}
    if sum(map(_cost, added.values())) <= UPFRONT_BYTES:
        return tools
    loader = copy.copy(_LOADER)
    loader.deferred = added
    return tools | {NAME: loader}


def offered_specs(tools: Mapping[str, Tool], entries: Sequence[Entry]) -> list[ToolSpec]:
    """Return the definitions to send with a request.

    The most recently loaded or called tools take priority. The others can still be called by name.
    """
    if not isinstance(loader := tools.get(NAME), LoadTools):
        return [tool.spec for tool in tools.values()]
    latest = dict.fromkeys(name for name in _recently_used(entries) if name in loader.deferred)
    names = [name for name in tools if name not in loader.deferred]
    return [tools[name].spec for name in names + sorted(_within_budget(latest, tools))]


def _within_budget(names: Iterable[str], tools: Mapping[str, Tool]) -> list[str]:
    """Return the tools that fit. The first is always kept, or a huge one could never be used."""
    kept: list[str] = []
    room = LOADED_BYTES
    for name in names:
        if (cost := _cost(tools[name])) <= room or not kept:
            kept.append(name)
            room -= cost
    return kept


def _cost(tool: Tool) -> int:
    return tool.spec.size + WRAPPING_BYTES


def _recently_used(entries: Sequence[Entry]) -> Iterable[str]:
    for entry in reversed(entries):
        yield from entry.message.loaded
        yield from (call.tool for call in entry.message.calls)


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    """Split text into search terms, including camelCase parts and pairs of CJK characters."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    words = re.findall(r"[^\W_\u3040-\u9fff]{2,}", text)
    pairs = re.findall(r"(?=([\u3040-\u9fff]{2}))", text)
    return frozenset([word.removesuffix("s") for word in words] + pairs)
