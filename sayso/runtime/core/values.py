"""Small immutable values and helper functions that the whole engine uses."""

import hashlib
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

import orjson

from sayso.runtime.core import clock

Json = dict[str, Any]
Role = Literal["member", "approver", "admin"]

DEFAULT_TENANT = "default"
FIRST_AGENT = 1  # The id of the agent that answers when no other agent is named.
WEB = "web"  # The channel name of people who use an API token or the console.
GROUP = "group:"  # A group's id is `group:NAME` or, for a platform's own, `group:CHANNEL:ID`.
SSO = "sso"  # `sso:NAME` is a group of the provider of single sign-on.
ASKER = "asker"  # As an approver, the person whose message led to the call.


def new_id() -> str:
    """Return a unique id that sorts by time, which keeps the store's indexes compact."""
    return f"{int(clock.now() * 1000):012x}{os.urandom(10).hex()}"


def iso_time(seconds: float) -> str:
    """Format a time as ISO 8601 in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def fix_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which JSON can encode but which cannot be stored or sent."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph.strip())


def as_written(name: str) -> str:
    """Return a person's or a group's id as the settings spell it."""
    return name.removeprefix(GROUP) if is_platform_group(name) else name


def is_platform_group(name: str) -> bool:
    """Whether this is the id of a group that a platform keeps, such as a Discord role."""
    return name.startswith(GROUP) and name.count(":") > 1


def digest(*parts: object) -> str:
    """Return a short, stable hash of JSON-serialisable values."""
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Person:
    """Someone who sends a message or votes. Rights belong to the person, never to the session."""

    channel: str
    user: str
    name: str
    role: Role = "member"
    tenant: str = DEFAULT_TENANT
    # The ids of the agents that their token is limited to, if any.
    agents: tuple[int, ...] | None = None

    @property
    def id(self) -> str:
        return f"{self.channel}:{self.user}"

    @property
    def hosts(self) -> bool:
        """Whether they administer the things that all tenants share, such as the models."""
        return self.role == "admin" and self.tenant == DEFAULT_TENANT

    def reaches(self, tenant: str) -> bool:
        """Whether they may access this tenant's data. The operator may access every tenant."""
        return tenant == self.tenant or self == OPERATOR


OPERATOR = Person(WEB, "admin", "admin", "admin")  # Whoever holds the admin token.


@dataclass(frozen=True, slots=True)
class Address:
    """Where a reply goes. A channel creates the address, and it stays unchanged with the run.

    In a direct message (`private`), `chat` is the *person's* id, so that anyone can be addressed
    before they have written. The channel then looks up the conversation.
    """

    channel: str
    chat: str
    thread: str | None = None
    private: bool = False

    @property
    def key(self) -> str:
        return f"{self.channel}/{self.chat}/{self.thread or ''}"


@dataclass(frozen=True, slots=True)
class Button:
    """A button under a chat message."""

    label: str
    data: str  # Sent back with a click. ASCII, at most 64 bytes, and unique within its message.
    style: Literal["primary", "danger", "plain"] = "plain"


@dataclass(frozen=True, slots=True)
class Mention:
    """Makes a piece of a message's text a real mention. No other text notifies anyone."""

    text: str  # The literal text to replace, wherever it stands outside code, links and quotes.
    id: str  # The platform's id for the person or the group.
    label: str  # What to show where the platform does not fill in a name.
    is_group: bool = False


@dataclass(frozen=True, slots=True)
class File:
    """A stored copy of a file, kept where no tool can change it."""

    name: str
    media_type: str
    size: int
    key: str  # Its path under the root of the `Workspaces`.


@dataclass(frozen=True, slots=True)
class Exposure:
    """The kinds of text that a model has been shown. A summary of such text counts as well."""

    outside: bool = False  # Text that an outsider could have written.
    private: bool = False  # Files, knowledge, memory, or the output of the team's own systems.

    def __or__(self, other: "Exposure") -> "Exposure":
        return Exposure(self.outside or other.outside, self.private or other.private)


FULL_EXPOSURE = Exposure(outside=True, private=True)  # Assumed when nothing is known.


@dataclass(frozen=True, slots=True)
class Pin:
    """A workspace file that a call depends on, as it was when people were asked about the call."""

    path: str  # With links resolved, relative to the workspace.
    digest: str | None  # The digest of its bytes. None if there was no such file.
    script: bool  # Whether the call runs the file. Otherwise the call changes it.
    text: str | None = None  # With secrets masked, for showing changes. None if long or binary.
    changed_at: float = 0


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to call a tool."""

    id: str
    tool: str
    arguments: Json
    defect: str | None = None  # Why the model's arguments were unusable. Such a call never runs.
    extras: Json = field(default_factory=dict)  # The provider's own fields, kept untouched.


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation, in Sayso's own format. Model adapters convert it."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # In a tool's result: the id of the call that it answers.
    ok: bool = True  # In a tool's result: whether the call succeeded.
    ran: bool = True  # In a tool's result: whether the journal says that the call was started.
    # The model that produced `extras`. They are sent back only to that model.
    model: str | None = None
    # The provider's own fields, such as thinking blocks.
    extras: Json = field(default_factory=dict)
    images: tuple[File, ...] = ()  # From a person or a tool, for models with vision.
    # Addresses in the content that a person typed or a search returned.
    links: tuple[str, ...] = ()
    loaded: tuple[str, ...] = ()  # In a result of `load_tools`: the tools that it loaded.


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens and cost of one or more model calls."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cost: float = 0  # In the currency of the models' prices.
    cache_write_tokens: int = 0  # Like `cached_tokens`, these are included in `prompt_tokens`.
    discount: int = 0  # The tokens that budgets do not count, because cached tokens cost less.

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cost + other.cost,
            self.cache_write_tokens + other.cache_write_tokens,
            self.discount + other.discount,
        )

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def counted(self) -> int:
        """The tokens that count toward budgets."""
        return self.total - self.discount


@dataclass(frozen=True, slots=True)
class Proposal:
    """A stored snapshot of the changes that an apply or an undo would make."""

    id: str
    paths: tuple[str, ...]  # Every path in the real folder that the changes or commits touch.
    is_real: bool = False  # False for an undo that changes only the conversation's work area.
    files: int = 0  # How many files change in the real folder.
    left_behind: int = 0  # How many ignored files and attachments are not applied.
    branch: str | None = None  # The new branch, if there are commits.
    commits: tuple[str, ...] = ()  # Their subjects.
    only_in_commits: int = 0  # How many changes the commits hold that the diff does not show.


@dataclass(frozen=True, slots=True)
class ChangedFiles:
    """A summary of the files that a run has changed. Ignored files are left out."""

    paths: tuple[str, ...] = ()  # The first few paths.
    count: int = 0
    applied: int = 0  # How many files it has applied from its copy to the real folder.
    in_copy: bool = False

    @property
    def awaits_apply(self) -> bool:
        return self.in_copy and bool(self.count) and not self.applied
