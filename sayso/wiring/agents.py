"""The agents that the settings name."""

from sayso.config import Settings
from sayso.config.channels import ChannelSettings
from sayso.runtime.admin.agents import AgentReference
from sayso.runtime.core.values import DEFAULT_TENANT, FIRST_AGENT


def offered(channel: ChannelSettings) -> tuple[int | str, ...]:
    """The agents that a channel's people may use, its own first."""
    return (channel.agent or FIRST_AGENT, *channel.agents)


def references(settings: Settings) -> list[AgentReference]:
    found = [
        AgentReference(f"guard[{number}].agent", agent, tuple(rule.tenant or ()), any_case=True)
        for number, rule in enumerate(settings.guard, 1)
        for agent in rule.agent or ()
    ]
    for name, channel in settings.channels.items():
        for key, agents in (("agent", offered(channel)[:1]), ("agents", channel.agents)):
            found += [
                AgentReference(f"channels.{name}.{key}", a, (DEFAULT_TENANT,)) for a in agents
            ]
    for name, folder in settings.knowledge.folders.items():
        key = f"knowledge.folders.{name}.agent"
        found.append(AgentReference(key, folder.agent or FIRST_AGENT, (folder.tenant,), True))
    return found
