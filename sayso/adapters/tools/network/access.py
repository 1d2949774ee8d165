"""What the settings let calls reach, and the audit entry for each use of a credential."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from yarl import URL

from sayso.adapters.tools.network.credentials import Credential, Credentials
from sayso.adapters.tools.network.policy import Policy, Refusal
from sayso.runtime.ports.tool import ToolContext, ToolError


@dataclass(frozen=True)
class NetworkSettings:
    credentials: Credentials = field(default_factory=Credentials)
    private: Sequence[str] = ()  # The names and networks of `[web] allow_private`.
    private_tenants: Collection[str] = ()  # The tenants that may reach those.

    def policy(self, context: ToolContext, credentials: Sequence[Credential]) -> Policy:
        """Return the policy of a call that may reach only the addresses of these credentials."""
        private = self.private if context.person.tenant in self.private_tenants else ()
        known, usable = self.credentials.all, self.credentials.usable(context)
        return Policy(credentials=credentials, private=private, known=known, usable=usable)


async def record_use(context: ToolContext, credential: str, method: str, url: URL) -> None:
    """Audit a request before it is sent. If that is not possible, it must not be sent."""
    try:
        await context.audit("credential", str(url)[:2000], credential=credential, method=method)
    except ToolError as error:
        raise Refusal(f"The credential {credential} was not used. {error}") from None
