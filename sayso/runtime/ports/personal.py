"""The port for services at which each person signs in with their own account."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.core.records import Decision, PersonalSecret
from sayso.runtime.core.values import Person
from sayso.runtime.ports.store import Tx
from sayso.runtime.ports.tool import Tool

CONNECTED = "tokens"  # The kind of `PersonalSecret` that holds a connection's tokens.


@dataclass(frozen=True, slots=True)
class SignInStart:
    url: str  # The service's sign-in page.
    state: str  # The service returns this value to the callback.


class PersonalService(Protocol):
    """A service whose tools act with the account of the person who asked.

    Its tools raise `SignInRequired` while that person has no working tokens.
    """

    name: str  # Its tools are named `NAME__TOOL`.
    host: str  # Where it runs, to show to people.
    tenants: frozenset[str]
    gateway_url: str  # The address at which people's browsers reach this gateway.
    connect_tool: Tool  # Stands in for the service's tools until a person has signed in.

    def tools_of(self, tx: Tx, person: Person) -> Sequence[Tool]:
        """Return the tools that the service has listed for this person, and its connect tool."""

    async def start_sign_in(self, decision: Decision, browser: str) -> SignInStart:
        """Begin the asker's sign-in, which only this browser can finish. Raises `Refused`."""

    async def finish_sign_in(self, decision: Decision, browser: str, callback_url: str) -> None:
        """Store the asker's tokens, if the decision is still pending. Raises `Refused`."""

    def revoke(self, tokens: PersonalSecret, *, tell: bool) -> None:
        """Ask the service, in the background, to revoke tokens that were just deleted here.

        With `tell`, their owner hears if the service does not confirm it.
        """
