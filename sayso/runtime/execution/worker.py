"""The worker, which claims a session's next run and drives its graph until it ends or waits."""

import asyncio
import contextlib
import logging
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from sayso.runtime.core.errors import Refused, StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import Message, join_paragraphs
from sayso.runtime.core.workspaces import own_files
from sayso.runtime.execution import delegation, graphs
from sayso.runtime.execution.claim import Postponed, claim
from sayso.runtime.execution.graphs.graph import END, End, Graph, Wait
from sayso.runtime.execution.tool_calls import replay_approved
from sayso.runtime.execution.turn import ChannelMoved, Claim, Released, Services, Turn
from sayso.runtime.ports.model import ModelError
from sayso.runtime.runs import continuation, decisions, lifecycle, results
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)  # For log lines.
# The limits on graph nodes entered: twice what one iteration and the longest plan can need. Only a
# bug in a graph reaches them.
VISITS_PER_ITERATION, VISITS_PER_PLAN = 12, 240


async def do_next_run(services: Services, session_id: str) -> bool:
    """Execute the session's next run until it ends or waits. Returns whether another is queued."""
    current_run.set(None)
    node = services.node
    await services.config.tools.started()
    claimed, more = await services.transactions.write_with_retry(
        lambda work: claim(work, session_id), order_key=session_id
    )
    if isinstance(claimed, Claim):
        current_run.set(claimed.run)
        with contextlib.suppress(Released):
            await _execute(services, claimed)
    elif isinstance(claimed, Postponed):
        if claimed.address and (sender := node.senders.get(claimed.address.channel)):
            sender.when_caught_up(claimed.address, partial(node.dispatcher.wake, session_id))
        else:
            node.dispatcher.wake_later(session_id, claimed.seconds)
    return more


async def chat(graph: Graph[Any], state: object, turn: Turn) -> None:
    """Answer a run's message, from the start or from the run's last checkpoint."""
    run = turn.run
    if (files := own_files(run)) and all(entry.run_id != run.id for entry in turn.entries):
        await turn.record_with_files(run.model_content, files, run.links)
        await turn.checkpoint()
    await drive(graph, state, turn)


async def chat_with_replay(graph: Graph[Any], state: object, turn: Turn) -> None:
    """Run the calls that people have approved, exactly as stored, and then continue the graph.

    The model is not asked for the calls again. Each call is first checked against the current
    rules, so a rule that has become stricter asks again. The calls of an approved plan run in their
    steps.
    """
    await replay_approved(turn)
    await drive(graph, state, turn)


async def drive(graph: Graph[Any], state: object, turn: Turn) -> None:
    """Run graph nodes one after another, until one returns `Wait` or `End`."""
    while turn.visits <= VISITS_PER_ITERATION * turn.agent.max_iterations + VISITS_PER_PLAN:
        result = await graph.nodes[turn.graph_node](state, turn)
        target = result.then if isinstance(result, Wait) else result
        name = END if isinstance(target, End) else target.__name__
        if name not in graph.successors[turn.graph_node]:
            raise RuntimeError(
                f"The {graph.name} graph has no edge from {turn.graph_node} to {name}."
            )
        if isinstance(result, Wait):
            turn.graph_node, turn.visits = name, 0
            await turn.commit(partial(_suspend, result))
            return
        if isinstance(result, End):
            if await turn.commit(partial(_finish, graph, result)) != Status.RUNNING:
                return
            # The run was steered, so the graph starts again.
            turn.graph_node, turn.visits = graph.start, 0
            turn.unsent_text = join_paragraphs(turn.unsent_text, result.answer)
        else:
            log.debug("%s -> %s", turn.graph_node, name)
            turn.enter(name)
    raise RuntimeError(f"The {graph.name} graph does not end.")


async def _execute(services: Services, claimed: Claim) -> None:
    """Run the claimed turn. Any error ends the run with a message to its sender."""
    graph, run = graphs.of(claimed.run.graph or claimed.agent.agent_type), claimed.run
    state: object = None  # It is loaded inside the `try`, so that a damaged state fails the run.
    turn = Turn(services, claimed, lambda: graph.state.dump_python(state, mode="json"))
    try:
        state = graph.state.validate_python(claimed.checkpoint.state)
        sender = services.node.senders.get(run.channel or "")
        if sender and not run.schedule_id:  # A scheduled run may turn out to have nothing to say.
            sender.follow(run, turn.draft)
        steps = (*turn.journal.values(), *turn.permits)
        if graph.runs_calls and any(step.approved for step in steps):
            await chat_with_replay(graph, state, turn)
        else:
            await chat(graph, state, turn)
    except Released:
        raise
    except ChannelMoved:  # The next claim passes the run on to the channel's new node.
        services.node.dispatcher.wake(run.session_id)
    except asyncio.CancelledError:
        if services.node.dispatcher.draining:  # An orderly stop does not count as a crash.
            with contextlib.suppress(Released, StoreUnavailable):
                await services.transactions.write(
                    partial(_return_to_queue, turn), order_key=run.session_id
                )
        raise
    except Exception as error:
        if isinstance(error, ModelError | Refused):
            text = str(error)
        else:
            log.exception("The run failed")
            text = Text(
                "Sayso itself failed ({error}). See its log for run {run}.",
                error=type(error).__name__,
                run=run.id,
            )
        await turn.fail(text)
    finally:
        turn.draft.close()
        await turn.record_remaining_usage()


def _suspend(wait: Wait, work: UnitOfWork, run: Run) -> None:
    if isinstance(wait.on, delegation.Delegation):
        delegation.start(work, run, wait.on)
    else:
        decisions.ask(work, run, wait.on)


def _finish(graph: Graph[Any], end: End, work: UnitOfWork, run: Run) -> None:
    """Complete the run, or restart its graph if a steering instruction is waiting."""
    if not (run.steering and run.checkpoint):
        work.change(run, thinking=end.thinking)
        lifecycle.complete(work, run, end.answer, end.reason)
        continuation.offer(work, run)
        return
    # An instruction arrived while the answer was being written, so this answer is not final.
    work.record(run, Message("assistant", end.answer))
    results.take_steering(work, run)
    work.emit(run, "phase", {"phase": graph.start})
    unsent = join_paragraphs(
        run.checkpoint.said, end.answer
    )  # The model will assume that it was sent.
    work.move(
        run, Status.RUNNING, checkpoint=replace(run.checkpoint, node=graph.start, said=unsent)
    )


def _return_to_queue(turn: Turn, work: UnitOfWork) -> None:
    if (run := turn.lock_run(work)).status == Status.RUNNING:
        work.move(run, Status.QUEUED)
