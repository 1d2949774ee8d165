"""The hosts and credentials that one call of `shell` asks for, and the proxy's policy for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from yarl import URL

from sayso.adapters.tools.network.access import NetworkSettings
from sayso.adapters.tools.network.credentials import Credential
from sayso.adapters.tools.network.policy import Policy
from sayso.adapters.tools.shell.jobs import Access
from sayso.runtime.core.hosts import WEB_PORTS, Host, is_address
from sayso.runtime.ports.tool import ToolContext, ToolError


@dataclass(frozen=True)
class Rights:
    hosts: Sequence[Host] = ()
    credentials: Sequence[Credential] = ()
    policy: Policy | None = None  # None if the command needs no proxy.

    @classmethod
    def of(
        cls,
        hosts: Sequence[str],
        names: Sequence[str],
        access: Access,
        network: NetworkSettings,
        context: ToolContext,
    ) -> Self:
        """Check what a call asks for. Raises `ToolError` if it can never be given."""
        if not (hosts or names):
            if not (access.hosts and access.can_mount) or access.online:
                return cls()
            return cls(policy=replace(network.policy(context, ()), listed=access.hosts))
        _check_possible(access, wants_hosts=bool(hosts))
        opened = tuple(dict.fromkeys(map(_parse, hosts)))
        credentials = network.credentials.named(names, context)
        policy = network.policy(context, credentials)
        policy = replace(policy, listed=access.hosts, opened=opened, everything=access.online)
        for host in opened:
            urls = (URL(f"{scheme}://{host}") for scheme in ("http", "https"))
            if is_address(host.name) and not any(policy.may_dial(url, host.name) for url in urls):
                raise ToolError(f"{host} is a private address, which only the operator can allow.")
        return cls(opened, credentials, policy)

    @property
    def arguments(self) -> dict[str, list[str]]:
        """The call's `hosts` and `credentials`, as the guard's rules see them."""
        both = {
            "hosts": [str(host) for host in self.hosts],
            "credentials": [credential.name for credential in self.credentials],
        }
        return {name: values for name, values in both.items() if values}


def host_patterns(pattern: str) -> list[str]:
    """Normalise a guard rule's pattern for `hosts`. Without a port, it matches every port."""
    if "/" in pattern:
        raise ValueError("a host has no scheme and no path")
    try:
        host = _without_web_port(Host.parse(pattern))
    except ValueError:  # It is a glob of another form.
        return [pattern.lower(), f"{pattern.lower()}:*"]
    text = str(host).replace("[", "[[]")  # In a glob, the bracket of an IPv6 address is special.
    return [text] if host.port else [text, f"{text}:*"]


def _parse(text: str) -> Host:
    try:
        host = Host.parse(text)
    except ValueError as error:
        raise ToolError(f"hosts: {error}.") from None
    if host.is_wildcard:
        raise ToolError(f"hosts: {host} has a wildcard. Name each host.")
    return _without_web_port(host)


def _without_web_port(host: Host) -> Host:
    return replace(host, port=None) if host.port in WEB_PORTS else host


def _check_possible(access: Access, *, wants_hosts: bool) -> None:
    if access.sandbox is None:
        raise ToolError(
            "Without a sandbox, a command cannot have hosts or credentials. It has the network "
            "anyway, and http_request can use a credential."
        )
    if not access.can_mount:
        raise ToolError(
            f"{access.sandbox.name} cannot give a command hosts or credentials. That needs "
            "bubblewrap. http_request can use a credential here."
        )
    if wants_hosts and not access.may_ask_for_hosts:
        raise ToolError("Your commands cannot be given hosts.")
