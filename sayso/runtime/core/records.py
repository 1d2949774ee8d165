"""Everything that is stored: one class a table, one field a column, a tenant on every row.

Times are seconds since the epoch. Changing a class needs a migration, and so does changing a
value nested in one, unless the old JSON still loads.

What is stored of schedules.
"""

from dataclasses import dataclass, field
from typing import Literal

from sayso.runtime.core.states import FinishReason, Status
from sayso.runtime.core.values import (
    FULL_EXPOSURE,
    Address,
    Button,
    Exposure,
    File,
    Json,
    Message,
    Person,
    Pin,
    ToolCall,
    Usage,
)


@dataclass(slots=True, kw_only=True)
class Agent:
    id: int = 0  # The store gives it.
    tenant: str
    name: str
    description: str = ""
    agent_type: str = "react"
    system_prompt: str = ""
    max_iterations: int = 10
    enabled: bool = True
    icon: str = ""
    tags: str = ""
    model: str | None = None  # None: the default model.
    tools: tuple[str, ...] | None = None  # None: all of them.
    workspace: str | None = None
    approve_plan: bool = False  # A plan is put to a person before any of it is done.
    output_schema: Json | None = None  # For `generation`.

    def is_named(self, *names: int | str) -> bool:
        """Whether one of these is its name or its id, as the settings may give either."""
        return any(name in (self.id, self.name, str(self.id)) for name in names)


@dataclass(slots=True, kw_only=True)
class Session:
    id: str
    tenant: str
    agent_id: int
    owner: str | None  # A person's id; None where several people share it.
    conversation: str | None  # A chat, or a caller's own name. It has one open session at most.
    title: str
    workspace: str | None  # One named in the settings,
    folder: str  # or else this one of its own.
    model: str | None = None  # Chosen with `/model`, in place of the agent's.
    parent_id: str | None = None  # The session that delegated to this one.
    open: bool = True
    exposure: Exposure = FULL_EXPOSURE  # An imported session may not say.
    turns: int = 0
    context: int = 0  # The tokens of its latest model call, from which the next is estimated.
    run_version: int = 0  # The fence: it rises whenever a run takes the session.
    last_entry: int = 0
    last_event: int = 0
    created_at: float
    active_at: float


@dataclass(frozen=True, slots=True)
class Policy:
    """Who must agree to a call."""

    approvers: tuple[str, ...] = ()  # None named: the asking channel's admins, or an approver.
    quorum: int = 1
    self_approval: bool = True
    notify: Address | None = None

    def satisfies(self, other: "Policy") -> bool:
        """Whether an approval under this policy is also one under the other."""
        same_people = self.approvers == other.approvers or (
            bool(self.approvers) and set(self.approvers) <= set(other.approvers)
        )
        own_vote = other.self_approval or not self.self_approval
        return same_people and own_vote and self.quorum >= other.quorum


@dataclass(frozen=True, slots=True)
class Outcome:
    ok: bool
    text: str
    images: tuple[File, ...] = ()
    links: tuple[str, ...] = ()
    loaded: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class RunRef:
    run_id: str
    session_id: str


@dataclass(frozen=True, slots=True)
class Step:
    """One call in the journal. Attempts without an outcome mean that it may have happened."""

    call: ToolCall
    definition: str | None  # The tool's `identity` when the call was made; None if there is none.
    attempts: int = 0
    outcome: Outcome | None = None
    approved: Policy | None = None
    basis: str | None = None  # The decision or grant that approved it.
    child: RunRef | None = None  # The sub-agent's run that will give the outcome.
    pins: tuple[Pin, ...] | None = None  # The files that the approval is bound to, once asked.
    covers_session: bool = False  # Approving it allows the tool's later calls in its session too.

    def result(self, outcome: Outcome, text: str) -> Message:
        """The ledger's entry for its outcome."""
        more: Json = {"images": outcome.images, "links": outcome.links, "loaded": outcome.loaded}
        ran = self.attempts > 0
        return Message("tool", text, call_id=self.call.id, ok=outcome.ok, ran=ran, **more)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """All that a run needs in order to go on."""

    graph: str  # Its name and version.
    behaviour: str  # A digest of what steers the agent.
    node: str
    state: Json = field(default_factory=dict)
    visits: int = 0
    journal: tuple[Step, ...] = ()  # The calls whose results are not in the ledger yet.
    permits: tuple[Step, ...] = ()  # Calls approved with a plan. Each may be made once.
    said: str = ""  # The model's words before its answer, which the chat has not been sent yet.
    steered_files: int = 0  # How many of the files that came with instructions are unpacked.


@dataclass(frozen=True, slots=True)
class PlanStep:
    description: str
    status: Literal["pending", "running", "completed", "failed"] = "pending"
    result: str | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    id: str
    steps: tuple[PlanStep, ...]

    def first(self, status: str) -> int | None:
        return next((n for n, step in enumerate(self.steps) if step.status == status), None)


@dataclass(frozen=True, slots=True)
class Reservation:
    """What is held back from a day's budgets until a run ends or rests."""

    day: int
    holders: tuple[str, ...]
    tokens: int
    cost: float


PauseReason = Literal["approval", "question", "budget", "user", "delegation"]


@dataclass(slots=True, kw_only=True)
class Run:
    """One accepted message, and the work of answering it."""

    id: str
    tenant: str
    session_id: str
    message_id: str
    client_message_id: str
    turn_id: str
    trace_id: str
    sender: Person
    sender_id: str
    address: Address | None  # None over HTTP, where the stored result is the reply.
    content: str
    model_content: str
    attachments: tuple[Json, ...] = ()
    web_search: str | None = None
    late: bool = False  # It was over an hour old when we got it.
    restored: bool = False  # It predates a restore from a backup, so it may have run already.
    replaces: str | None = None  # The turn that it retries or edits, on a new branch.
    graph: str | None = None  # Asked for by a command, in place of the agent's own.
    callers: tuple[RunRef, ...] = ()  # The runs that delegated down to it, the person's own first.
    schedule_id: str | None = None  # What started it, if no person did.
    outside: bool = False  # Its message holds words that others wrote.
    links: tuple[str, ...] = ()  # The addresses in it that a person typed.
    downstream_token: str | None = field(default=None, repr=False)  # Encrypted. Until it ends.
    status: Status = Status.QUEUED
    position: float  # Its place in the session's lane.
    run_version: int = 0
    node: str | None = None  # The one of several that took it last.
    checkpoint: Checkpoint | None = None  # After its end, only for a retry to go on from.
    steering: tuple[str, ...] = ()  # Instructions that wait for the next checkpoint.
    crashes: int = 0  # Since its last checkpoint.
    rests: int = 0
    pause_reason: PauseReason | None = None
    decision_id: str | None = None  # What it waits for, itself or through a sub-agent.
    finish_reason: FinishReason | None = None
    plan: Plan | None = None
    answer: str = ""
    thinking: str = ""
    files: tuple[File, ...] = ()  # Those that it sent.
    notices: tuple[str, ...] = ()  # Sayso's own warnings to the sender.
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    reserved: Reservation | None = None
    after_event: int  # All of its events come after this one of the session's.
    created_at: float

    @property
    def channel(self) -> str | None:
        return self.address.channel if self.address else None

    @property
    def refused(self) -> bool:
        """Whether it failed before any work on it began, as when its queue was full."""
        return self.status == Status.FAILED and not self.run_version

    @property
    def slot(self) -> str:
        """The outbox message that it is writing: a new one after each rest."""
        return f"{self.id}.{self.rests}"


EntryKind = Literal[
    "message",
    "aside",  # Between the engine and the model, such as a plan's steps. People do not see it.
    "note",  # Why a turn has no answer.
    "summary",  # Stands for its run's earlier calls.
    "compaction",  # Stands for the turns up to entry `parent`.
    "branch",  # The conversation goes on from entry `parent`; what lies between is set aside.
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """A line of a session's ledger, which is only ever appended to."""

    tenant: str
    session_id: str
    seq: int
    run_id: str
    turn_id: str
    kind: EntryKind
    message: Message
    parent: int | None = None
    created_at: float


EventType = Literal[
    "run_started",
    "phase",
    "content_delta",
    "thinking_delta",
    "snapshot",
    "model_call",
    "tool_call_start",
    "tool_call_end",
    "file",
    "notice",
    "plan_created",
    "step_start",
    "step_end",
    "approval_required",
    "approval_resolved",
    "_usage_final",
    "complete",
    "error",
    "cancel",
    "paused",
]
LAST_EVENTS: tuple[EventType, ...] = ("complete", "error", "cancel", "paused")


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """Something that happened in a run."""

    tenant: str
    session_id: str
    seq: int = 0  # 0 on a live event that is not stored.
    run_id: str
    type: EventType
    data: Json
    created_at: float = 0


DecisionKind = Literal["call", "plan", "outcome", "change", "question", "budget"]
Scope = Literal["session", "always"]  # How long a grant lasts.
Choice = Literal["approve", "deny", "retry", "done", "continue", "abandon", "answer"]
DecisionStatus = Literal[
    "pending",
    "approved",
    "denied",
    "retried",
    "done",
    "continued",
    "abandoned",
    "answered",
    "expired",
    "void",
]


@dataclass(frozen=True, slots=True)
class Vote:
    person_id: str
    name: str
    choice: Choice
    reason: str = ""
    grant: Scope | None = None


@dataclass(slots=True, kw_only=True)
class Decision:
    """A question put to people: may this call or plan run, did it run, may this run go on."""

    id: str
    tenant: str
    session_id: str
    run_id: str  # The person's own run, where it is shown.
    child: RunRef | None = None  # The sub-agent's run that asks, if it is not that one.
    kind: DecisionKind
    call: ToolCall | None  # As shown, with secrets masked. The journal's copy is what runs.
    digest: str | None  # Of the journal's copy.
    diff: str | None = None  # What the call would have changed when it was asked about.
    reason: str
    asker: Person
    asked_of: str | None = None  # The person whose next message there answers it.
    policy: Policy
    cards: tuple[Address, ...]
    votes: tuple[Vote, ...] = ()
    status: DecisionStatus = "pending"
    edition: str | None = None  # Set by a restore. Only buttons that carry it still count.
    warnings: tuple[str, ...] = ()  # Whom its card does not reach, and why.
    created_at: float
    remind_at: float | None = None
    expires_at: float

    @property
    def offers(self) -> tuple[Scope, ...]:
        """The grants that can go with approving it. None for a schedule, which gives its own."""
        lasts = self.call is not None and self.call.tool == "schedule"
        plain = self.kind == "call" and self.policy.quorum == 1 and not lasts
        return ("session", "always") if plain else ()


@dataclass(frozen=True, slots=True)
class SentMessage:
    """A message that stands in a chat, and a digest of what it shows."""

    message_id: str
    digest: str


@dataclass(slots=True, kw_only=True)
class OutboxMessage:
    """A row of the outbox: what a slot in a chat should come to show."""

    id: int = 0  # The store gives it, rising: the order of delivery.
    tenant: str
    slot: str
    session_id: str | None
    lane: str  # The address's key.
    address: Address
    text: str  # Markdown. If blank, what the slot shows is taken down.
    buttons: tuple[Button, ...] = ()
    file: File | None = None  # Sent in place of the text.
    lasting: bool = False  # It will change, as a checklist does. So will one with buttons.
    shown: tuple[SentMessage, ...] = ()
    # standing: shown, and kept because it will change. dead: set aside.
    status: Literal["pending", "standing", "dead"] = "pending"
    error: str | None = None
    created_at: float

    @property
    def channel(self) -> str:
        return self.address.channel


@dataclass(frozen=True, slots=True, kw_only=True)
class DeferredEvent:
    """A chat event that is acknowledged, and waits until a lock on its chat's rows is released."""

    id: int = 0  # The store gives it, rising: the order of arrival.
    tenant: str
    channel: str
    chat: str
    person_id: str | None  # Who wrote it, if it is a message.
    event: str  # JSON, with secrets masked.


@dataclass(frozen=True, slots=True, kw_only=True)
class IdempotencyKey:
    """A row of the inbox. Its unique key makes a redelivery a no-op."""

    key: str
    tenant: str
    run_id: str | None  # None for a command.
    created_at: float


@dataclass(slots=True, kw_only=True)
class ChatCursor:
    """A chat or thread that we know, and how far we have read it."""

    key: str
    tenant: str
    channel: str
    address: Address
    cursor: str
    cursor_at: float
    own: bool  # A thread opened by talking to us, where no mention is needed.


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """Someone let in or removed at run time. A removal outranks the settings."""

    tenant: str
    channel: str
    user: str
    role: Literal["member", "admin", "removed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Account:
    """One of several ids of one person."""

    tenant: str
    person_id: str
    person: str  # The same for all of them.


@dataclass(slots=True, kw_only=True)
class Pairing:
    """A stranger's request to be let in."""

    code: str
    tenant: str
    channel: str
    person: Person
    person_id: str
    address: Address
    cards: tuple[Address, ...]
    refused: bool = False
    expires_at: float


# A link signs a browser in; a join code links two accounts. The admin token's row opens
# nothing: it only shows when that token is changed.
TokenKind = Literal["api", "link", "browser", "join", "admin"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Token:
    hash: str
    tenant: str
    kind: TokenKind
    person: Person
    person_id: str
    created_at: float
    expires_at: float  # Infinite if it never does; 0 once it is revoked.

    @property
    def id(self) -> str:
        return self.hash[:12]


@dataclass(slots=True, kw_only=True)
class Spending:
    """A holder's usage on one day, or a part of that usage."""

    tenant: str
    holder: str  # A person's id, `agent/ID` or `tenant`.
    day: int  # Since the epoch, in UTC.
    tokens: int = 0
    cost: float = 0
    reserved_tokens: int = 0
    reserved_cost: float = 0
    extra: float = 0  # What admins have added, as a share of the limit.
    minute: int = 0  # The latest in which a person sent messages,
    messages: int = 0  # and how many.
    stripe: int = 0  # Which of the holder's rows this is. The store chooses it.


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditEntry:
    """A link of the audit chain. Its hash covers the seal of its text, so the text can go."""

    seq: int
    tenant: str
    at: str
    kind: str
    actor: str
    facts: str  # JSON, as it was hashed.
    text: str | None  # The actor's own words, and their calls' arguments.
    salt: str | None  # Erased with the text, so that the seal gives no way to test a guess.
    seal: str | None
    hash: str


@dataclass(frozen=True, slots=True, kw_only=True)
class QueuedAuditEntry:
    """An entry that has committed with its act, and has yet to be linked into the chain."""

    id: int = 0  # The store gives it, rising.
    tenant: str
    entry: AuditEntry  # Without its `seq` and `hash`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Fact:
    id: str
    tenant: str
    person_id: str
    room: str | None  # The group where it was told; None in private.
    text: str
    created_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """Standing permission for one person's runs to make one exact call."""

    id: str
    tenant: str
    person_id: str
    # It holds for one schedule; or else for one agent in one workspace, in one session or all.
    schedule_id: str | None = None
    session_id: str | None = None
    agent_id: int | None = None
    workspace: str | None = None
    given_by: str | None = None
    tool: str
    arguments: Json  # As shown, with secrets masked.
    key: str
    policy: Policy  # Under which it was approved. A stricter rule asks again.
    pins: tuple[Pin, ...] | None = None  # The scripts that it runs. None before database 0006.
    created_at: float

    @property
    def scope(self) -> str:
        return "schedule" if self.schedule_id else "session" if self.session_id else "always"


@dataclass(frozen=True, slots=True, kw_only=True)
class Overheard:
    """Group talk that was not meant for us, where a channel is set to keep it as context."""

    key: str
    tenant: str
    place: str
    person_id: str
    author: str
    text: str
    created_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """The part that many model requests share, kept once. It holds no person's words."""

    key: str
    tenant: str
    system: str
    tools: tuple[Json, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Preference:
    """A named value: a choice that outranks the settings, or a mark that the library keeps."""

    tenant: str
    name: str
    value: str


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeLease:
    """The lease of one of several processes. While it stands, no other takes its work."""

    id: str
    tenant: str
    name: str
    version: str
    channels: tuple[str, ...]  # The channels in its settings.
    problems: dict[str, str] = field(default_factory=dict)  # By channel.
    started_at: float = 0
    expires_at: float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ChannelLease:
    """Names the one node that is connected to a channel. It is deleted with that node's lease."""

    channel: str
    tenant: str
    node: str
    wanted_by: str | None = None  # A node with fewer channels, which has asked to take it over.


@dataclass(frozen=True, slots=True)
class When:
    """A cron line, or one time, or with neither, whenever its webhook is called."""

    zone: str
    cron: str | None = None
    at: float | None = None

    @property
    def webhook(self) -> bool:
        return self.cron is None and self.at is None


@dataclass(slots=True, kw_only=True)
class Schedule:
    id: str
    tenant: str
    creator: Person
    creator_id: str
    prompt: str
    outside: bool  # A model wrote the prompt, and no person has approved it.
    links: tuple[str, ...]  # The addresses in it that a person typed or approved.
    timing: When
    secret: str | None = field(default=None, repr=False)  # Encrypted. It signs a webhook's calls.
    # Where it was set up.
    agent_id: int
    address: Address | None
    room: str | None  # The group; None in private.
    session_id: str
    workspace: str | None
    folder: str
    status: Literal["active", "paused", "done"] = "active"
    next_at: float | None = None  # When it fires or, once it is done, when it is cleared away.
    last_run_id: str | None = None
    problem: str | None = None  # Why the latest occurrence did not run,
    told_at: float = 0  # and when its creator last heard of that.
    created_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Occurrence:
    """One time or delivery that was dealt with. Its key keeps it from being dealt with again."""

    tenant: str
    schedule_id: str
    key: str
    due_at: float
    missed: int = 0  # Further times that had passed, and that it stands for.
    run_id: str | None = None
    problem: str | None = None  # Why there is no run.
    created_at: float


@dataclass(slots=True, kw_only=True)
class Document:
    """One version of a file."""

    id: int = 0  # The store gives it.
    tenant: str
    agent_id: int
    name: str
    folder: str | None = None  # Its name in the settings. None for an upload.
    stamp: str = ""  # Changes whenever the file in the folder does.
    digest: str = ""
    size: int = 0
    passages: int = 0
    problem: str | None = None  # Why it could not be read.
    current: bool = False  # Else it is still being written, or waits to be cleared away.
    embedded_by: str = ""  # The model that has been through all of it.
    updated_at: float


@dataclass(slots=True, kw_only=True)
class Passage:
    id: int = 0
    tenant: str
    agent_id: int
    document_id: int
    section: str  # The headings above it.
    text: str
    terms: str  # What it is found by, each with a space on either side.


@dataclass(slots=True, kw_only=True)
class Vector:
    passage_id: int
    model: str
    tenant: str
    agent_id: int
    numbers: bytes  # Of unit length, as 16-bit floats.
