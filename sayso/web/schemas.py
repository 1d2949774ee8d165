"""Response schemas for `/openapi.json`. Tests check every route's real response against them."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from sayso.runtime.core.records import Choice, DecisionKind, DecisionStatus, Scope
from sayso.runtime.core.states import FinishReason, Status
from sayso.runtime.core.values import Json, Role

Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class Schema(BaseModel):
    """The base class of response schemas. A field that has a default may be absent."""

    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)


class Error(Schema):
    code: int = Field(description="The HTTP status.")
    msg: str = Field(description="A readable description of the cause.")
    data: Json | None


class Usage(Schema):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cost: float


class Step(Schema):
    index: int
    description: str
    status: Literal["pending", "running", "completed", "failed"]
    result: str | None


class Plan(Schema):
    plan_id: str
    run_id: str
    session_id: str
    goal: str = Field(description="The message that the plan was made for.")
    status: Literal["pending", "running", "completed", "failed", "cancelled"]
    steps: list[Step]


class File(Schema):
    name: str
    media_type: str
    size: int
    url: str


class ChangedFiles(Schema):
    """The files that a run and its sub-agents have changed. Ignored files are left out."""

    paths: list[str] = Field(description="The first few paths.")
    count: int
    applied: int = Field(description="How many files were applied to the real folder.")


class Run(Schema):
    """One message, and the work of answering it."""

    run_id: str
    session_id: str
    message_id: str
    client_message_id: str
    turn_id: str
    trace_id: str
    run_version: int
    status: Status
    pause_reason: Literal["approval", "question", "budget", "connect", "user", "delegation"] | None
    finish_reason: FinishReason | None
    content: str = Field(description="The answer.")
    error: str | None
    usage: Usage
    approval_id: str | None = Field(description="The approval that the run waits for.")
    plan: Plan | None
    thinking: str
    files: list[File]
    changed: ChangedFiles
    notices: list[str]
    schedule_id: str | None


class Escalation(Schema):
    to: list[str] = Field(description="The further people and groups who may then decide.")
    at: Timestamp
    happened: bool


class Vote(Schema):
    by: str
    name: str
    choice: Choice
    reason: str
    grant: Scope | None


class Approval(Schema):
    """A request about a call, a plan, a question, a budget, a recovery or a sign-in."""

    approval_id: str
    run_id: str
    session_id: str
    kind: DecisionKind
    service: str | None = Field(description="For `connect`, the service to sign in to.")
    call_id: str | None
    tool: str | None
    arguments: Json | None
    summary: str | None = Field(description="What the call or the plan would do, in words.")
    diff: str | None
    reason: str
    asked_by: str
    edited_by: list[str] = Field(description="Who edited the call, in order.")
    replaces: str | None = Field(description="The request that the latest edit replaced.")
    replaced_by: str | None = Field(description="For a `void` request, what an edit made of it.")
    status: DecisionStatus
    votes: list[Vote]
    approvers: list[str]
    escalation: Escalation | None
    quorum: int
    offers: list[Scope] = Field(description="The grants that an approver can choose.")
    warnings: list[str]
    tenant: str
    expires_at: Timestamp


class Grant(Schema):
    id: str
    person: str
    scope: Literal["task", "session", "always", "schedule"]
    tool: str
    arguments: Json
    agent_id: int | None
    session_id: str | None
    schedule_id: str | None
    run_id: str | None = Field(description="For a task, the run whose contained calls it covers.")
    workspace: str | None
    given_by: str | None
    created_at: Timestamp


class Token(Schema):
    id: str
    user: str
    agents: list[int] | None
    tenant: str
    role: Role
    created_at: Timestamp
    expires_at: Timestamp | None
    revoked: bool


class Pairing(Schema):
    code: str
    person: str
    name: str
    expires_at: Timestamp


class Fact(Schema):
    id: str
    fact: str
    group: str | None
    created_at: Timestamp


class Agent(Schema):
    id: int
    tenant: str
    name: str
    description: str
    agent_type: str
    system_prompt: str
    max_iterations: int
    enabled: bool
    icon: str
    tags: str = Field(description="Separated by commas.")
    model: str | None
    tools: list[str] | None = Field(description="Null means all tools.")
    workspace: str | None
    workspaces: list[str] = Field(description="Further workspaces that its users may choose.")
    approve_plan: bool
    output_schema: Json | None
    warning: str | None
