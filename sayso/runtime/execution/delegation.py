"""The `delegate` tool, which hands tasks to sub-agents.

A sub-agent runs in a session of its own, with no more rights than the person who asked. The child
runs are stored and the parent is suspended in one transaction, so a crash can neither lose nor
repeat a child. `runs.lifecycle` passes their results back.
"""

from dataclasses import dataclass, replace

from sayso.runtime.approvals import call_audit
from sayso.runtime.core.errors import NotFound, OverLimit, Refused
from sayso.runtime.core.records import Agent, Outcome, Run, RunRef, Step
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import Json, Person
from sayso.runtime.people import access
from sayso.runtime.ports.tool import CallInfo, Tool, ToolContext, ToolError, ToolSpec
from sayso.runtime.runs import budget, lifecycle, results, sessions, titles
from sayso.runtime.runs.submissions import Submission, new_run
from sayso.runtime.unit_of_work import UnitOfWork

NAME = "delegate"
MAX_DEPTH = 2
MAX_FAN_OUT = 8
MAX_LISTED = 20


@dataclass(frozen=True, slots=True)
class Delegation:
    """The `delegate` calls that a run is about to wait for."""

    call_ids: tuple[str, ...]
    context: ToolContext  # The parent's context. A child is trusted no more than its parent.


class Delegate(Tool):
    outside = False  # The sub-agent's own exposure is added when its result comes back.
    spec = ToolSpec(
        NAME,
        "Have another agent do a task and answer. It sees your files, but not this "
        "conversation. Calls run in parallel.",
        {
            "type": "object",
            "properties": {"agent": {"type": "string"}, "task": {"type": "string"}},
            "required": ["agent", "task"],
            "additionalProperties": False,
        },
        # It changes nothing itself, and the guard checks each of the child's calls.
        read_only=True,
    )

    @property
    def has_effects(self) -> bool:
        return True

    def describe_call(self, arguments: Json, context: ToolContext) -> CallInfo:
        texts = {
            name for name, value in arguments.items() if isinstance(value, str) and value.strip()
        }
        if texts != {"agent", "task"} or len(arguments) != 2:
            raise ToolError("Invalid arguments. Give an agent's name and a task, both as text.")
        return CallInfo(arguments)

    async def run(self, arguments: Json, context: ToolContext) -> str:
        raise ToolError("Only the engine can delegate.")  # `run_calls` leaves this to `start`.


def available_agents(work: UnitOfWork, person: Person) -> list[Agent]:
    """Return the agents that this person's runs can delegate to."""
    rosters = work.people.rosters
    return access.usable_agents(work.tx, person, rosters, delegated=True, enabled=True)[:MAX_LISTED]


def start(work: UnitOfWork, parent: Run, delegation: Delegation) -> None:
    """Create a child run for each call, and suspend the parent until they have ended."""
    checkpoint, journal = parent.checkpoint, list[Step]()
    assert checkpoint  # The calls are from its journal.
    for step in checkpoint.journal:
        if step.call.id in delegation.call_ids:
            work.emit(parent, "tool_call_start", results.call_started(work, step))
            call_audit.record_call(work, parent, step, "execution")
            step = replace(step, attempts=1)
            try:
                if sum(bool(other.child and not other.outcome) for other in journal) >= MAX_FAN_OUT:
                    raise OverLimit(f"At most {MAX_FAN_OUT} sub-agents can work at once.")
                step = replace(
                    step, child=_spawn(work, parent, delegation.context, **step.call.arguments)
                )
            except Refused as refusal:
                outcome = Outcome(False, str(refusal), failure="not_run")
                results.announce_result(work, parent, step, outcome)
                call_audit.record_result(work, parent, step, outcome, ran=True)
                step = replace(step, outcome=outcome)
        journal.append(step)
    work.change(parent, checkpoint=replace(checkpoint, journal=tuple(journal)))
    if any(step.child and not step.outcome for step in journal):
        lifecycle.await_children(work, parent)
    else:
        work.move(parent, Status.QUEUED)
        work.wake(parent.session_id)


def _spawn(work: UnitOfWork, parent: Run, context: ToolContext, agent: str, task: str) -> RunRef:
    try:
        child_agent = sessions.agent(work, parent.sender, agent.strip(), delegated=True)
    except NotFound as error:
        names = ", ".join(other.name for other in available_agents(work, parent.sender))
        raise NotFound(f"{error} There is: {names}.") from None
    reserved = budget.reserve(work, parent.sender, child_agent, 0, None, live=False)
    # The child works in its parent's workspace, even if its own agent names another.
    parent_session = work.lock_session(parent.session_id)
    session = sessions.create(
        work,
        replace(child_agent, workspace=parent_session.workspace),
        owner=parent.sender_id,
        conversation=None,
        workspace=None,
    )
    session.folder, session.parent_id, session.open = (
        parent_session.folder,
        parent_session.id,
        False,
    )
    session.title, session.turns = titles.shortened(work.secrets.mask(task)), 1
    submission = Submission(
        sender=parent.sender, agent=child_agent.id, content=task, web_search=parent.web_search
    )
    child = new_run(work, session, submission)
    child.callers = (*parent.callers, RunRef(parent.id, parent.session_id))
    child.late, child.restored, child.trace_id = parent.late, parent.restored, parent.trace_id
    child.schedule_id, child.downstream_token = parent.schedule_id, parent.downstream_token
    child.reserved, session.exposure = reserved, context.exposure
    child.links = tuple(link for link in child.links if link in context.links)
    work.tx.runs.add(child)
    work.wake(session.id)
    return RunRef(child.id, session.id)
