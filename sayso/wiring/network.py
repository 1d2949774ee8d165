"""Build the credentials from the settings, and the tool that needs them."""

from yarl import URL

from sayso.adapters.tools.network.access import NetworkSettings
from sayso.adapters.tools.network.credentials import Credential, Credentials
from sayso.config import Settings
from sayso.runtime.ports.tool import Tool


def network_settings(settings: Settings) -> NetworkSettings:
    credentials = Credentials(
        Credential(
            name=name,
            url=URL(each.url),
            header=each.header,
            value=each.header_value,
            secrets=each.secrets,
            description=" ".join(each.description.split()),
            methods=each.methods,
            agents=each.agents and [agent.casefold() for agent in each.agents],
            tenants=each.tenants,
        )
        for name, each in settings.credentials.items()
    )
    return NetworkSettings(credentials, settings.web.allow_private, settings.web.tenants)


def credential_tools(settings: Settings) -> list[Tool]:
    if not settings.credentials:
        return []
    from sayso.adapters.tools.network.http_request import HttpRequest

    web, network = settings.web, network_settings(settings)
    return [HttpRequest(network, max_bytes=web.max_megabytes * 2**20, timeout=web.timeout)]


def why_no_proxy(settings: Settings, sandbox_name: str) -> str | None:
    """Say what a sandbox other than bubblewrap cannot do of what the settings ask for."""
    if not (settings.shell.hosts or settings.credentials):
        return None
    return (
        f"{sandbox_name} cannot give commands [shell] hosts or credentials, so they reach none. "
        "That needs bubblewrap. http_request works without it"
    )
