"""Claims a session's next run for a worker, in one transaction.

A claim checks the run again, increments the session's fence so that any earlier worker can no
longer write, and loads everything that the turn needs. It may instead fail the run, suspend it, or
postpone it.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sayso.runtime.core.errors import Conflict, Forbidden, OverLimit, Refused, RowLocked
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.records import Agent, Checkpoint, Run, Session
from sayso.runtime.core.states import ACTIVE, UNFINISHED, WORKING, Status
from sayso.runtime.core.values import Address, Exposure, Message, digest
from sayso.runtime.core.workspaces import own_files
from sayso.runtime.execution import delegation, graphs, recovery
from sayso.runtime.execution.graphs.acp import check_may_code
from sayso.runtime.execution.graphs.graph import Graph
from sayso.runtime.execution.turn import Claim
from sayso.runtime.history import ledger
from sayso.runtime.models.projection import clip
from sayso.runtime.people import memory
from sayso.runtime.ports.coding_agents import (
    AGENT_TYPE,
    OTHER_TOOL,
    START_TOOL,
    choose,
)
from sayso.runtime.ports.snapshots import UNDO_TOOL
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.ports.tool import SEARCH_TOOL, Tool
from sayso.runtime.runs import (
    budget,
    decisions,
    deliveries,
    lifecycle,
    processes,
    results,
    retry,
    sessions,
    writers,
)
from sayso.runtime.tools import catalog
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

LOCKED_RETRY_SECONDS = 0.05
TOOL_RETRY_SECONDS = CHANNEL_RETRY_SECONDS = 0.5
WORKSPACE_RETRY_SECONDS = 0.25
# Tools that read or change the sender's own facts and schedules.
PERSONAL_TOOLS = {"remember", "forget", "schedule", "list_schedules", "cancel_schedule"}


@dataclass(frozen=True, slots=True)
class Postponed:
    """The run must wait: until the chat at `address` has caught up, or else for `seconds`."""

    address: Address | None
    seconds: float = 0


def claim(work: UnitOfWork, session_id: str) -> tuple[Claim | Postponed | None, bool]:
    """Claim the session's next run. Returns the result, and whether more runs are queued.

    The result is None if there is nothing for the worker to do.
    """
    tx, node = work.tx, work.node
    try:
        if (session := tx.sessions.claim(id=session_id)) is None:
            return None, False
    except RowLocked:  # Free the worker for another session, rather than wait for the lock.
        return Postponed(None, LOCKED_RETRY_SECONDS), False
    session, runs = work.track_session(session), _session_queue(tx, session_id)
    if not runs:
        return None, False
    run, more = runs[0], len(runs) > 1
    if node.defer_to_other_node(tx, run):
        if run.status in WORKING and run.node == node.id:
            # Its channel has moved to another node, so release the run for that node to claim.
            work.move(run, run.status, node=None)
        return None, False
    if seconds := deliveries.prepare(work, run):
        return Postponed(None, seconds), False
    try:
        if postponed := _wait_for_channel(work, run):
            return postponed, False
        agent = _recheck(work, session, run)
        if _awaits_workspace(work, session, run):
            return Postponed(None, WORKSPACE_RETRY_SECONDS), False
        if warning := graphs.warning(agent.agent_type):
            log.warning(warning)
        graph, agents = graphs.of(run.graph or agent.agent_type), _agent_chain(work, run, agent)
        tools = _available_tools(work, run, agents)
        if work.config.tools.starting and _lacks_tool(run, tools):
            return Postponed(None, TOOL_RETRY_SECONDS), False
    except Refused as refusal:
        lifecycle.fail(work, run, str(refusal))
        return None, more
    return _start(work, session, run, agents, graph, tools), more


def load_waiting(work: UnitOfWork, run: Run) -> Claim:
    """Load what the guard needs to judge a suspended run's calls, without claiming the run."""
    assert run.checkpoint
    session = work.lock_session(run.session_id)
    agents = _agent_chain(work, run, _recheck(work, session, run))
    return Claim(
        run=run,
        session=session,
        agent=agents[0],
        checkpoint=run.checkpoint,
        entries=ledger.recent(work.tx, session, run),
        resumed=True,
        tools=_available_tools(work, run, agents),
        delegates=(),
        facts=(),
        agents=agents,
        chat=_chat_of(work, run),
    )


def _chat_of(work: UnitOfWork, run: Run) -> Address | None:
    root = work.tx.runs.get(id=run.root.run_id) if run.callers else None
    return (root or run).address


def _session_queue(tx: Tx, session_id: str) -> list[Run]:
    """Return the first runs in the session's queue.

    The dispatcher gives a session one worker, so a run that is marked as working has lost its
    worker or belongs to another node. Such a run comes first.
    """
    runs = partial(tx.runs.find, session_id=session_id)
    first_runs = runs(status=ACTIVE, order="position", limit=3)
    if len(first_runs) < 3:  # That is the whole queue, as usual, so one query is enough.
        return sorted(first_runs, key=lambda run: run.status not in WORKING)
    return runs(status=WORKING) + runs(status=Status.QUEUED, order="position", limit=2)


def _wait_for_channel(work: UnitOfWork, run: Run) -> Postponed | None:
    """Postpone a chat's run while its channel is absent, or may still fetch earlier messages."""
    if (address := run.address) is None:
        return None
    if channel_sender := work.node.senders.get(address.channel):
        if run.checkpoint is None and channel_sender.behind(address, run.position):
            return Postponed(address)
        return None
    if address.channel in work.node.channels:  # It is being connected, here or on another node.
        return Postponed(address, CHANNEL_RETRY_SECONDS)
    since = max(work.node.started_at, run.position)
    if (remaining := since + work.limits.channel_wait - work.now) > 0:
        return Postponed(address, remaining)
    raise Conflict(
        Text("The channel {name} is no longer in the settings.", name=repr(address.channel))
    )


def _awaits_workspace(work: UnitOfWork, session: Session, run: Run) -> bool:
    if not (run.checkpoint and run.checkpoint.awaits_workspace):
        return False
    area = work.config.workspaces.area(session.folder, session.workspace)
    return writers.is_taken(work.tx, run, area.key)


def _lacks_tool(run: Run, tools: dict[str, Tool]) -> bool:
    """Whether a pending call's tool is missing, perhaps because its server is starting."""
    journal = run.checkpoint.journal if run.checkpoint else ()
    return any(step.outcome is None and step.call.tool not in tools for step in journal)


def _recheck(work: UnitOfWork, session: Session, run: Run) -> Agent:
    """Repeat the checks that were made when the message was accepted, and return the agent."""
    if not work.people.has_access(work.tx, run.sender):
        raise Forbidden(Text("{name} no longer has access.", name=run.sender.name))
    agent = sessions.agent(
        work, run.sender, session.agent_id, delegated=bool(run.callers), at=run.address
    )
    sessions.check_workspace(work, session.tenant, session.workspace)
    if not run.callers:  # A sub-agent uses its parent's workspace, whatever its own agent names.
        sessions.check_workspace_use(run.sender, agent, session.workspace)
    # The budget was checked when the message was accepted, so check it again only if the run has
    # waited behind another run or for over a second. A run that has already begun is not failed
    # here. It is suspended before its next model call.
    has_waited = session.last_event > run.after_event or work.now - run.created_at > 1
    if (
        run.checkpoint is None
        and has_waited
        and run.uses_model
        and (reason := budget.why_exhausted(work, budget.budgets(work, run.sender, agent)))
    ):
        raise OverLimit(reason)
    return agent


def _agent_chain(work: UnitOfWork, run: Run, agent: Agent) -> list[Agent]:
    """Return this agent, and the agents that delegated down to it."""
    callers = [work.tx.sessions.get(id=ref.session_id) for ref in run.callers]
    at = _chat_of(work, run)  # The first of them may be a chat's own agent.
    return [agent, *(sessions.agent(work, run.sender, s.agent_id, at=at) for s in callers if s)]


def _available_tools(work: UnitOfWork, run: Run, agents: list[Agent]) -> dict[str, Tool]:
    """Return the run's tools. A sub-agent gets only the tools that every agent above it has."""
    if run.graph in ("undo", "diff"):
        return {UNDO_TOOL: work.config.snapshots.undo_tool}
    withheld = {delegation.NAME} if len(run.callers) >= delegation.MAX_DEPTH else set()
    if run.web_search == "off":
        withheld.add(SEARCH_TOOL)
    if run.callers:  # A sub-agent does not know which chat its answer will reach.
        withheld |= PERSONAL_TOOLS
    served = work.config.tools.for_agents(work.tx, run.sender, agents)
    if agents[0].agent_type == AGENT_TYPE and not run.graph:
        check_may_code(agents)
        served["shell"] = choose(served, agents[0]).shell
    else:
        withheld |= {START_TOOL, OTHER_TOOL}
    return catalog.with_loader({name: served[name] for name in served if name not in withheld})


def _start(
    work: UnitOfWork,
    session: Session,
    run: Run,
    agents: list[Agent],
    graph: Graph[Any],
    tools: dict[str, Tool],
) -> Claim | None:
    """Mark the run as running and load its turn, unless it must be suspended instead."""
    if run.status == Status.PAUSE_REQUESTED:
        lifecycle.suspend(work, run)
        return None
    agent = agents[0]
    checkpoint = fresh = _first_checkpoint(graph, agent)
    # A run that is still marked as running has lost its worker in a crash.
    crashes = run.crashes + 1 if run.status == Status.RUNNING else run.crashes
    resuming = run if run.checkpoint else None
    if run.checkpoint:
        checkpoint, question = recovery.review(
            run.checkpoint, fresh, tools, crashes, runs_calls=graph.runs_calls
        )
        if question:
            task = Text("It is answering “{task}”.", task=clip(run.content, 200))
            question = replace(question, reason=sentences(question.reason, task))
            work.change(run, checkpoint=checkpoint, crashes=0)
            decisions.ask(work, run, question)
            return None
        if not checkpoint.node:  # The graph's version changed, so the run starts over.
            results.close_journal(work, run, checkpoint.journal)
            checkpoint = fresh
        processes.tell_model(work, run)
    else:
        checkpoint = _begin(work, run, fresh)
    session.run_version += 1
    work.change(run, checkpoint=checkpoint, crashes=crashes, node=work.node.id)
    work.move(run, Status.RUNNING, run_version=session.run_version)
    work.emit(run, "phase", {"phase": checkpoint.node})
    work.tx.after_commit(partial(work.node.dispatcher.set_current_run, session.id, run.id))
    work.save_entries()
    entries = ledger.recent(work.tx, session, resuming)
    delegates = delegation.available_agents(work, run.sender) if delegation.NAME in tools else ()
    uses_memory = not run.callers and agent.agent_type != "generation"
    facts = memory.facts_for_turn(work.tx, run.sender, run.address) if uses_memory else []
    session.exposure |= _exposure(work, run, session) | Exposure(private=bool(facts))
    return Claim(
        run=run,
        session=session,
        agent=agent,
        checkpoint=checkpoint,
        entries=entries,
        resumed=bool(resuming),
        tools=tools,
        delegates=delegates,
        facts=facts,
        agents=agents,
        chat=_chat_of(work, run),
        config_version=work.config.version,
    )


def _first_checkpoint(graph: Graph[Any], agent: Agent) -> Checkpoint:
    """Return the checkpoint that a run starts from, with the agent's current definition."""
    tools = agent.tools and sorted(agent.tools)
    behaviour = digest(agent.agent_type, agent.system_prompt, tools)
    return Checkpoint(graph.signature, behaviour, graph.start)


def _exposure(work: UnitOfWork, run: Run, session: Session) -> Exposure:
    """Return the exposure that the message adds.

    In a group that is open to anyone, every speaker counts as an outsider.
    """
    roster = work.people.rosters.get(run.sender.channel)
    public = session.owner is None and roster is not None and "*" in roster.allow
    return Exposure(outside=run.outside or public, private=bool(run.attachments))


def _begin(work: UnitOfWork, run: Run, fresh: Checkpoint) -> Checkpoint:
    """Start a new run: record its message, and return its first checkpoint."""
    work.emit(run, "run_started", {"messageId": run.message_id, "traceId": run.trace_id})
    if run.replaces:
        _branch(work, run)
        if checkpoint := retry.continue_earlier_attempt(work, run, fresh):
            return checkpoint
    processes.tell_model(work, run)
    if not own_files(run):  # With files, the worker records the message after unpacking them.
        work.record(run, Message("user", run.model_content, links=run.links))
    return fresh


def _branch(work: UnitOfWork, run: Run) -> None:
    """Branch the ledger just before the replaced turn. The later entries stay stored."""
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
