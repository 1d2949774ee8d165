"""Every tool that the engine has just now. Servers add and withdraw theirs as they come and go."""

import asyncio
import fnmatch
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from sayso.runtime.core.tasks import within
from sayso.runtime.ports.tool import Tool

START_SECONDS = 10  # For so long after the start, runs wait for servers that are still starting.


@dataclass(frozen=True, slots=True)
class Condition:
    """How something that tools stand on is doing: a server, a skill, a folder."""

    kind: str
    name: str
    about: str = ""
    problem: str | None = None
    tenants: frozenset[str] | None = None  # Who may know of it. None: all.


def is_named(tool: str, names: Iterable[str]) -> bool:
    """An agent names its tools one by one, or by globs such as `git__*`."""
    return any(fnmatch.fnmatchcase(tool, name) for name in names)


def unmatched(names: Iterable[str], tools: Mapping[str, Tool]) -> list[str]:
    return [name for name in names if not any(is_named(tool, [name]) for tool in tools)]


class Toolbox(Mapping[str, Tool]):
    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.starting: set[str] = set()  # Sources that have not yet said what they have.
        self._sources: dict[str, list[Tool]] = {}
        self._tools: dict[str, Tool] = {}
        self._reports: list[Callable[[], Iterable[Condition]]] = []
        self._started, self._deadline = asyncio.Event(), 0.0
        self.supply("", tools)

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)

    def expect(self, source: str) -> None:
        """Before the engine starts: this source will soon `supply` its tools, or none."""
        self.starting.add(source)
        self._started.clear()
        self._deadline = time.monotonic() + START_SECONDS

    def supply(self, source: str, tools: Iterable[Tool]) -> None:
        """Replace a source's tools. Their order never depends on which source was quickest."""
        self._sources[source], self._tools = list(tools), {}
        for name in sorted(self._sources):
            for tool in self._sources[name]:
                self._tools.setdefault(tool.spec.name, tool)
        self.starting.discard(source)
        if not self.starting:
            self._started.set()

    async def started(self) -> None:
        if not self._started.is_set():
            await within(self._started, self._deadline - time.monotonic())
            self._started.set()

    def serving(self, tenant: str) -> dict[str, Tool]:
        return {n: t for n, t in self._tools.items() if t.tenants is None or tenant in t.tenants}

    def nameable(self, tenant: str) -> dict[str, Tool]:
        """What an agent may list: also a tool that serves nobody now, like a sandboxless shell."""
        return {n: t for n, t in self._tools.items() if not t.tenants or tenant in t.tenants}

    def report(self, conditions: Callable[[], Iterable[Condition]]) -> None:
        """Have these listed for admins. It is called on the event loop, so it must be quick."""
        self._reports.append(conditions)

    def conditions(self, tenant: str | None) -> list[Condition]:
        """Those that a tenant may know of; with None, all."""
        found = (condition for report in self._reports for condition in report())
        return [c for c in found if tenant is None or c.tenants is None or tenant in c.tenants]
