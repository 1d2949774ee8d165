"""Give a session's next run to a worker, or find why it cannot go on. One transaction."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sayso.runtime.core.errors import Conflict, Forbidden, OverLimit, Refused, RowLocked
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.records import Agent, Checkpoint, Run, Session
from sayso.runtime.core.states import IN_LANE, UNFINISHED, WORKING, Status
from sayso.runtime.core.values import Address, Exposure, Message
from sayso.runtime.execution import delegation, graphs, recovery
from sayso.runtime.execution.graphs.graph import Graph
from sayso.runtime.execution.turn import Claim
from sayso.runtime.history import ledger
from sayso.runtime.models.projection import clip
from sayso.runtime.people import memory
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.ports.tool import SEARCH_TOOL, Tool
from sayso.runtime.runs import budget, decisions, lifecycle, results, retry, sessions
from sayso.runtime.runs.run_files import own_files
from sayso.runtime.tools import catalog
from sayso.runtime.tools.toolbox import is_named
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

LOCKED_RETRY_SECONDS = 0.05
PERSONAL_TOOLS = {"remember", "forget", "schedule", "list_schedules", "cancel_schedule"}


@dataclass(frozen=True, slots=True)
class Parked:
    """The lane waits: for its channel to catch up, or so many seconds for a tool or a lock."""

    address: Address | None
    seconds: float = 0


def claim(work: UnitOfWork, session_id: str) -> tuple[Claim | Parked | None, bool]:
    """What to do now, and whether the lane holds more after that."""
    tx, node = work.tx, work.node
    try:
        if (session := tx.sessions.claim(id=session_id)) is None:
            return None, False
    except RowLocked:  # The worker is better used for another session meanwhile.
        return Parked(None, LOCKED_RETRY_SECONDS), False
    session, runs = work.hold(session), _lane(tx, session_id)
    if not runs:
        return None, False
    run, more = runs[0], len(runs) > 1
    if node.leaves_to_another(tx, run):
        if run.status in WORKING and run.node == node.id:  # Its channel has left this node.
            work.move(run, run.status, node=None)
        return None, False
    try:
        if parked := _await_channel(work, run):
            return parked, False
        agent = _checked_agent(work, session, run)
        if warning := graphs.warning(agent.agent_type):
            log.warning(warning)
        graph, tools = graphs.of(run.graph or agent.agent_type), _tools(work, run, agent)
        if work.config.tools.starting and _lacks_tool(run, tools):
            return Parked(None, 0.5), False
    except Refused as refusal:
        lifecycle.fail(work, run, str(refusal))
        return None, more
    return _take(work, session, run, agent, graph, tools), more


def _lane(tx: Tx, session_id: str) -> list[Run]:
    """A run that is marked as working, when no worker is, has lost its worker. It goes first."""
    runs = partial(tx.runs.find, session_id=session_id)
    if len(few := runs(status=IN_LANE, order="position", limit=3)) < 3:  # Usually that is all.
        return sorted(few, key=lambda run: run.status not in WORKING)
    return runs(status=WORKING) + runs(status=Status.QUEUED, order="position", limit=2)


def _await_channel(work: UnitOfWork, run: Run) -> Parked | None:
    if (address := run.address) is None:
        return None
    if channel_sender := work.node.senders.get(address.channel):
        unstarted = run.checkpoint is None
        return (
            Parked(address) if unstarted and channel_sender.behind(address, run.position) else None
        )
    since = max(work.node.started_at, run.position)
    if (left := since + work.limits.channel_wait - work.now) > 0:
        return Parked(address, left)
    raise Conflict(
        Text("The channel {name} is no longer in the settings.", name=repr(address.channel))
    )


def _lacks_tool(run: Run, tools: dict[str, Tool]) -> bool:
    journal = run.checkpoint.journal if run.checkpoint else ()
    return any(step.outcome is None and step.call.tool not in tools for step in journal)


def _checked_agent(work: UnitOfWork, session: Session, run: Run) -> Agent:
    """The checks of accepting again, since time has passed."""
    if not work.people.has_access(work.tx, run.sender):
        raise Forbidden(Text("{name} no longer has access.", name=run.sender.name))
    agent = sessions.agent(work, run.sender, session.agent_id, delegated=bool(run.callers))
    sessions.check_workspace(work, session.tenant, session.workspace)
    if not run.callers:  # A sub-agent works in its parent's workspace, whichever it is given.
        sessions.check_workspace_use(run.sender, agent, session.workspace)
    # A run that has begun comes to rest instead, before its next model call.
    has_waited = session.last_event > run.after_event or work.now - run.created_at > 1
    if (
        run.checkpoint is None
        and has_waited
        and (short := budget.shortage(work, budget.budgets(work, run.sender, agent)))
    ):
        raise OverLimit(short)
    return agent


def _agents(work: UnitOfWork, run: Run, agent: Agent) -> list[Agent]:
    """This one, and those that delegated down to it."""
    above = [work.tx.sessions.get(id=ref.session_id) for ref in run.callers]
    return [agent, *(sessions.agent(work, run.sender, s.agent_id) for s in above if s)]


def _tools(work: UnitOfWork, run: Run, agent: Agent) -> dict[str, Tool]:
    """A sub-agent has only those that every agent above it has too."""
    if agent.agent_type == "generation":  # Also under `/plan`.
        return {}
    agents = _agents(work, run, agent)
    withheld = {delegation.NAME} if len(run.callers) >= delegation.MAX_DEPTH else set()
    withheld |= {SEARCH_TOOL} if run.web_search == "off" else set()
    # A sub-agent does not know who can hear it.
    withheld |= PERSONAL_TOOLS if run.callers else set()
    for names in (agent.tools for agent in agents if agent.tools is not None):
        withheld |= {name for name in work.config.tools if not is_named(name, names)}
    served = work.config.tools.serving(run.tenant)
    return catalog.with_loader({name: served[name] for name in served if name not in withheld})


def _take(
    work: UnitOfWork,
    session: Session,
    run: Run,
    agent: Agent,
    graph: Graph[Any],
    tools: dict[str, Tool],
) -> Claim | None:
    if run.status == Status.PAUSE_REQUESTED:
        lifecycle.suspend(work, run)
        return None
    checkpoint = today = recovery.fresh(graph, agent)
    crashes = run.crashes + (run.status == Status.RUNNING)
    resuming = run if run.checkpoint else None
    if run.checkpoint:
        checkpoint, question = recovery.review(run.checkpoint, today, tools, crashes)
        if question:
            task = Text("It is answering “{task}”.", task=clip(run.content, 200))
            question = replace(question, reason=sentences(question.reason, task))
            work.change(run, checkpoint=checkpoint, crashes=0)
            decisions.ask(work, run, question)
            return None
        if not checkpoint.node:
            results.close_journal(work, run, checkpoint.journal)
            checkpoint = today
    else:
        checkpoint = _begin(work, run, today)
    session.run_version += 1
    work.change(run, checkpoint=checkpoint, crashes=crashes, node=work.node.id)
    work.move(run, Status.RUNNING, run_version=session.run_version)
    work.emit(run, "phase", {"phase": checkpoint.node})
    work.tx.after_commit(partial(work.node.dispatcher.took, session.id, run.id))
    work.save_entries()
    entries = ledger.recent(work.tx, session, resuming)
    colleagues = delegation.colleagues(work, run.sender) if delegation.NAME in tools else ()
    recalls = not run.callers and agent.agent_type != "generation"
    facts = memory.recall(work.tx, run.sender, run.address) if recalls else []
    session.exposure |= _exposure(work, run, session) | Exposure(private=bool(facts))
    return Claim(
        run,
        session,
        agent,
        checkpoint,
        entries,
        bool(resuming),
        tools,
        colleagues,
        facts,
        _agents(work, run, agent),
    )


def _exposure(work: UnitOfWork, run: Run, session: Session) -> Exposure:
    """What the run's message brings. In a group that anyone may join in, any speaker is outside."""
    roster = work.people.rosters.get(run.sender.channel)
    public = session.owner is None and roster is not None and "*" in roster.allow
    return Exposure(outside=run.outside or public, private=bool(run.attachments))


def _begin(work: UnitOfWork, run: Run, fresh: Checkpoint) -> Checkpoint:
    work.emit(run, "run_started", {"messageId": run.message_id, "traceId": run.trace_id})
    if run.replaces:
        _branch(work, run)
        if checkpoint := retry.take_over(work, run, fresh):
            return checkpoint
    if not own_files(run):  # Else the worker records it, once it has unpacked them.
        work.record(run, Message("user", run.model_content, links=run.links))
    return fresh


def _branch(work: UnitOfWork, run: Run) -> None:
    """Go back to just before the turn that is replaced. The ledger keeps what came after."""
    entries, session_id = work.tx.entries, run.session_id
    where = {"session_id": session_id, "turn_id": run.replaces, "kind": "message"}
    if not (first := entries.find(order="seq", limit=1, **where)):
        return  # That turn never began.
    parent = first[0].seq - 1
    for other in work.tx.runs.find(session_id=session_id, status=UNFINISHED):
        if other.checkpoint and entries.count(
            session_id=session_id, seq=Above(parent), run_id=other.id
        ):
            lifecycle.cancel(work, other, "Stopped, as the conversation went back to before this.")
    work.record(run, Message("system"), "branch", parent)
