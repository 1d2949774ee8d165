"""The `plan_execute` graph: answer directly, or make a plan, do its steps and summarise them."""

from sayso.runtime.core.states import FinishReason
from sayso.runtime.execution.graphs import planning
from sayso.runtime.execution.graphs.graph import End, Graph, Next, Progress, Wait, act, answer
from sayso.runtime.execution.model_calls import ask_model
from sayso.runtime.execution.turn import Turn


async def plan_generation(state: Progress, turn: Turn) -> Next:
    planning.start_over(state, turn)
    proposal = await planning.propose(turn)
    if not isinstance(proposal, planning.Proposal):
        state.answer = proposal or ""
        return direct_answer
    return plan_approval if await planning.adopt(turn, proposal) else _next_step(state, turn)


async def plan_approval(state: Progress, turn: Turn) -> Next:
    if question := planning.approval_question(turn):
        return Wait(question, then=plan_approval)
    return _next_step(state, turn) if planning.apply_decision(state, turn) else plan_summary


async def direct_answer(state: Progress, turn: Turn) -> Next:
    """Use the planner's own answer.

    If it gave neither that nor a valid plan, work as in one step.
    """
    if turn.journal:
        return await act(state, turn, direct_answer) or direct_answer
    if state.stuck:
        state.reason = FinishReason.ERROR_FALLBACK
    elif not state.answer:
        if (text := await planning.think(state, turn, limited=True)) is None:
            return direct_answer
        state.answer = text
    return answer(state, turn)


async def step_execution(state: Progress, turn: Turn) -> Next:
    if turn.journal:
        return await act(state, turn, step_execution) or step_execution
    if state.stuck:
        planning.end_step(state, turn, state.answer)
        state.answer, state.reason = "", FinishReason.ERROR_FALLBACK
        return plan_summary
    if (result := await planning.think(state, turn, limited=True)) is None:
        return step_execution
    planning.end_step(state, turn, result)
    return _next_step(state, turn)


async def plan_summary(state: Progress, turn: Turn) -> Next:
    if not state.answer:  # There is already an answer if the run was paused just as it ended.
        instruction = planning.summary_instruction(turn)
        state.answer = (await ask_model(turn, tools=(), instruction=instruction)).content
    return answer(state, turn)


def _next_step(state: Progress, turn: Turn) -> Next:
    return step_execution if planning.begin_step(state, turn) else plan_summary


GRAPH = Graph(
    "plan_execute",
    1,
    "Answers directly, or plans 2 to 6 steps and works through them",
    Progress,
    {
        plan_generation: [plan_approval, direct_answer, step_execution, plan_summary],
        plan_approval: [plan_approval, step_execution, plan_summary],
        direct_answer: [direct_answer, End],
        step_execution: [step_execution, plan_summary],
        plan_summary: [End],
    },
)
