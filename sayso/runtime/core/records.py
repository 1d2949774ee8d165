"""The stored records. Each class that `ports.store.Tx` lists is a table, with a column per field.

The other classes here are values that are nested in a record and stored as JSON. Every row has a
tenant, and times are seconds since the epoch.

Field names are part of the stored data. Changing a table's class needs a migration. So does
changing a nested value's class, unless the old JSON still loads.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sayso.runtime.core.activity import BELOW_PROGRESS, Activity
from sayso.runtime.core.processes import BackgroundProcess
from sayso.runtime.core.states import FinishReason, Status
from sayso.runtime.core.values import (
    ASKER,
    FULL_EXPOSURE,
    Address,
    Button,
    ChangedFiles,
    Exposure,
    File,
    Json,
    Mention,
    Message,
    Person,
    Pin,
    Proposal,
    ToolCall,
    Usage,
)

# --- Agents, sessions and runs ---


@dataclass(slots=True, kw_only=True)
class Agent:
    """An agent's definition: its graph, prompt, model and tools."""

    id: int = 0  # Assigned by the store.
    tenant: str
    name: str
    description: str = ""
    agent_type: str = "react"  # The name of its graph.
    system_prompt: str = ""
    max_iterations: int = 10
    enabled: bool = True
    icon: str = ""
    tags: str = ""
    model: str | None = None  # None means the default model.
    tools: tuple[str, ...] | None = None  # Names or globs. None means all tools.
    # A workspace from the settings. None gives each conversation its own folder.
    workspace: str | None = None
    workspaces: tuple[str, ...] = ()  # Further workspaces that its users may choose.
    approve_plan: bool = False  # Whether a person must approve a plan before its first step.
    output_schema: Json | None = None  # The JSON Schema for the reply of a `generation` agent.

    def is_named(self, *names: int | str) -> bool:
        """Whether any of these is the agent's name or id. The settings may use either."""
        return any(name in (self.id, self.name, str(self.id)) for name in names)


@dataclass(slots=True, kw_only=True)
class Session:
    """One conversation with one agent. Its row is the lock for its runs, decisions and ledger."""

    id: str
    tenant: str
    agent_id: int
    owner: str | None  # A person's id, or None if several people share the session.
    # A chat's address key, or a name that an HTTP caller chose. A conversation has at most one open
    # session.
    conversation: str | None
    title: str
    named: bool = False  # A person or the model chose the title, so Sayso no longer changes it.
    archived: bool = False  # It is left out of the usual lists, until it gets another message.
    workspace: str | None  # A workspace from the settings, or None to work in `folder`.
    folder: str  # The conversation's own folder, under the root of the `Workspaces`.
    model: str | None = None  # Chosen with `/model`. It overrides the agent's model.
    parent_id: str | None = None  # For a sub-agent's session, the session that delegated to it.
    started_by: str | None = None  # For a shared session, the person whose message created it.
    open: bool = True  # A closed session accepts no new messages.
    # The default is the cautious one, because an imported session may lack this field.
    exposure: Exposure = FULL_EXPOSURE
    processes: tuple[BackgroundProcess, ...] = ()  # The background commands that it has started.
    turns: int = 0
    context: int = 0  # The latest model call's `Usage.counted`, used to estimate the next call.
    run_version: int = 0  # The fence. It increases whenever a worker claims one of the runs.
    last_entry: int = 0  # The `seq` of the latest ledger entry.
    indexed_entry: int = 0  # The `seq` up to which the search index has its entries.
    last_event: int = 0  # The `seq` of the latest stored event.
    created_at: float
    active_at: float


Names = tuple[str, ...]  # The ids of people and of groups, and perhaps `ASKER`.


def _is_within(narrow: tuple[Names, ...], wide: tuple[Names, ...]) -> bool:
    """Whether anyone who is in every `narrow` list is sure to be in every `wide` list."""
    return all(any(set(inner) <= set(outer) for inner in narrow) for outer in wide)


@dataclass(frozen=True, slots=True)
class Escalation:
    """The further people who may decide a request that has waited for `after` seconds."""

    after: float
    to: Names
    also: tuple[Names, ...] = ()  # As in `Policy`.

    @property
    def lists(self) -> tuple[Names, ...]:
        return (self.to, *self.also)


@dataclass(frozen=True, slots=True)
class Policy:
    """Who must approve a call."""

    # If empty, the admins of the asker's channel and holders of approver or admin tokens decide.
    approvers: tuple[str, ...] = ()
    quorum: int = 1  # How many different people must approve.
    self_approval: bool = True  # Whether the person who asked may vote.
    notify: Address | None = None  # A further chat that gets the card.
    # Further lists that a voter must be in. They come from joining policies that name groups,
    # whose common members are known only when someone votes.
    also: tuple[Names, ...] = ()
    remind: float | None = None  # The seconds until the reminder, if not the default.
    escalation: Escalation | None = None

    @property
    def lists(self) -> tuple[Names, ...]:
        """The lists that a voter must all be in. There are none if the admins decide."""
        return (self.approvers, *self.also) if self.approvers else ()

    @property
    def names(self) -> set[str]:
        """Everyone whom the policy names, before or after an escalation."""
        later = self.escalation.lists if self.escalation else ()
        return {name for names in (*self.lists, *later) for name in names}

    def satisfies(self, other: "Policy") -> bool:
        """Whether an approval under this policy is also valid under the other policy."""
        same_people = _is_within(self.lists, other.lists) if other.lists else not self.lists
        if later := self.escalation:
            same_people &= bool(
                (other.lists and _is_within(later.lists, other.lists))
                or (other.escalation and _is_within(later.lists, other.escalation.lists))
            )
        # A confirmation by the asker is the least that a rule can ask for.
        same_people |= other.lists == ((ASKER,),)
        self_approval_allowed = other.self_approval or not self.self_approval
        return same_people and self_approval_allowed and self.quorum >= other.quorum


# Why a call did not succeed. A call that is "denied" by a person or a rule, or is "not_run" for
# another reason, had no effect. With "unknown", it may have done all, part or none of its work.
CallFailure = Literal["failed", "denied", "not_run", "unknown"]
CallStatus = Literal["succeeded", CallFailure]


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of a tool call, as stored in the journal."""

    ok: bool
    text: str
    images: tuple[File, ...] = ()
    links: tuple[str, ...] = ()  # Addresses that the call found, which may now be fetched.
    loaded: tuple[str, ...] = ()  # The names of the tools that `load_tools` loaded.
    failure: CallFailure = "failed"  # It has no meaning if the call is `ok`.

    @property
    def status(self) -> CallStatus:
        return "succeeded" if self.ok else self.failure


@dataclass(frozen=True, slots=True)
class RunRef:
    """Identifies a run, with the session that must be locked to change it."""

    run_id: str
    session_id: str


@dataclass(frozen=True, slots=True)
class Edit:
    """How people changed a call's arguments while it waited for approval."""

    editors: tuple[Person, ...]  # One for each edit, in order.
    replaces: str  # The id of the request that the latest edit replaced.
    changed: tuple[str, ...]  # The arguments that the latest edit changed.
    policy: Policy  # What the call must meet, even if the rules ask for less.


@dataclass(frozen=True, slots=True)
class Step:
    """One tool call in a run's journal.

    If a step has attempts but no outcome after a crash, the call may or may not have taken effect.
    """

    call: ToolCall
    # The tool's `identity` when the model made the call. None if there was no such tool.
    definition: str | None
    attempts: int = 0  # How often the call has been started.
    outcome: Outcome | None = None
    approved: Policy | None = None  # The policy under which the call was approved, if it was.
    basis: str | None = None  # The source of the approval: `request:ID` or `grant:ID`.
    child: RunRef | None = None  # The sub-agent's run that will produce the outcome.
    # The files that the approval is bound to. Set when it is requested.
    pins: tuple[Pin, ...] | None = None
    # Whether approval also allows the tool's later calls in the session.
    covers_session: bool = False
    proposal: Proposal | None = None  # The stored changes that the call would apply.
    area: str | None = None  # The `WorkArea.key` of the folder that its approval is for.
    contained: bool = False  # Whether it is allowed only because it is contained.
    edit: Edit | None = None  # Set if `call` no longer has the arguments that the model gave.

    def result(self, outcome: Outcome, text: str) -> Message:
        """Build the ledger message for this call's outcome."""
        details: Json = {"images": outcome.images, "links": outcome.links, "loaded": outcome.loaded}
        ran = self.attempts > 0
        return Message("tool", text, call_id=self.call.id, ok=outcome.ok, ran=ran, **details)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The saved state from which a run resumes."""

    graph: str  # The graph's name and version.
    behaviour: str  # A digest of the agent's type, prompt and tools, used to detect changes.
    node: str  # The graph node to enter. If empty, the graph starts over.
    state: Json = field(default_factory=dict)  # The graph's own state.
    visits: int = 0  # Graph nodes entered since the last wait. It guards against endless loops.
    journal: tuple[Step, ...] = ()  # The calls whose results are not in the ledger yet.
    permits: tuple[Step, ...] = ()  # Calls that were approved with a plan. Each may be made once.
    # Text that the model wrote before its answer, and that the chat has not received.
    said: str = ""
    awaits_workspace: bool = False  # Whether it waits for another run to finish changing files.
    steered_files: int = 0  # How many of the files sent with steering instructions are unpacked.
    # The key of the `Prompt` that holds the run's AGENTS.md. Empty if it has none, None if unread.
    instructions_key: str | None = None


@dataclass(frozen=True, slots=True)
class PlanStep:
    description: str
    status: Literal["pending", "running", "completed", "failed"] = "pending"
    result: str | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    """The plan of a `plan_execute` or `domain_expert` run."""

    id: str
    steps: tuple[PlanStep, ...]

    def first(self, status: str) -> int | None:
        """Return the index of the first step with this status, if there is one."""
        return next((n for n, step in enumerate(self.steps) if step.status == status), None)

    def with_step(self, index: int, **values: Any) -> "Plan":
        """Return a copy of the plan with these values changed in one step."""
        steps = list(self.steps)
        steps[index] = replace(steps[index], **values)
        return Plan(self.id, tuple(steps))


@dataclass(frozen=True, slots=True)
class Reservation:
    """Estimated usage that is held back from a day's budgets until a run ends or is suspended."""

    day: int  # Days since the epoch, in UTC.
    holders: tuple[str, ...]  # The `Spending.holder` of each budget.
    tokens: int
    cost: float


PauseReason = Literal["approval", "question", "budget", "connect", "user", "delegation"]


@dataclass(slots=True, kw_only=True)
class Run:
    """One accepted message, and the work of answering it."""

    id: str
    tenant: str
    session_id: str
    message_id: str
    client_message_id: str  # The platform's or the caller's id for the message.
    turn_id: str  # Identifies the turn in the ledger, for retries and edits.
    trace_id: str  # Shared with the runs of its sub-agents.
    sender: Person
    sender_id: str  # A copy of `sender.id` that queries can filter on.
    address: Address | None  # Where the reply goes. None over HTTP, where the caller reads the run.
    content: str  # The message as the sender wrote it.
    model_content: str  # The message as the model sees it, with any quotation and speaker's name.
    attachments: tuple[Json, ...] = ()
    # The sender's choice: "on" searches first, and "off" withholds the search tool.
    web_search: str | None = None
    late: bool = False  # The message was over an hour old when it arrived.
    # The message predates a restore from a backup, so it may have run already.
    restored: bool = False
    replaces: str | None = None  # The turn that this run retries or edits, on a new branch.
    graph: str | None = None  # A graph that a command chose in place of the agent's.
    # For a sub-agent: the runs that delegated down to it, starting with the person's own.
    callers: tuple[RunRef, ...] = ()
    schedule_id: str | None = None  # The schedule or `trigger:NAME` that started the run.
    outside: bool = False  # The message contains text that someone other than the sender wrote.
    links: tuple[str, ...] = ()  # The addresses in the message that a person typed.
    # The caller's token for tools to use. It is encrypted, and deleted when the run ends.
    downstream_token: str | None = field(default=None, repr=False)
    status: Status = Status.QUEUED
    position: float  # Orders the session queue. It is a time.
    run_version: int = 0  # The session's fence when this run was last claimed. 0 if it never was.
    node: str | None = None  # In a cluster, the node that claimed it last.
    # After the run ends, it is kept only if a retry can continue from it.
    checkpoint: Checkpoint | None = None
    # Instructions that arrived during the run, and that the model has not seen yet.
    steering: tuple[str, ...] = ()
    crashes: int = 0  # How often a worker has died since the run last made progress.
    rests: int = 0  # How often the run has been suspended.
    pause_reason: PauseReason | None = None
    # The decision that the run, or one of its sub-agents, waits for.
    decision_id: str | None = None
    finish_reason: FinishReason | None = None
    plan: Plan | None = None
    answer: str = ""
    thinking: str = ""  # The model's reasoning text, if it gave any.
    files: tuple[File, ...] = ()  # The files that the run sent to the person.
    notices: tuple[str, ...] = ()  # Sayso's own warnings to the sender.
    activity: Activity | None = None  # What the progress message in its chat shows.
    changed: ChangedFiles | None = None  # The files that it and its sub-agents have changed.
    # The `WorkArea.key` of the folder that only this run and its sub-agents may change for now.
    writes_in: str | None = None
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    reserved: Reservation | None = None
    after_event: int  # All of the run's events have a higher `seq` than this.
    after_entry: int = 0  # The same for its ledger entries. It is 0 before migration 0011.
    created_at: float

    @property
    def channel(self) -> str | None:
        return self.address.channel if self.address else None

    @property
    def plan_id(self) -> str | None:
        return self.plan.id if self.plan else None

    @property
    def uses_model(self) -> bool:
        """False for `/undo`, `/diff` and `/apply`, which work even when a budget is used up."""
        return self.graph not in ("undo", "diff", "apply")

    @property
    def root(self) -> RunRef:
        """The person's own run: this one or, for a sub-agent, the one that first delegated."""
        return self.callers[0] if self.callers else RunRef(self.id, self.session_id)

    @property
    def refused(self) -> bool:
        """Whether the run failed before any work began, for example because its queue was full."""
        return self.status == Status.FAILED and not self.run_version

    @property
    def slot(self) -> str:
        """The outbox slot for the run's reply. Each suspension starts a new slot."""
        slot = f"{self.id}.{self.rests}"
        return slot + BELOW_PROGRESS if self.activity and self.activity.slot == slot else slot


# --- History ---


EntryKind = Literal[
    "message",
    "aside",  # Text between the engine and the model, such as a plan's steps. Hidden from people.
    "note",  # Explains why a turn has no answer.
    "summary",  # Replaces its run's earlier tool calls in model requests.
    "compaction",  # Replaces the turns up to entry `parent` in model requests.
    "branch",  # The conversation continues from entry `parent`, skipping the entries in between.
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """One entry of a session's ledger, which is its append-only history."""

    tenant: str
    session_id: str
    seq: int  # Counts up from 1 within the session.
    run_id: str
    turn_id: str
    kind: EntryKind
    message: Message
    # For a compaction or a branch, the `seq` of the entry that it refers to. For a summary, the
    # `seq` of the last earlier entry that it does not replace.
    parent: int | None = None
    created_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class MessageTerms:
    """A ledger entry's row in the search index. The database deletes it with its entry."""

    id: int = 0
    tenant: str
    session_id: str
    seq: int
    terms: str  # Its scopes and its distinct words, separated by spaces.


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
# The events after which a run's stream ends.
LAST_EVENTS: tuple[EventType, ...] = ("complete", "error", "cancel", "paused")


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """Something that happened in a run, as streamed to clients."""

    tenant: str
    session_id: str
    seq: int = 0  # Counts up within the session. It is 0 for a live event that is not stored.
    run_id: str
    type: EventType
    data: Json
    created_at: float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """A system message and tool list, stored once for all the model requests that share them.

    It holds no text from a conversation.
    """

    key: str
    tenant: str
    system: str
    tools: tuple[Json, ...]


# --- Decisions and grants ---


# What a decision asks: whether a call or a plan may run, what the outcome of an interrupted call
# was, whether to continue after a change, an `ask_user` question, or whether to extend a budget.
# A "connect" decision waits for the asker to sign in to a service, which settles it as approved.
DecisionKind = Literal["call", "plan", "outcome", "change", "question", "budget", "connect"]
Scope = Literal["task", "session", "always"]  # How long a grant lasts.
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
    "void",  # The run ended, or an edit replaced the request, before anyone decided.
]


@dataclass(frozen=True, slots=True)
class Vote:
    """One person's choice on a decision."""

    person_id: str
    name: str
    choice: Choice
    reason: str = ""  # The voter's note or, for a question, their answer.
    grant: Scope | None = None  # The grant that the voter gave with an approval.


@dataclass(frozen=True, slots=True)
class Briefing:
    """What a card tells its approvers besides the call."""

    approvers: Names = ()  # The people and the platforms' groups that it names and mentions.
    request: str = ""  # The start of the message that led to the call.
    agents_reason: str = ""  # The start of the agent's last words before the call.
    from_chat: bool = False  # Whether the first of the decision's `cards` is the chat that asked.


@dataclass(slots=True, kw_only=True)
class Decision:
    """A stored request for people to decide something, such as whether a call may run."""

    id: str
    tenant: str
    session_id: str
    run_id: str  # The person's own run, where the decision is shown.
    child: RunRef | None = None  # The sub-agent's run, if a sub-agent is asking.
    kind: DecisionKind
    # The call as shown, with secrets masked. The copy in the journal is the one that runs.
    call: ToolCall | None
    digest: str | None  # The digest of the journal's copy, which binds the decision to that call.
    # What the call would change, as computed when the decision was created.
    diff: str | None = None
    summary: str | None = None  # What the call would do, in words.
    reason: str
    contained: bool = False  # Whether the call is contained, so that a task can be allowed.
    once: bool = False  # Whether the call can never be granted.
    edit: Edit | None = None  # Set if people have edited the call.
    replaced_by: str | None = None  # The id of the request that an edit made in its place.
    asker: Person
    # For a question, the person whose next message in the session answers it.
    asked_of: str | None = None
    service: str | None = None  # For a "connect" decision, the service to sign in to.
    policy: Policy
    cards: tuple[Address, ...]  # The chats that show its card.
    votes: tuple[Vote, ...] = ()
    status: DecisionStatus = "pending"
    edition: str | None = None  # Set by a restore. Only buttons that carry this value are accepted.
    warnings: tuple[str, ...] = ()  # Which approvers the card does not reach, and why.
    created_at: float
    briefing: Briefing | None = None
    remind_at: float | None = None
    escalate_at: float | None = None  # When the policy's escalation is due, until it has happened.
    escalated_at: float | None = None
    expires_at: float
    settled_at: float | None = None

    @property
    def asker_id(self) -> str:
        return self.asker.id

    @property
    def askers(self) -> set[str]:
        """The ids of those who may not vote without `self_approval`: the asker, and each editor."""
        return {person.id for person in (self.asker, *(self.edit.editors if self.edit else ()))}

    @property
    def offers(self) -> tuple[Scope, ...]:
        """The grants that a voter may give with an approval.

        A schedule has its own grants instead.
        """
        is_schedule = self.call is not None and self.call.tool == "schedule"
        is_simple_call = self.kind == "call" and self.policy.quorum == 1 and not is_schedule
        if self.once or not is_simple_call:
            return ()
        # The approvers that a rule names decide only that rule's calls, and not a whole task.
        offers_task = self.contained and self.policy.satisfies(Policy())
        return ("task", "session", "always") if offers_task else ("session", "always")


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """Standing permission for one person to make one exact call, or one run's contained calls."""

    id: str
    tenant: str
    person_id: str
    # A grant applies either to one schedule, or to one agent in one workspace. In the second case,
    # `session_id` may limit it to one session.
    schedule_id: str | None = None
    session_id: str | None = None
    run_id: str | None = None  # For a task's grant, the run whose contained calls it covers.
    agent_id: int | None = None
    workspace: str | None = None
    given_by: str | None = None  # The person who approved it.
    tool: str
    arguments: Json  # As shown, with secrets masked.
    key: str  # A digest of the exact call and of its tool's identity.
    policy: Policy  # The policy under which it was approved. A stricter rule asks again.
    # The files that it is bound to. None if it was stored before migration 0006.
    pins: tuple[Pin, ...] | None = None
    created_at: float

    @property
    def scope(self) -> str:
        if self.run_id:
            return "task"
        return "schedule" if self.schedule_id else "session" if self.session_id else "always"


# --- Chats ---


@dataclass(frozen=True, slots=True)
class SentMessage:
    """A message that was sent to a chat, with a digest of its content to detect changes."""

    message_id: str
    digest: str


@dataclass(slots=True, kw_only=True)
class OutboxMessage:
    """A row of the outbox: the content that a slot in a chat should show."""

    id: int = 0  # Assigned by the store in increasing order, which is the order of delivery.
    tenant: str
    slot: str  # A later row with the same slot edits this row's messages in the chat.
    session_id: str | None
    lane: str  # The address's key. Messages with the same key are delivered in order.
    address: Address
    text: str  # Markdown. If it is blank, the slot's messages are deleted from the chat.
    buttons: tuple[Button, ...] = ()
    mentions: tuple[Mention, ...] | None = None
    file: File | None = None  # Sent in place of the text.
    lasting: bool = False  # The content will change, as a checklist does. Buttons imply this.
    shown: tuple[SentMessage, ...] = ()  # The messages that the slot has in the chat now.
    # "standing" means delivered, but kept because it will change. "dead" means dead-lettered.
    status: Literal["pending", "standing", "dead"] = "pending"
    error: str | None = None
    created_at: float

    @property
    def channel(self) -> str:
        return self.address.channel


@dataclass(frozen=True, slots=True, kw_only=True)
class DeferredEvent:
    """A chat event that is acknowledged, and waits until a lock on its chat's rows is released."""

    id: int = 0  # Assigned by the store in increasing order, which is the order of arrival.
    tenant: str
    channel: str
    chat: str
    person_id: str | None  # The sender, if the event is a message.
    event: str  # JSON, with secrets masked.


@dataclass(frozen=True, slots=True, kw_only=True)
class ChannelState:
    """A value that a channel's adapter stores for itself, such as an encryption key."""

    tenant: str
    channel: str
    name: str
    value: str  # Encrypted.
    person_id: str | None  # Erasing this person deletes the row.


@dataclass(frozen=True, slots=True, kw_only=True)
class IdempotencyKey:
    """A row of the `inbox` table. Its unique key makes a redelivered message harmless."""

    key: str
    tenant: str
    run_id: str | None  # The run that the message started. None for a command.
    created_at: float


@dataclass(slots=True, kw_only=True)
class ChatCursor:
    """A known chat or thread, and how far it has been read. Catching up starts from here."""

    key: str  # The address's key.
    tenant: str
    channel: str
    address: Address
    cursor: str  # The channel's own marker for the position that has been read.
    cursor_at: float  # The time of that position.
    own: bool  # The thread began with a message to the bot, so the bot needs no mention there.


@dataclass(frozen=True, slots=True, kw_only=True)
class Overheard:
    """A group message that was not for the bot, kept as context by the `overhear` setting."""

    key: str
    tenant: str
    place: str  # The address key of the chat or thread.
    person_id: str
    author: str
    text: str
    created_at: float


# Why the bot did not answer a message. `chats/unanswered.py` explains each reason.
Silence = Literal["not_addressed", "mentions_only", "for_others", "thanks", "no_access"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Unanswered:
    """A chat message that the bot received and did not answer. It holds none of the text."""

    key: str  # One of a fixed number for each channel, which are reused in turn.
    tenant: str
    channel: str
    chat: str
    thread: str | None
    message_id: str
    person_id: str
    reason: Silence
    sent_at: float
    created_at: float


# --- People ---


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """A person who was added or removed at run time. A removal overrides the settings."""

    tenant: str
    channel: str
    user: str
    role: Literal["member", "admin", "removed"]
    name: str = ""  # Their name on the platform when they were let in, if it is known.
    # Another admin made them one. An admin by the one-time code yields to those of the settings.
    appointed: bool = False
    erased: bool = False  # Their data was erased after they were removed.


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupMember:
    """Says that someone is in a group, according to the settings or to a platform's last answer."""

    tenant: str
    group_id: str
    member_id: str  # A person's id or, in a group from the settings, also a platform's group.
    confirmed: bool = True  # False while the platform cannot be asked.
    confirmed_until: float | None = None  # For an answer that cannot be asked for again.


@dataclass(frozen=True, slots=True, kw_only=True)
class Account:
    """Links one account to the other accounts of the same person."""

    tenant: str
    person_id: str  # The account, as `CHANNEL:ID`.
    person: str  # An id that all of the person's accounts share.


@dataclass(slots=True, kw_only=True)
class Pairing:
    """A stranger's request to be let in."""

    code: str
    tenant: str
    channel: str
    person: Person
    person_id: str
    address: Address  # The chat in which the stranger asked.
    cards: tuple[Address, ...]  # The admins' chats that show its card.
    refused: bool = False
    expires_at: float


# A "link" token signs a browser in, and a "join" code links two accounts. The "admin" row gives no
# access: it only lets Sayso notice that the admin token has changed.
TokenKind = Literal["api", "link", "browser", "join", "admin"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Token:
    """An API token, sign-in link, browser session or join code. Only its hash is stored."""

    hash: str
    tenant: str
    kind: TokenKind
    person: Person
    person_id: str
    created_at: float
    expires_at: float  # Infinite if the token never expires, and 0 once it is revoked.
    # Set on the API token that stands for someone's single sign-on, and whose secret nobody has.
    # It is the provider's address and its id for the person, with a space between them.
    subject: str | None = None

    @property
    def id(self) -> str:
        return self.hash[:12]


@dataclass(frozen=True, slots=True, kw_only=True)
class Fact:
    """Something that the agent was asked to remember about a person, or for a group chat."""

    id: str
    tenant: str
    person_id: str  # For a group's fact it repeats `room`, so that one query finds both kinds.
    room: str | None  # The group chat in which the person said it, or None if in private.
    added_by: str | None = None  # Set only for a group's fact: the id of the person who gave it.
    text: str
    created_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class PersonalSecret:
    """An encrypted value that belongs to one account, and is deleted when that loses access.

    The kind "tokens" is a connection to a service, and "message" is a private message for someone
    who has no chat. A service's adapter chooses further kinds for its own values.
    """

    tenant: str
    person_id: str
    service: str  # Empty for a private message.
    kind: str
    key: str
    value: str = field(repr=False)
    created_at: float
    expires_at: float  # Infinite if the value never expires.


@dataclass(slots=True, kw_only=True)
class Spending:
    """A budget holder's usage on one day, or one part of that usage."""

    tenant: str
    holder: str  # A person's id, `agent/ID` or `tenant`.
    day: int  # Days since the epoch, in UTC.
    tokens: int = 0
    cost: float = 0
    reserved_tokens: int = 0
    reserved_cost: float = 0
    extra: float = 0  # Extensions that admins have given, as a fraction of the limit.
    # The latest minute, counted from the epoch, in which the person sent a message.
    minute: int = 0
    messages: int = 0  # How many messages they sent in that minute.
    stripe: int = 0  # Which of the holder's rows this is. The store chooses it.


# --- The audit log ---


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditEntry:
    """One entry of the audit chain.

    Its hash covers the seal rather than the text, so the text can be erased without breaking the
    chain.
    """

    seq: int
    tenant: str
    at: str  # An ISO 8601 time.
    kind: str
    actor: str
    facts: str  # JSON, exactly as it was hashed.
    text: str | None  # The actor's own words, or the arguments of their call.
    salt: str | None  # Erased with the text, so that the seal cannot be used to test a guess.
    seal: str | None  # The hash of the salt and the text.
    hash: str  # Covers this entry and the hash of the previous entry.


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditGroup:
    """A row of the audit log's search index: the entries about one call, or one other entry."""

    seq: int  # That of its first own entry.
    tenant: str
    last_seq: int
    entries: tuple[int, ...]  # Any below `seq` are the earlier votes or the grant that allowed it.
    first_at: str
    last_at: str
    terms: str  # Its labels and its distinct words, separated by spaces.
    is_stale: bool = False  # Some of its text was erased, and it has no terms until it is indexed.


@dataclass(frozen=True, slots=True, kw_only=True)
class QueuedAuditEntry:
    """An audit entry that was committed with its action, and is not in the chain yet."""

    id: int = 0  # Assigned by the store in increasing order.
    tenant: str
    entry: AuditEntry  # Its `seq` and `hash` are not set yet.


# --- The gateway and its nodes ---


@dataclass(frozen=True, slots=True, kw_only=True)
class Preference:
    """A named value, such as the chosen default model or the state of a knowledge index."""

    tenant: str
    name: str
    value: str


SettingKind = Literal["models", "mcp", "channels", "guard"]


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredSetting:
    """A model, an MCP server, a channel or a guard rule that the operator set in the console."""

    tenant: str  # Always the default one, since all tenants share the settings.
    kind: SettingKind  # Its table in the settings.
    name: str
    position: int = 0  # Guard rules are tried in this order.
    fields: Json  # Its keys as the settings file would have them, apart from the secrets.
    secrets: dict[str, str]  # The other keys. Each value is encrypted JSON.

    @property
    def content(self) -> tuple[Json, dict[str, str]]:
        """What a form edits, and so what the entry's version is computed from."""
        return self.fields, self.secrets


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeLease:
    """A cluster node's lease. Until it expires, no other node takes over that node's work."""

    id: str
    tenant: str
    name: str
    version: str
    channels: tuple[str, ...]  # The channels in the node's settings.
    problems: dict[str, str] = field(default_factory=dict)  # Each failing channel's problem.
    started_at: float = 0
    expires_at: float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ChannelLease:
    """Names the one node that is connected to a channel. It is deleted with that node's lease."""

    channel: str
    tenant: str
    node: str
    wanted_by: str | None = None  # A node with fewer channels, which has asked to take it over.


# --- Schedules ---


@dataclass(frozen=True, slots=True)
class When:
    """When a schedule runs: by `cron`, or once at `at`. With neither, its webhook starts it."""

    zone: str
    cron: str | None = None
    at: float | None = None

    @property
    def webhook(self) -> bool:
        return self.cron is None and self.at is None


@dataclass(slots=True, kw_only=True)
class Schedule:
    """A prompt that is sent to an agent later, in its creator's name."""

    id: str
    tenant: str
    creator: Person
    creator_id: str
    prompt: str
    outside: bool  # A model wrote the prompt, and no person has approved it.
    links: tuple[str, ...]  # The addresses in the prompt that a person typed or approved.
    timing: When
    # The encrypted key with which deliveries to a webhook are signed.
    secret: str | None = field(default=None, repr=False)
    # The following fields say where the schedule was created. Its runs happen there too.
    agent_id: int
    address: Address | None
    room: str | None  # The group chat, or None if it was created in private.
    session_id: str
    workspace: str | None
    folder: str
    named_chat: bool = False  # Its creator chose `address` by name, and `room` follows it.
    keeps_session: bool = False  # All deliveries to its webhook go to `session_id`.
    group_by: str | None = None  # The JSON field whose value groups a webhook's deliveries.
    status: Literal["active", "paused", "done"] = "active"
    # When it next fires. For a schedule that is done, when it is deleted.
    next_at: float | None = None
    last_run_id: str | None = None
    problem: str | None = None  # Why the latest occurrence did not run.
    told_at: float = 0  # When the creator was last told of a problem.
    created_at: float

    @property
    def chat_name(self) -> str | None:
        """The chat that its creator named, as `CHANNEL:CHAT_ID`."""
        address = self.address
        return f"{address.channel}:{address.chat}" if address and self.named_chat else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Occurrence:
    """A due time or webhook delivery that was handled. Its key prevents handling it twice."""

    tenant: str
    schedule_id: str
    key: str
    due_at: float
    missed: int = 0  # How many further due times had passed, and were merged into this one.
    run_id: str | None = None
    problem: str | None = None  # Why there is no run.
    created_at: float


@dataclass(slots=True, kw_only=True)
class Delivery:
    """A body that a webhook received, or a bot's message that a trigger took."""

    id: int = 0  # Assigned by the store in increasing order.
    tenant: str
    source: str  # A schedule's id, or `trigger:NAME`.
    person_id: str  # The person in whose name it runs.
    key: str  # Shared by the deliveries of one group or, without a group, by equal bodies.
    digest: str  # Of the body as it was sent.
    headline: str
    body: str  # With secrets masked.
    resolved: bool  # It says that its alert is over.
    # Whether it started a run, started a storm's run, was folded into a run, or got no run.
    role: Literal["run", "storm", "folded", "unanswered"] = "folded"
    session_id: str | None = None  # The conversation that the rest of its group joins.
    run_id: str | None = None
    pending: bool = True  # Its run has not been given it yet.
    # How its run shows it in the chat: by opening a thread, or by a note in that thread.
    announcement: Literal["opening", "note"] | None = None
    streak: int = 0  # For a trigger, which run in a row this is.
    created_at: float


# --- Knowledge bases ---


@dataclass(slots=True, kw_only=True)
class Document:
    """One version of a file in an agent's knowledge base."""

    id: int = 0  # Assigned by the store.
    tenant: str
    agent_id: int
    name: str
    folder: str | None = None  # The knowledge folder's name in the settings. None for an upload.
    stamp: str = ""  # Changes whenever the file in the folder changes.
    digest: str = ""
    size: int = 0
    passages: int = 0  # How many passages it was split into.
    problem: str | None = None  # Why the file could not be read.
    current: bool = False  # False while this version is being written, or waits to be deleted.
    embedded_by: str = ""  # The embedding model that has processed all of its passages.
    updated_at: float


@dataclass(slots=True, kw_only=True)
class Passage:
    """A searchable chunk of a document."""

    id: int = 0
    tenant: str
    agent_id: int
    document_id: int
    section: str  # The headings above the passage.
    text: str
    terms: str  # Its search terms, each with a space on either side.


@dataclass(slots=True, kw_only=True)
class Vector:
    """The embedding of a passage by one model."""

    passage_id: int
    model: str
    tenant: str
    agent_id: int
    numbers: bytes  # The unit vector, as 16-bit floats.
