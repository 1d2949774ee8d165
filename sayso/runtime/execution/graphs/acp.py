"""The `acp` graph: let a coding agent work on the message, and then offer to apply its changes."""

import contextlib
from dataclasses import dataclass

from sayso.runtime.core.call_words import shorten
from sayso.runtime.core.errors import Conflict, Forbidden
from sayso.runtime.core.i18n import Text, translate, use_language
from sayso.runtime.core.records import Agent, Outcome, Step
from sayso.runtime.core.states import FinishReason
from sayso.runtime.core.values import Json, Message, ToolCall, digest, join_paragraphs, new_id
from sayso.runtime.execution.graphs.graph import End, Graph, Next, Progress, Wait
from sayso.runtime.execution.tool_calls import run_calls
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.coding_agents import AGENT_TYPE, START_TOOL, UNBOUND_TOOLS, choose
from sayso.runtime.ports.snapshots import APPLY_CONFLICT, APPLY_TOOL, UPDATE_TOOL
from sayso.runtime.runs import results
from sayso.runtime.runs.decisions import Question
from sayso.runtime.tools.toolbox import is_named

SUMMARY_CHARACTERS = 600  # A longer answer is sent before the card, and not only quoted on it.


@dataclass
class State(Progress):
    start: Step | None = None  # The call that admitted the coding agent, with any approval.
    offered: str | None = None  # A digest of the changes that people were last asked to apply.


def check_may_code(agents: list[Agent]) -> None:
    """Refuse a coding agent if a list of tools seems to withhold something that it can do."""
    for agent in (agent for agent in agents if agent.tools is not None):
        needed = (START_TOOL, *UNBOUND_TOOLS)
        if missing := [tool for tool in needed if not is_named(tool, agent.tools or ())]:
            raise Forbidden(
                Text(
                    "A coding agent cannot be kept from reading, writing and running commands. "
                    "To use one, add these to the tools of the agent {name}: {tools}.",
                    name=agent.name,
                    tools=", ".join(missing),
                )
            )


async def coding(state: State, turn: Turn) -> Next:
    from sayso.runtime.execution.coding import calls, driver, start

    agent = choose(turn.tools, turn.agent)
    if isinstance(admitted := await start.admit(turn, agent.name, state.start), Question):
        return Wait(admitted, then=coding)
    state.start, state.reason = admitted, FinishReason.NORMAL
    turn.draft.restart()
    if isinstance(ending := await driver.run(turn, agent, state), Question):
        calls.send_text(turn)
        return Wait(ending, then=coding)
    if turn.journal:
        turn.warn(Text("The coding agent did not make the approved call, so it has not run."))
        turn.drop_calls()
    turn.draft.flush()
    silent = Text("The coding agent ended without an answer.")
    most = turn.config.limits.max_message_characters
    state.answer = shorten(turn.draft.text.strip(), most) or _translated(turn, silent)
    if ending == "limit":
        state.reason = FinishReason.MAX_ITERATIONS_REACHED
    elif ending.problem:
        turn.warn(ending.problem)
        state.reason = FinishReason.ERROR_FALLBACK
    elif await _has_new_work(state, turn):
        if len(state.answer) > SUMMARY_CHARACTERS:
            calls.send_text(turn)
        turn.draft.restart()
        _add_call(turn, APPLY_TOOL, {"summary": shorten(state.answer, SUMMARY_CHARACTERS)})
        return applying
    return answering


async def applying(state: State, turn: Turn) -> Next:
    """Ask to apply the changes. If that fails, the agent learns why, as any other agent would."""
    from sayso.runtime.execution.coding import prompts

    if waiting := await run_calls(turn):
        return Wait(waiting, then=applying)
    outcome = _take_outcome(turn)
    if outcome.text.startswith(APPLY_CONFLICT):
        _add_call(turn, UPDATE_TOOL, {})
        return updating
    prompts.tell(turn, f"About applying your changes to the real project: {outcome.text}")
    if not outcome.ok:
        state.iteration += 1
        return coding
    # A caller over HTTP reads only the final answer, so that is always whole.
    was_sent = turn.run.address and len(state.answer) > SUMMARY_CHARACTERS
    applied = _translated(turn, Text("The changes are applied to the real folder."))
    state.answer = join_paragraphs("" if was_sent else state.answer, applied)
    return answering


async def updating(state: State, turn: Turn) -> Next:
    """Merge the real folder's changes, because a coding agent cannot call `update_copy` itself."""
    from sayso.runtime.execution.coding import prompts

    if waiting := await run_calls(turn):
        return Wait(waiting, then=updating)
    outcome, state.iteration = _take_outcome(turn), state.iteration + 1
    if outcome.ok:
        state.offered = None
    conflict = "Your changes conflict with newer ones in the real project."
    prompts.tell(turn, f"{conflict} About merging those into your copy: {outcome.text}")
    return coding


async def answering(state: State, turn: Turn) -> Next:
    thinking = shorten(turn.draft.thinking, turn.config.limits.max_message_characters)
    return End(state.answer, state.reason, thinking)


async def _has_new_work(state: State, turn: Turn) -> bool:
    """Whether the run has changes to offer. A sub-agent's changes are its caller's to apply."""
    changed = turn.workspace.changed
    may_apply = turn.area.kind == "copy" and APPLY_TOOL in turn.tools and not turn.run.callers
    if not (may_apply and changed and changed.count):
        return False
    before, state.offered = state.offered, ""
    with contextlib.suppress(Conflict):  # The call that applies them names the cause.
        state.offered = digest(
            sorted((await turn.config.snapshots.all_changes(turn.area)).files.items())
        )
    return state.offered != before


def _add_call(turn: Turn, tool: str, arguments: Json) -> None:
    call = ToolCall(f"call_{new_id()[-20:]}", tool, arguments)
    turn.record_calls(Message("assistant", calls=(call,)))


def _take_outcome(turn: Turn) -> Outcome:
    [step] = turn.journal.values()
    turn.drop_calls()
    return step.outcome or results.NOT_RUN


def _translated(turn: Turn, text: Text) -> str:
    """Translate Sayso's own part of an answer, since an answer is sent as it is."""
    with use_language(turn.config.languages.get(turn.run.channel or "", "en")):
        return translate(text)


GRAPH = Graph(
    AGENT_TYPE,
    1,
    "Lets a coding agent such as Claude Code or Codex do the work, in the sandbox",
    State,
    {
        coding: [coding, applying, answering],
        applying: [applying, updating, coding, answering],
        updating: [updating, coding],
        answering: [End],
    },
    runs_calls=False,
)
