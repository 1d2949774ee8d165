"""The places where the settings name an agent, which a rename or a deletion would break."""

from dataclasses import dataclass

from sayso.runtime.records import Agent


@dataclass(frozen=True, slots=True)
class AgentReference:
    key: str  # Such as `channels.team.agent`.
    agent: int | str  # An id or a name.
    tenants: tuple[str, ...]  # Those whose agents are meant. If empty, every tenant's.
    any_case: bool = False

    def names(self, agent: Agent) -> bool:
        if self.tenants and agent.tenant not in self.tenants:
            return False
        if self.any_case:
            return str(self.agent).casefold() in (str(agent.id), agent.name.casefold())
        return agent.is_named(self.agent)
