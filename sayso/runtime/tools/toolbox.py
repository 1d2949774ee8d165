"""The tools that are available right now. Sources such as MCP servers add and withdraw theirs."""

import asyncio
import fnmatch
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sayso.runtime.core.records import Agent
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.core.values import Person
from sayso.runtime.ports.personal import PersonalService
from sayso.runtime.ports.store import Tx
from sayso.runtime.ports.tool import Tool

BUILT_IN = ""  # The source of the built-in tools. It sorts first, so their names always win.
START_SECONDS = 10  # For this long, runs wait for a source that is starting.


@dataclass(frozen=True, slots=True)
class SourceStatus:
    """The status of something that tools depend on, such as an MCP server, a skill or a folder."""

    kind: str
    name: str
    about: str = ""
    problem: str | None = None
    tenants: frozenset[str] | None = None  # The tenants that may see it. None means all.


def is_named(tool: str, names: Iterable[str]) -> bool:
    """Whether a tool matches any of an agent's names or globs, such as `git__*`."""
    return any(fnmatch.fnmatchcase(tool, name) for name in names)


class Toolbox(Mapping[str, Tool]):
    """All the tools, by name."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.starting: set[str] = set()  # The sources that have not supplied their tools yet.
        self.personal: dict[str, PersonalService] = {}  # Their tools differ from person to person.
        self._sources: dict[str, list[Tool]] = {}
        self._tools: dict[str, Tool] = {}
        self._reports: dict[str, Callable[[], Iterable[SourceStatus]]] = {}  # By source.
        self._started, self._deadline = asyncio.Event(), 0.0
        self.supply(BUILT_IN, tools)

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)

    def expect(self, source: str) -> None:
        """Announce that this source will soon call `supply`, so that runs wait for it."""
        self.starting.add(source)
        self._started.clear()
        self._deadline = time.monotonic() + START_SECONDS

    def supply(self, source: str, tools: Iterable[Tool]) -> None:
        """Replace a source's tools.

        The order of tools never depends on which source was quickest.
        """
        self._sources[source] = list(tools)
        by_name: dict[str, Tool] = {}
        for name in sorted(self._sources):
            for tool in self._sources[name]:
                by_name.setdefault(tool.spec.name, tool)
        self._tools = by_name
        self.starting.discard(source)
        if not self.starting:
            self._started.set()

    def withdraw(self, source: str) -> None:
        """Remove a source's tools and its report."""
        self.supply(source, ())
        self._reports.pop(source, None)

    def supplied_by(self, source: str) -> Sequence[Tool]:
        return self._sources.get(source, ())

    def take_from(self, other: "Toolbox", source: str) -> None:
        """Replace a source's tools and its report by those that it has in another toolbox."""
        self.supply(source, other.supplied_by(source))
        self.report(source, other._reports.get(source, tuple))

    async def started(self) -> None:
        """Wait until all expected sources have supplied their tools, or `START_SECONDS` pass."""
        if not self._started.is_set():
            await wait_for_event(self._started, self._deadline - time.monotonic())
            self._started.set()

    def for_tenant(self, tenant: str) -> dict[str, Tool]:
        """Return the tools that this tenant may use."""
        return {n: t for n, t in self._tools.items() if t.tenants is None or tenant in t.tenants}

    def for_person(self, tx: Tx, person: Person) -> dict[str, Tool]:
        """Return the tenant's tools, and those that this person has through their own accounts."""
        tools = self.for_tenant(person.tenant)
        for service in self.services_for(person.tenant):
            tools |= {tool.spec.name: tool for tool in service.tools_of(tx, person)}
        return tools

    def for_agents(self, tx: Tx, person: Person, agents: Sequence[Agent]) -> dict[str, Tool]:
        """Return the person's tools that the first agent, and every agent above it, has."""
        if agents[0].agent_type == "generation":  # It never has tools, even with `/plan`.
            return {}
        served = self.for_person(tx, person)
        for names in (agent.tools for agent in agents if agent.tools is not None):
            selected = self.selected(served, names)
            served = {name: tool for name, tool in served.items() if name in selected}
        return served

    def services_for(self, tenant: str) -> list[PersonalService]:
        """Return the services at which this tenant's people can connect their own accounts."""
        return [service for service in self.personal.values() if tenant in service.tenants]

    def selected(self, tools: Iterable[str], names: Iterable[str]) -> set[str]:
        """Return the tools that an agent's list selects.

        Naming any tool of a personal service also selects the tool that connects to it.
        """
        names = list(names)
        named_services = filter(None, map(self._service_of, names))
        names += [service.connect_tool.spec.name for service in named_services]
        return {tool for tool in tools if is_named(tool, names)}

    def unmatched(self, names: Iterable[str], tools: Iterable[str]) -> list[str]:
        """Return the names and globs that match none of these tools.

        A personal service's tools are not known in advance, so any name with its prefix passes.
        """
        known = list(tools)
        return [name for name in names if not self.selected(known, [name])]

    def _service_of(self, tool: str) -> PersonalService | None:
        prefix, separator, _ = tool.partition("__")
        return self.personal.get(prefix) if separator else None

    def listable(self, tenant: str) -> dict[str, Tool]:
        """Return the tools that an agent may list, including those that nobody can use now."""
        return {n: t for n, t in self._tools.items() if not t.tenants or tenant in t.tenants}

    def report(self, source: str, conditions: Callable[[], Iterable[SourceStatus]]) -> None:
        """Set the function that reports a source's statuses. It runs on the event loop."""
        self._reports[source] = conditions

    def conditions(self, tenant: str | None) -> list[SourceStatus]:
        """Return the statuses that a tenant may see, or all of them if `tenant` is None."""
        found = (condition for report in self._reports.values() for condition in report())
        return [c for c in found if tenant is None or c.tenants is None or tenant in c.tenants]
