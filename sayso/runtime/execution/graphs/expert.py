"""The `domain_expert` graph, and `chatbot`, which is the same graph without planning.

It checks the agent's configuration, searches the web if the sender asked for that, and makes a
plan. For each step it then alternates between `reasoning` and `acting`. After a failed step,
`refining` may revise the remaining steps. `_EDGES` lists every transition.
"""

from dataclasses import dataclass

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Plan, PlanStep
from sayso.runtime.core.states import FinishReason
from sayso.runtime.core.values import Message, ToolCall, new_id
from sayso.runtime.execution.graphs import planning as planner
from sayso.runtime.execution.graphs.graph import (
    WRAP_UP,
    Edges,
    End,
    Graph,
    Next,
    Progress,
    Wait,
    act,
    answer,
)
from sayso.runtime.execution.model_calls import ask_model
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.tool import SEARCH_TOOL

MAX_REVISIONS = 2
REVISE = (
    f"That step failed. If other steps could still reach the goal, call {planner.TOOL} with those "
    "that remain. Otherwise answer: keep."
)
NO_SEARCH = "[A web search was asked for, but you have no search tool. Say so in your answer.]"


@dataclass
class State(Progress):
    fault: str | None = None  # A problem in the agent's configuration.
    search: bool = False
    plan_first: bool = False
    revisions: int = 0


async def load_config(state: State, turn: Turn) -> Next:
    toolbox = turn.config.tools
    missing = [f"the tool {n!r}" for n in toolbox.unmatched(turn.agent.tools or (), toolbox)]
    if turn.model and turn.model not in turn.config.models.by_name:
        missing.append(f"the model {turn.model!r}")
    if missing:
        state.fault = Text(
            "The agent {name} needs {missing}, which is not set up.",
            name=repr(turn.agent.name),
            missing=" and ".join(missing),
        )
        return task_end
    return intent_recognition


async def intent_recognition(state: State, turn: Turn) -> Next:
    """Decide whether to search and to plan, from the sender's choice and the agent's type.

    This makes no model call. The first model call can answer small talk at once, so small talk
    never needs a second call.
    """
    state.search = turn.run.web_search == "on" and not state.iteration
    state.plan_first = turn.agent.agent_type != "chatbot"
    planner.start_over(state, turn)
    return web_search_prefetch


async def web_search_prefetch(state: State, turn: Turn) -> Next:
    if state.search:
        state.search = False
        if SEARCH_TOOL in turn.tools:
            call = ToolCall(
                f"call_{new_id()[-20:]}", SEARCH_TOOL, {"query": turn.run.content[:400]}
            )
            turn.record_calls(Message("assistant", calls=(call,)))
        else:
            turn.record(Message("user", NO_SEARCH), "aside")
    waiting = await act(state, turn, web_search_prefetch) if turn.journal else None
    return waiting or planning


async def planning(state: State, turn: Turn) -> Next:
    proposal = await planner.propose(turn) if state.plan_first else None
    if isinstance(proposal, str):
        state.answer = proposal
        return task_end
    return plan_approval if proposal and await planner.adopt(turn, proposal) else init


async def plan_approval(state: State, turn: Turn) -> Next:
    if question := planner.approval_question(turn):
        return Wait(question, then=plan_approval)
    return init if planner.apply_decision(state, turn) else task_end


async def init(state: State, turn: Turn) -> Next:
    planner.begin_step(state, turn)  # Without a plan, the whole request is the only step.
    return reasoning


async def reasoning(state: State, turn: Turn) -> Next:
    if state.stuck:
        return refining
    if state.iteration >= turn.agent.max_iterations:
        state.reason = FinishReason.MAX_ITERATIONS_REACHED
        return task_end
    in_step = planner.running_step(turn) is not None
    if (text := await planner.think(state, turn, limited=in_step)) is None:
        return acting
    state.answer = text
    return refining


async def acting(state: State, turn: Turn) -> Next:
    return await act(state, turn, acting) or reasoning


async def refining(state: State, turn: Turn) -> Next:
    """Finish the step.

    If it failed, revise the remaining steps, unless people approved the plan.
    """
    if turn.plan is None or (index := planner.running_step(turn)) is None:
        state.reason = FinishReason.ERROR_FALLBACK if state.stuck else state.reason
        return task_end
    room, revised = planner.MAX_STEPS - index - 1, None
    may_revise = room and state.revisions < MAX_REVISIONS and not turn.agent.approve_plan
    if may_revise and not planner.step_succeeded(state, state.answer):
        revised = await planner.propose(turn, instruction=REVISE, steps=range(1, room + 1))
        state.revisions += 1
    planner.end_step(state, turn, state.answer)
    if isinstance(revised, planner.Proposal):
        steps = (*turn.plan.steps[: index + 1], *map(PlanStep, revised.steps))
        turn.set_plan(Plan(turn.plan.id, steps))
    elif state.stuck:
        state.reason = FinishReason.ERROR_FALLBACK
    state.answer = ""
    return checkpoint


async def checkpoint(state: State, turn: Turn) -> Next:
    await turn.checkpoint()
    more = turn.plan and turn.plan.first("pending") is not None
    return init if more and state.reason != FinishReason.ERROR_FALLBACK else task_end


async def task_end(state: State, turn: Turn) -> Next:
    if state.fault:
        raise Invalid(state.fault)
    if not state.answer and (turn.plan or state.iteration):
        cut_short = state.reason == FinishReason.MAX_ITERATIONS_REACHED
        instruction = WRAP_UP if cut_short else planner.summary_instruction(turn)
        state.answer = (await ask_model(turn, tools=(), instruction=instruction)).content
    return answer(state, turn)


_EDGES: Edges = {
    load_config: [intent_recognition, task_end],
    intent_recognition: [web_search_prefetch],
    web_search_prefetch: [web_search_prefetch, planning],
    planning: [plan_approval, init, task_end],
    plan_approval: [plan_approval, init, task_end],
    init: [reasoning],
    reasoning: [acting, refining, task_end],
    acting: [reasoning, acting],
    refining: [checkpoint, task_end],
    checkpoint: [init, task_end],
    task_end: [End],
}
DOMAIN_EXPERT = Graph(
    "domain_expert", 1, "Plans, works through the steps, and revises the plan", State, _EDGES
)
CHATBOT = Graph("chatbot", 1, "Converses, and uses tools without planning", State, _EDGES)
