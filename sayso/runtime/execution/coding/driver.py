"""Runs a coding agent until its turn ends, or until the run has to wait.

No process waits for people. It is stopped, and a later one resumes the agent's session. A process
is also replaced when the agent must be told something, because the protocol has no way to give a
reason with a refusal, or to steer a turn.
"""

import asyncio
import contextlib
from collections import Counter
from functools import partial
from typing import Literal, assert_never

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Outcome, Plan
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import FULL_EXPOSURE, digest
from sayso.runtime.execution import instructions, request_log, writing
from sayso.runtime.execution.coding import prompts
from sayso.runtime.execution.coding.calls import Calls, send_text
from sayso.runtime.execution.graphs.graph import MAX_SAME_FAILURE, Progress
from sayso.runtime.execution.turn import Released, Turn
from sayso.runtime.models.router import Attempt
from sayso.runtime.ports import coding_process as port
from sayso.runtime.ports.coding_agents import START_TOOL, CodingAgent, CodingAgentFailed
from sayso.runtime.runs import progress
from sayso.runtime.runs.decisions import Question

FINISH_SECONDS = 30  # Before a process is stopped, its running calls get this long to finish.
# "again" means that the agent must be prompted with news, and "limit" that it has no rounds left.
Ending = port.TurnEnded | Question | Literal["again", "limit"]


async def run(
    turn: Turn, agent: CodingAgent, state: Progress
) -> port.TurnEnded | Question | Literal["limit"]:
    """Raises `CodingAgentFailed`, after the changes to the workspace have been recorded."""
    slots, refusals = turn.services.node.coding_agents, Counter[str]()
    turn.expose(FULL_EXPOSURE)
    turn.write_at_checkpoint(progress.show)
    if slots.is_full(turn.config.limits.max_coding_agents):
        turn.warn(Text("All coding agents are busy, so I wait for my turn."))
    await turn.prepare_for_model()
    async with slots.hold(lambda: turn.config.limits.max_coding_agents):
        await writing.take_snapshot(turn)  # What changed during the wait is not this run's work.
        async with writing.recording(turn, turn.tools[START_TOOL]):
            try:
                while (ending := await _Driver(turn, agent, state, refusals).run()) == "again":
                    send_text(turn)
                return ending
            except CodingAgentFailed as error:
                failure = error
    send_text(turn)
    raise failure


class _Driver:
    """Handles the events of one process."""

    def __init__(
        self, turn: Turn, agent: CodingAgent, state: Progress, refusals: Counter[str]
    ) -> None:
        self._turn, self._agent, self._state, self._refusals = turn, agent, state, refusals
        self._calls, self._uses = Calls(turn), list[port.ModelUse]()
        self._prompted_at = 0  # The last ledger entry that the agent has been given.
        self._shows_warnings = False

    async def run(self) -> Ending:
        self._calls.report_open_calls()
        await self._turn.prepare_for_model()
        try:
            async with self._agent.running(self._turn.tool_context, self._uses) as process:
                await self._prompt(process)
                while (ending := await self._handle(await process.next_event())) is None:
                    pass
                if not isinstance(ending, port.TurnEnded):
                    await self._let_calls_finish(process)
                return ending
        finally:
            self._calls.cut_short()
            self._count_usage()

    async def _prompt(self, process: port.AgentProcess) -> None:
        turn, earlier = self._turn, process.bookmark
        if await process.open_session(resume=prompts.is_current(earlier, turn)):
            assert earlier
            text = prompts.for_resumed_session(turn, earlier)
        else:
            text = prompts.for_new_session(turn, await instructions.for_run(turn))
            self._shows_warnings = True  # An agent may repeat a warning at each start.
        self._prompted_at = turn.entries[-1].seq
        process.prompt(text, port.Bookmark(self._prompted_at, turn.run.id))

    async def _handle(self, event: port.AgentEvent) -> Ending | None:
        self._count_usage()
        match event:
            case port.PermissionRequest():
                return await self._judge(event)
            case port.ModelRequest(allowed):
                if ending := await self._before_model_request():
                    return ending
                _allow(allowed)
            case port.TurnEnded():
                return "again" if prompts.has_news(self._turn, self._prompted_at) else event
            case _:
                await self._show(event)
                if self._turn.draft.length > (
                    most := self._turn.config.limits.max_message_characters
                ):
                    too_long = Text(
                        "The coding agent's answer is over {count} characters, so it was stopped.",
                        count=f"{most:,}",
                    )
                    return port.TurnEnded(too_long)
        return None

    async def _show(self, report: port.Report) -> None:
        turn = self._turn
        match report:
            case port.Said(text, starts_message):
                turn.draft.write(f"\n\n{text}" if starts_message and turn.draft.length else text)
                return
            case port.Thought(text):
                turn.draft.think(text)
                return
            case port.Warned(text):
                if self._shows_warnings:
                    turn.warn(Text("The coding agent warns: {text}", text=text))
                self._shows_warnings = False
            case port.Planned(steps):
                turn.set_plan(Plan(turn.run.id, steps))
            case port.CallRunning(call):
                self._calls.note_running(call)
            case port.CallEnded(call, outcome):
                self._calls.note_end(call, outcome)
            case _:
                assert_never(report)
        # A checkpoint would also check the budgets, and so could stop the agent during a call.
        if await turn.commit(lambda work, run: None) != Status.RUNNING:
            raise Released

    async def _judge(self, request: port.PermissionRequest) -> Ending | None:
        call = request.call
        if request.allowed.done():  # The agent has withdrawn it.
            return None
        verdict = await self._calls.judge(call)
        if not isinstance(verdict, Outcome):
            if verdict is None:
                _allow(request.allowed)
            return verdict
        prompts.tell(self._turn, prompts.about_result(call.tool, call.arguments, verdict))
        self._state.iteration += 1
        self._refusals[key := digest(call.tool, call.arguments)] += 1
        if self._refusals[key] >= MAX_SAME_FAILURE:
            return port.TurnEnded(Text("The coding agent kept asking for a call that is refused."))
        return "again" if self._state.iteration < self._turn.agent.max_iterations else "limit"

    async def _before_model_request(self) -> Ending | None:
        """Commit, which suspends the run if it is paused or a budget is used up."""
        turn, calls = self._turn, self._calls
        if calls.have_ended:
            self._state.iteration, calls.have_ended = self._state.iteration + 1, False
        if self._state.iteration > turn.agent.max_iterations:
            return "limit"
        turn.require_commit()
        await turn.prepare_for_model()
        return "again" if prompts.has_news(turn, self._prompted_at) else None

    async def _let_calls_finish(self, process: port.AgentProcess) -> None:
        with contextlib.suppress(TimeoutError, CodingAgentFailed):
            async with asyncio.timeout(FINISH_SECONDS):
                while self._calls.running:
                    if isinstance(event := await process.next_event(), port.TurnEnded):
                        return
                    if isinstance(event, port.CallEnded):
                        self._calls.note_end(event.call, event.outcome)

    def _count_usage(self) -> None:
        """Only the worker may change the turn, so the proxy leaves its figures in a list."""
        turn, model = self._turn, self._agent.model
        while self._uses:
            use = self._uses.pop(0)
            usage = turn.config.models.priced(model, use.usage)
            turn.count_usage(usage, is_context=False)
            attempt = Attempt(model, 0, use.started_at, use.ended_at, usage, error=use.error)
            turn.write_at_checkpoint(partial(request_log.record, recipe=None, attempt=attempt))


def _allow(allowed: asyncio.Future[bool]) -> None:
    """A request that is not allowed stays open, and is refused when its process is stopped."""
    if not allowed.done():  # The agent may have withdrawn it.
        allowed.set_result(True)
