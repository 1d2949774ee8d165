"""Runs a proxy for the time of one command, and points the command's programs at it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sayso.adapters.tools.network.access import record_use
from sayso.adapters.tools.network.policy import Policy
from sayso.adapters.tools.sandbox.loopback import Loopback
from sayso.adapters.tools.shell.networks import Network
from sayso.runtime.core.hosts import name_in
from sayso.runtime.ports.tool import ToolContext, ToolError

if TYPE_CHECKING:
    from sayso.adapters.tools.network.proxy import Proxy

SANDBOX_CERTIFICATE = Path("/etc/ssl/sayso-proxy.pem")
CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT "
    "NODE_EXTRA_CA_CERTS CARGO_HTTP_CAINFO AWS_CA_BUNDLE npm_config_cafile"
).split()
MAX_PROBLEMS = 5
_MORE_PROBLEMS = "More requests were refused or failed, which are not named here."
_OWN_HOSTS = ("localhost", "127.0.0.1", "::1")
_FOR_PROGRAMS = {
    "NODE_USE_ENV_PROXY": "1",
    # These checks would only add refused requests to every result.
    "npm_config_audit": "false",
    "npm_config_update_notifier": "false",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "GH_NO_UPDATE_NOTIFIER": "1",
}
# Without a token, gh does not even try. The proxy replaces this one.
_PLACEHOLDERS = dict.fromkeys(("GH_TOKEN", "GH_ENTERPRISE_TOKEN"), "added-by-the-proxy")


@dataclass
class CommandProxy:
    policy: Policy
    context: ToolContext
    problems: list[str] = field(default_factory=list)  # The first few refusals and failures.
    certificate: bytes = b""
    _port: int = 0

    @contextlib.asynccontextmanager
    async def running(self, network: Network) -> AsyncIterator[None]:
        if network.loopback is None:
            raise _cannot_start(network.problem)
        try:
            proxy, listener = await asyncio.to_thread(self._prepare, network.loopback)
        except OSError as error:
            raise _cannot_start(error.strerror) from None
        with listener:
            task = asyncio.create_task(proxy.serve(listener), name="proxy")
            try:
                yield
            finally:
                task.cancel()
                await asyncio.wait([task])

    @property
    def variables(self) -> dict[str, str]:
        """The command's variables. They are known once the proxy is running."""
        policy, address = self.policy, f"http://127.0.0.1:{self._port}"
        named = {host.name for host in (*policy.listed, *policy.opened)}
        named |= {name_in(credential.url) for credential in policy.credentials}
        # The command's own servers are on its own loopback, unless the settings mean the machine's.
        direct = [] if policy.everything else [name for name in _OWN_HOSTS if name not in named]
        env = {"http_proxy": address, "https_proxy": address, "no_proxy": ",".join(direct)}
        env |= {name.upper(): value for name, value in env.items()}
        env |= dict.fromkeys(CERTIFICATE_VARIABLES, str(SANDBOX_CERTIFICATE))
        return env | _FOR_PROGRAMS | (_PLACEHOLDERS if policy.credentials else {})

    def _prepare(self, loopback: Loopback) -> "tuple[Proxy, socket.socket]":
        from sayso.adapters.tools.network.certificates import authority
        from sayso.adapters.tools.network.proxy import Proxy

        self.certificate, listener = authority().certificate, loopback.listen()
        self._port = listener.getsockname()[1]
        return Proxy(self.policy, partial(record_use, self.context), self._report), listener

    def _report(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) <= MAX_PROBLEMS:
            self.problems.append(problem if len(self.problems) < MAX_PROBLEMS else _MORE_PROBLEMS)


def _cannot_start(reason: str | None) -> ToolError:
    return ToolError(f"The sandbox's proxy could not start: {reason}.", tell=True)
