"""The data of each event of a stream, for `/openapi.json`. A test checks real events against it."""

from typing import Literal

from pydantic import Field

from sayso.runtime.core.records import CallFailure, DecisionStatus, EventType
from sayso.runtime.core.values import Json
from sayso.web import schemas


class EventData(schemas.Schema):
    run_id: str
    session_id: str


class RunStarted(EventData):
    """A worker has begun to answer a message."""

    message_id: str
    trace_id: str


class Phase(EventData):
    """The run has entered a node of its agent's graph."""

    phase: str


class Delta(EventData):
    """The next piece of the answer, or of the model's thinking. It is not stored."""

    delta: str


class Snapshot(EventData):
    """The run's whole answer so far, which replaces the text that the client has."""

    content: str


class ModelCall(EventData):
    """One attempt at a model request has ended."""

    model: str
    seconds: float
    first_token_seconds: float | None
    usage: schemas.Usage
    error: str | None


class ToolCallStart(EventData):
    """A tool call has begun. A call that was refused gets this event too, just before its end."""

    call_id: str
    tool: str
    arguments: Json


class ToolCallEnd(EventData):
    """A tool call has its result."""

    call_id: str
    tool: str
    ok: bool
    status: Literal["succeeded", CallFailure]
    result: str


class FileSent(schemas.File, EventData):
    """The agent has sent a file."""


class Notice(EventData):
    """A warning from Sayso, to show to the person."""

    text: str


class StepStart(EventData):
    """A step of the plan has begun."""

    index: int
    description: str


class StepEnd(EventData):
    """A step of the plan has ended."""

    index: int
    status: Literal["completed", "failed"]
    result: str | None


class ApprovalResolved(EventData):
    """A request is no longer open."""

    approval_id: str
    decision: DecisionStatus
    by: str | None
    replaced_by: str | None = Field(None, description="After an edit, the new request.")


class FinalUsage(schemas.Usage, EventData):
    """The run's usage so far. It comes just before the stream's last event."""


DATA: dict[EventType, type[schemas.Schema]] = {
    "run_started": RunStarted,
    "phase": Phase,
    "content_delta": Delta,
    "thinking_delta": Delta,
    "snapshot": Snapshot,
    "model_call": ModelCall,
    "tool_call_start": ToolCallStart,
    "tool_call_end": ToolCallEnd,
    "file": FileSent,
    "notice": Notice,
    "plan_created": schemas.Plan,
    "step_start": StepStart,
    "step_end": StepEnd,
    "approval_required": schemas.Approval,
    "approval_resolved": ApprovalResolved,
    "_usage_final": FinalUsage,
    "complete": schemas.Run,
    "error": schemas.Run,
    "cancel": schemas.Run,
    "paused": schemas.Run,
}
