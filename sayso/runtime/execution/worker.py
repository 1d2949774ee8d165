"""The worker of a lane, and the one driver that every graph runs on."""

import asyncio
import contextlib
import logging
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from sayso.runtime.core.errors import Refused, StoreUnavailable
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import Message, joined
from sayso.runtime.deps import Deps
from sayso.runtime.execution import delegation, graphs
from sayso.runtime.execution.claim import Parked, claim
from sayso.runtime.execution.graphs.graph import End, Graph, Wait
from sayso.runtime.execution.turn import Claim, Released, Turn
from sayso.runtime.ports.model import ModelError
from sayso.runtime.runs import decisions, lifecycle, results
from sayso.runtime.runs.run_files import ChannelMoved, own_files
from sayso.runtime.unit_of_work import UnitOfWork, insist, write

log = logging.getLogger(__name__)

current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)  # For log lines.
# Twice what a lawful iteration, and the longest plan, can need. Only a routing bug gets there.
VISITS_PER_ITERATION, VISITS_PER_PLAN = 12, 240


async def drive(graph: Graph[Any], state: object, turn: Turn) -> None:
    while turn.visits <= VISITS_PER_ITERATION * turn.agent.max_iterations + VISITS_PER_PLAN:
        following = await graph.nodes[turn.node](state, turn)
        if isinstance(following, Wait):
            turn.node, turn.visits = following.then.__name__, 0
            await turn.commit(partial(_wait, following))
            return
        if isinstance(following, End):
            if await turn.commit(partial(_end, graph, following)) != Status.RUNNING:
                return
            turn.node, turn.visits = graph.start, 0  # It was steered, and goes round again.
            turn.said = joined(turn.said, following.answer)
        else:
            log.debug("%s -> %s", turn.node, following.__name__)
            turn.enter(following.__name__)
    raise RuntimeError(f"the {graph.name} graph does not end")


def _wait(wait: Wait, work: UnitOfWork, run: Run, values: dict[str, Any]) -> None:
    if isinstance(wait.on, delegation.Delegation):
        delegation.start(work, run, wait.on, values)
    else:
        decisions.ask(work, run, wait.on, **values)


def _end(graph: Graph[Any], end: End, work: UnitOfWork, run: Run, values: dict[str, Any]) -> None:
    checkpoint = values.pop("checkpoint")
    if not run.steering:
        lifecycle.complete(work, run, end.answer, end.reason, thinking=end.thinking, **values)
        return
    # An instruction came while the answer was being written, so that is not the answer yet.
    work.record(run, Message("assistant", end.answer))
    values |= results.take_steering(work, run)
    work.emit(run, "phase", {"phase": graph.start})
    said = joined(checkpoint.said, end.answer)  # The model will take it as sent.
    checkpoint = replace(checkpoint, node=graph.start, said=said)
    work.move(run, Status.RUNNING, checkpoint=checkpoint, **values)


async def work_lane(deps: Deps, session_id: str) -> bool:
    """Do the session's next run until it ends or rests. Returns whether another waits."""
    current_run.set(None)
    await deps.tools.started()
    claimed, more = await insist(deps, lambda work: claim(work, session_id), order_key=session_id)
    if isinstance(claimed, Claim):
        current_run.set(claimed.run)
        with contextlib.suppress(Released):
            await _execute(deps, claimed)
    elif isinstance(claimed, Parked):
        if claimed.address and (channel_sender := deps.senders.get(claimed.address.channel)):
            channel_sender.when_caught_up(
                claimed.address, partial(deps.dispatcher.wake, session_id)
            )
        else:
            deps.dispatcher.wake_later(session_id, claimed.seconds)
    return more


async def _execute(deps: Deps, claimed: Claim) -> None:
    graph, run = graphs.of(claimed.run.graph or claimed.agent.agent_type), claimed.run
    state: object = None
    turn = Turn(deps, claimed, lambda: graph.state.dump_python(state, mode="json"))
    try:
        state = graph.state.validate_python(claimed.checkpoint.state)
        channel_sender = deps.senders.get(run.channel or "")
        if channel_sender and not run.schedule_id:  # A scheduled run may yet have nothing to say.
            channel_sender.follow(run, turn.draft)
        if (files := own_files(run)) and all(entry.run_id != run.id for entry in claimed.entries):
            await turn.record_with_files(run.model_content, files, run.links)
            await turn.checkpoint()
        await drive(graph, state, turn)
    except Released:
        raise
    except ChannelMoved:  # The next claim passes the run on to the channel's new node.
        deps.dispatcher.wake(run.session_id)
    except asyncio.CancelledError:
        if deps.dispatcher.draining:  # An orderly stop does not count as a crash.
            with contextlib.suppress(Released, StoreUnavailable):
                await write(
                    deps, lambda work: _put_back(work, turn.hold(work)), order_key=run.session_id
                )
        raise
    except Exception as error:
        if isinstance(error, ModelError | Refused):
            text = str(error)
        else:
            log.exception("The run failed")
            text = f"Sayso itself failed ({type(error).__name__}). See its log for run {run.id}."
        await turn.fail(text)
    finally:
        turn.draft.close()
        await turn.record_remaining_usage()


def _put_back(work: UnitOfWork, run: Run) -> None:
    if run.status == Status.RUNNING:
        work.move(run, Status.QUEUED)
