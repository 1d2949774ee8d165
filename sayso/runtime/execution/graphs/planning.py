"""Shared by the graphs that plan: making a plan, getting it approved, and doing its steps."""

from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from sayso.runtime.approvals import cards
from sayso.runtime.approvals.guard import Verdict
from sayso.runtime.core.i18n import sentences
from sayso.runtime.core.records import Outcome, Plan, PlanStep, Policy, Step
from sayso.runtime.core.values import Json, Message, ToolCall, new_id
from sayso.runtime.execution import permission, summaries
from sayso.runtime.execution.graphs.graph import Progress, observe
from sayso.runtime.execution.model_calls import ask_model
from sayso.runtime.execution.turn import Turn
from sayso.runtime.models.projection import clip
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.runs.decisions import Question
from sayso.runtime.tools.repair import repair_call

TOOL = "create_plan"
MIN_STEPS, MAX_STEPS, CALLS_PER_STEP = 2, 6, 5
MAX_RESULT = 8000
DECIDE = (
    f"If the request needs tools or several stages, call {TOOL} and write nothing else. "
    "Otherwise, answer it now."
)
MUST_PLAN = f"Call {TOOL} for this request, and write nothing else."
SUM_UP = "The work is over. Answer the request from the steps' results."


class Foreseen(BaseModel):
    tool: str
    arguments: Json


class Proposal(BaseModel):
    steps: list[
        Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]
    ]
    calls: list[Foreseen] = Field(default_factory=list, max_length=MAX_STEPS * CALLS_PER_STEP)


async def propose(
    turn: Turn, *, instruction: str | None = None, steps: range = range(MIN_STEPS, MAX_STEPS + 1)
) -> Proposal | str | None:
    """Ask the model for a plan. Returns a string if it answers directly instead.

    Returns None if it gives no valid plan in two attempts.
    """
    revising, spec = instruction is not None, _tool_spec(turn, steps)
    guidance = MUST_PLAN if turn.run.graph == "plan" and turn.plan is None else DECIDE
    for _ in range(2):
        message = await ask_model(
            turn, tools=[spec], guidance=guidance, instruction=instruction, stream=not revising
        )
        if message.content and not message.calls:
            return message.content
        try:
            return _parse(message, steps)
        except ValueError as problem:
            instruction = f"Your plan was not valid: {problem}. Call {TOOL} again."
    return None


def start_over(state: Progress, turn: Turn) -> None:
    """Abandon any unfinished plan. A graph restarts after steering or a change of version."""
    state.answer, state.results, turn.permits = "", 0, []
    state.failures.clear()
    while (plan := turn.plan) and {"pending", "running"} & {step.status for step in plan.steps}:
        index = next(
            n for n, step in enumerate(plan.steps) if step.status in ("pending", "running")
        )
        turn.set_plan(plan.with_step(index, status="failed", result="It was not done."))


async def adopt(turn: Turn, proposal: Proposal) -> bool:
    """Store the plan. Returns whether people must approve it first."""
    turn.draft.restart()
    turn.set_plan(Plan(new_id(), tuple(map(PlanStep, proposal.steps))))
    if not turn.agent.approve_plan:
        return False
    specs = {name: tool.spec for name, tool in turn.tools.items()}
    planned_calls = (
        repair_call(ToolCall(new_id(), c.tool, c.arguments), specs) for c in proposal.calls
    )
    steps = [turn.step_for(call) for call in planned_calls]
    questions = [
        q
        for q in _questions_for(turn, steps)
        if q.step and not (q.once or await permission.needs_own_card(turn, q.step))
    ]
    # A call that needs other approvers, or a card in another chat, gets its own decision later.
    policy = _strictest(questions)
    covered = [
        q
        for q in questions
        if policy.satisfies(q.policy) and q.policy.notify in (None, policy.notify)
    ]
    # These permit nothing until the plan is approved.
    turn.permits = [
        replace(q.step, pins=await permission.current_pins(turn, q.step)) for q in covered if q.step
    ]
    listed = [{"tool": p.call.tool, "arguments": p.call.arguments} for p in turn.permits]
    shown = {"steps": proposal.steps, "calls": listed}
    call = ToolCall(cards.PLAN_ID + new_id()[-20:], TOOL, shown)
    turn.record_calls(Message("assistant", calls=(call,)))
    return True


def approval_question(turn: Turn) -> Question | None:
    """Return the question that asks for the plan's approval, or None once it has been decided."""
    [step] = turn.journal.values()
    if step.approved or step.outcome:
        return None
    questions = _questions_for(turn, turn.permits)
    reasons = dict.fromkeys(question.reason for question in questions)
    promise = "Each call listed may then run once without asking. Any other guarded call asks."
    return Question("plan", sentences(*reasons, promise), _strictest(questions), step)


def apply_decision(state: Progress, turn: Turn) -> bool:
    """Apply the decision on the plan. Returns whether it was approved."""
    [step] = turn.journal.values()
    if step.approved:
        turn.permits = [replace(p, approved=step.approved, basis=step.basis) for p in turn.permits]
        text = "The plan is approved. Make the listed calls exactly as written, each in its step."
        turn.journal[step.call.id] = replace(step, outcome=Outcome(True, text))
    else:
        turn.permits = []
    observe(state, turn)
    state.iteration = 0
    return step.approved is not None


def begin_step(state: Progress, turn: Turn) -> bool:
    """Start the next pending step. Returns False if there is none."""
    plan = turn.plan
    if plan is None or (index := plan.first("pending")) is None:
        return False
    turn.set_plan(plan.with_step(index, status="running"))
    state.results = state.successes = 0
    state.failures.clear()
    listed = "\n".join(f"{n}. {step.description}" for n, step in enumerate(plan.steps, 1))
    instruction = (
        f"Do step {index + 1} only: {plan.steps[index].description}\nThen state its result."
    )
    turn.record(Message("user", f"[The plan]\n{listed}\n\n{instruction}"), "aside")
    return True


async def think(state: Progress, turn: Turn, *, limited: bool) -> str | None:
    """Ask the model what to do next. Returns its text, or None if it added calls to the journal.

    Inside a plan's step, the text is the step's result, and is not streamed to the person. If
    `limited`, at most `CALLS_PER_STEP` calls are run.
    """
    if state.iteration and await summaries.needs_room(turn):
        await summaries.summarize_calls(turn)
    stream = running_step(turn) is None
    left = CALLS_PER_STEP - state.results if limited else None
    if left is not None and left <= 0:
        no_more_calls = "No more tool calls are possible here. Say what was done and what was not."
        return (await ask_model(turn, tools=(), instruction=no_more_calls, stream=stream)).content
    message = await ask_model(turn, stream=stream)
    if not message.calls:
        return message.content
    turn.record_calls(message)
    for call in message.calls[left:] if left else ():
        turn.finish_call(call.id, Outcome(False, f"Not run: {CALLS_PER_STEP} calls is the limit."))
    return None


def summary_instruction(turn: Turn) -> str:
    """Return the final instruction.

    If asked for failures when there were none, small models invent one.
    """
    done = turn.plan and all(step.status == "completed" for step in turn.plan.steps)
    return SUM_UP if done else f"{SUM_UP} Say what was not done."


def running_step(turn: Turn) -> int | None:
    """Return the index of the plan's running step, if there is one."""
    return turn.plan.first("running") if turn.plan else None


def step_succeeded(state: Progress, result: str) -> bool:
    """Whether a step has a result and, if it made calls, at least one of them succeeded."""
    return bool(result) and not state.stuck and (state.successes > 0 or not state.results)


def end_step(state: Progress, turn: Turn, result: str) -> None:
    index = running_step(turn)
    assert turn.plan and index is not None
    status = "completed" if step_succeeded(state, result) else "failed"
    result = clip(turn.config.secrets.mask(result), MAX_RESULT) or "The model gave no result."
    turn.set_plan(turn.plan.with_step(index, status=status, result=result))
    turn.record(Message("assistant", result), "aside")


def _questions_for(turn: Turn, steps: list[Step]) -> list[Question]:
    """Return the questions that the guard would ask about these calls."""
    return [asked for step in steps if isinstance(asked := permission.check(turn, step), Question)]


def _strictest(questions: list[Question]) -> Policy:
    def rank(policy: Policy) -> tuple[object, ...]:
        return *Verdict("ask", "", policy).strictness, policy.notify is not None

    return max((question.policy for question in questions), key=rank, default=Policy())


def _parse(message: Message, allowed: range) -> Proposal:
    call = next((call for call in message.calls if call.tool == TOOL), None)
    if call is None:
        raise ValueError(f"the only tool that you have now is {TOOL}")
    if call.defect:
        raise ValueError(call.defect)
    try:
        proposal = Proposal.model_validate(call.arguments)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    if len(proposal.steps) not in allowed:
        raise ValueError(f"it needs {allowed[0]} to {allowed[-1]} steps")
    return proposal


def _tool_spec(turn: Turn, steps: range) -> ToolSpec:
    limits = {"minItems": steps[0], "maxItems": steps[-1]}
    fields: Json = {"steps": {"type": "array", "items": {"type": "string"}, **limits}}
    tools = ", ".join(
        f"{spec.name}({', '.join(spec.parameters.get('properties', ()))})"
        for spec in turn.offered_tools
    )
    description = (
        f"Plan the work in {steps[0]} to {steps[-1]} short steps. They can use: {tools or '-'}"
    )
    if turn.agent.approve_plan:
        call = {"tool": {"type": "string"}, "arguments": {"type": "object"}}
        fields["calls"] = {
            "type": "array",
            "description": "The calls that change something and whose exact arguments you know",
            "items": {"type": "object", "properties": call, "required": list(call)},
        }
    return ToolSpec(
        TOOL, description, {"type": "object", "properties": fields, "required": ["steps"]}
    )
