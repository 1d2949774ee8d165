"""With many tools, requests carry only their names, and `load_tools` brings in the definitions.

Which are loaded follows from the ledger, so it outlasts a restart and needs no state of its own.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from pydantic import Field

from sayso.runtime.ports.tool import Result, Tool, ToolContext, ToolError, ToolSpec
from sayso.runtime.records import Entry
from sayso.runtime.tools.typed import Arguments, TypedTool

NAME = "load_tools"
UPFRONT_BYTES = 10_000  # Of added tools' definitions. With more, all of them wait to be loaded.
LISTED_BYTES = 6000
MAX_FOUND, MAX_LOADED = 8, 24


class Wanted(Arguments):
    query: str = Field(min_length=1, max_length=2000, description="Tools' names, or keywords")


class LoadTools(TypedTool[Wanted]):
    outside = False

    def __init__(self, waiting: Mapping[str, Tool]) -> None:
        about = "Load more tools, so that you can call them."
        super().__init__(NAME, about, Wanted, read_only=True)
        self.waiting = waiting

    def briefing(self, context: ToolContext) -> str:
        by_source: dict[str, list[str]] = {}
        for name in self.waiting:
            source, joint, rest = name.partition("__")
            by_source.setdefault(source + joint if rest else "", []).append(rest or name)
        lines = [f"More tools, to be loaded with {NAME} before use:"]
        for prefix, names in by_source.items():
            listed, room = ", ".join(names), LISTED_BYTES // len(by_source)
            if len(listed) > room:
                listed = f"{listed[:room].rpartition(', ')[0]} and more; search by keyword"
            lines.append(f"- {prefix}*: {listed}")
        return "\n".join(lines)

    async def call(self, arguments: Wanted, context: ToolContext) -> Result:
        terms = set(re.findall(r"[\w-]+", arguments.query.lower()))
        words = _words(arguments.query)
        named = [n for n in self.waiting if {n.lower(), n.lower().partition("__")[2]} & terms]
        scores = {
            name: 3 * len(words & _words(name)) + len(words & _words(tool.spec.description))
            for name, tool in self.waiting.items()
        }
        likely = sorted(filter(scores.__getitem__, scores), key=scores.__getitem__, reverse=True)
        exact = len(named) >= len(terms)
        found = list(dict.fromkeys(named + ([] if exact else likely[:MAX_FOUND])))[:MAX_LOADED]
        if not found:
            raise ToolError("No tool fits that. Try its name from the list, or other words.")
        lines = (f"- {name}: {self.waiting[name].spec.description[:100]}" for name in found)
        return Result("\n".join(["You can now call:", *lines]), loaded=tuple(found))


def with_loader(tools: dict[str, Tool]) -> dict[str, Tool]:
    added = {name: tool for name, tool in tools.items() if tool.added}
    if sum(tool.spec.size for tool in added.values()) <= UPFRONT_BYTES:
        return tools
    return tools | {NAME: LoadTools(added)}


def offered(tools: Mapping[str, Tool], entries: Sequence[Entry]) -> list[ToolSpec]:
    if not isinstance(loader := tools.get(NAME), LoadTools):
        return [tool.spec for tool in tools.values()]
    latest = dict.fromkeys(name for name in _mentioned(entries) if name in loader.waiting)
    names = [name for name in tools if name not in loader.waiting]
    return [tools[name].spec for name in names + sorted(list(latest)[:MAX_LOADED])]


def _mentioned(entries: Sequence[Entry]) -> Iterable[str]:
    for entry in reversed(entries):
        yield from entry.message.loaded
        yield from (call.tool for call in entry.message.calls)


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[^\W_]{2,}", text.lower())}
