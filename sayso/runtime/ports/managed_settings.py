"""The port through which the operator manages models, MCP servers, channels and guard rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.records import SettingKind
from sayso.runtime.core.values import DEFAULT_TENANT, FIRST_AGENT, OPERATOR, Json, Person


@dataclass(frozen=True, slots=True)
class Draft:
    """An entry as the operator has typed it."""

    kind: SettingKind
    name: str
    table: Json = field(repr=False)  # A secret that it leaves out keeps its stored value.
    discards_secrets: bool = False
    position: int | None = None  # A rule's place among the console's rules, counted from 1.


@dataclass(frozen=True, slots=True)
class ShownEntry:
    """An entry of the settings, without its secrets."""

    name: str
    source: Literal["file", "console"]
    values: Json = field(default_factory=dict)  # Of the file's entries, only rules show theirs.
    secrets: tuple[str, ...] = ()  # The keys for which a secret is stored.
    version: str | None = None
    in_force: bool = True
    problem: str | None = None
    number: int | None = None  # For a rule, the number that cards give.
    claim_code: str | None = None  # For a channel without an admin, the code that makes one.


@dataclass(frozen=True, slots=True)
class ChannelOption:
    """An option of a type of channel, for its form."""

    key: str
    use: Literal["secret", "address", "switch"]
    description: str
    is_required: bool


@dataclass(frozen=True, slots=True)
class TypedCall:
    """A call to try the rules on."""

    tool: str
    arguments: Json
    person: str = OPERATOR.id
    agent: str = str(FIRST_AGENT)
    tenant: str = DEFAULT_TENANT
    chat: str | None = None


@dataclass(frozen=True, slots=True)
class Judgement:
    action: str
    rule: int | None
    rule_name: str | None  # If the deciding rule is from the console.
    explanation: list[str]  # The lines of `sayso guard explain`.


class ManagedSettings(Protocol):
    """Each method that takes a person raises `Forbidden` for anyone but the operator.

    A bad entry raises `Invalid`, whose `field` is the key at fault, or `entry` for its name.
    """

    @property
    def lacks_model(self) -> bool:
        """Whether no model has been configured anywhere."""

    def channel_types(self) -> Mapping[str, list[ChannelOption]]: ...

    def setup_guide(self, channel_type: str) -> str:
        """Return the steps that create a bot on this platform."""

    async def entries(self, by: Person, kind: SettingKind) -> list[ShownEntry]:
        """List the file's entries, and then the console's."""

    async def add(self, by: Person, draft: Draft) -> None:
        """Store a new entry, and put it in force. Raises `Conflict` if its name is taken."""

    async def replace(self, by: Person, draft: Draft, version: str | None) -> None:
        """Raises `Outdated` if the stored entry no longer has this version."""

    async def remove(self, by: Person, kind: SettingKind, name: str, version: str | None) -> None:
        """Raises `Conflict` if another entry needs it."""

    async def test(self, by: Person, draft: Draft) -> list[Finding]:
        """Connect to a draft's model, server or platform. Nothing is stored."""

    async def list_models(self, by: Person, draft: Draft) -> list[str]:
        """Ask a draft's model server which models it has."""

    async def try_call(self, by: Person, call: TypedCall, draft: Draft | None) -> Judgement:
        """Judge a call without running it, as if this draft of a rule had been saved."""
