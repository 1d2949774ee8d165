"""The credentials from the settings, who may use each, and the addresses that each covers."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from yarl import URL

from sayso.runtime.core.hosts import same_origin
from sayso.runtime.ports.tool import ToolContext, ToolError


@dataclass(frozen=True, kw_only=True)
class Credential:
    name: str
    url: URL
    header: str
    value: str = field(repr=False)
    secrets: Sequence[str] = field(repr=False)  # The parts of the value that must be masked.
    description: str = ""
    methods: Sequence[str] | None = None  # None means any method except TRACE.
    agents: Sequence[str] | None = None  # Ids, and names in lower case. None means every agent.
    tenants: Sequence[str]

    def is_for(self, tenant: str, agent_id: int, agent_name: str) -> bool:
        agent = {str(agent_id), agent_name.casefold()}
        return tenant in self.tenants and (self.agents is None or not agent.isdisjoint(self.agents))

    def covers(self, url: URL) -> bool:
        """Whether the URL is at or under the credential's address, however a server reads it."""
        own, path = self.url.raw_path, url.raw_path
        is_under = path == own or path.startswith(own.removesuffix("/") + "/")
        return same_origin(url, self.url) and is_under and not may_climb(path)

    def permits(self, method: str) -> bool:
        # A server answers TRACE with the request's own headers.
        return method in self.methods if self.methods else method != "TRACE"


def may_climb(path: str) -> bool:
    """Whether some server could read a segment of this path as `..`."""
    for _ in range(3):  # Servers behind one another may each decode it.
        path = unquote(path)
    return any(re.match(r"\.\.[\s.]*([;?#\0]|$)", part) for part in re.split(r"[/\\]", path))


def best_for(credentials: Iterable[Credential], method: str, url: URL) -> Credential | None:
    """Choose the credential with the longest address, and then the one with the fewest methods."""
    fitting = (each for each in credentials if each.covers(url) and each.permits(method))
    return min(fitting, key=_narrowness, default=None)


def _narrowness(credential: Credential) -> tuple[int, bool, int]:
    methods = credential.methods
    return -len(credential.url.raw_path), methods is None, len(methods or ())


class Credentials:
    def __init__(self, credentials: Iterable[Credential] = ()) -> None:
        self.all = tuple(credentials)

    def usable(self, context: ToolContext) -> list[Credential]:
        user = context.person.tenant, context.agent_id, context.agent_name
        return [credential for credential in self.all if credential.is_for(*user)]

    def named(self, names: Iterable[str], context: ToolContext) -> tuple[Credential, ...]:
        """Look up a call's credentials. Raises `ToolError` for one that it may not use."""
        usable = {credential.name: credential for credential in self.usable(context)}
        for name in names:
            if name not in usable:
                known = ", ".join(usable) or "none"
                raise ToolError(f"You have no credential {name[:60]!r}. You have: {known}.")
        return tuple(usable[name] for name in dict.fromkeys(names))

    def patterns(self, pattern: str) -> list[str]:
        """Check a guard rule's pattern for `credentials`, as `Tool.patterns` does."""
        if not any(fnmatch.fnmatchcase(credential.name, pattern) for credential in self.all):
            known = ", ".join(credential.name for credential in self.all) or "none"
            raise ValueError(f"there is no such credential. The credentials are: {known}")
        return [pattern]

    def briefing(self, context: ToolContext) -> str:
        """List the credentials for the system message."""
        lines = [
            f"- {each.name}: {each.url}"
            + (f" (only {', '.join(each.methods)})" if each.methods else "")
            + (f" {each.description}" if each.description else "")
            for each in self.usable(context)
        ]
        heading = "Credentials. Sayso adds each to requests under its address; you never see it:"
        return "\n".join([heading, *lines]) if lines else ""
