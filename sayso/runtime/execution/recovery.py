"""Before a run goes on from a checkpoint: is there anything that only a person can settle?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sayso.runtime.core.i18n import Text, as_text, sentences
from sayso.runtime.core.records import Agent, Checkpoint, Policy, Step
from sayso.runtime.core.values import digest
from sayso.runtime.execution.graphs.graph import Graph
from sayso.runtime.ports.tool import Tool
from sayso.runtime.runs.decisions import Question

MAX_CRASHES = 3


def fresh(graph: Graph[Any], agent: Agent) -> Checkpoint:
    tools = agent.tools and sorted(agent.tools)
    behaviour = digest(agent.agent_type, agent.system_prompt, tools)
    return Checkpoint(graph.signature, behaviour, graph.start)


def review(
    checkpoint: Checkpoint, fresh: Checkpoint, tools: Mapping[str, Tool], crashes: int
) -> tuple[Checkpoint, Question | None]:
    """Check whether a run can safely resume from its checkpoint.

    Returns the checkpoint to store, and the question that a person must answer first, if any. The
    returned checkpoint records the current definitions, so each change is asked about only once.
    """
    reasons: list[str] = []
    if crashes >= MAX_CRASHES:
        reasons.append(
            Text("The gateway has stopped {count} times at this point of the run.", count=crashes)
        )
    if checkpoint.behaviour != fresh.behaviour:
        reasons.append("The agent's type, prompt or tools have changed since this run began.")
    elif checkpoint.graph != fresh.graph:
        reasons.append("This run began under another version of the agent's graph.")
    journal, interrupted = [], None
    for step in checkpoint.journal:
        tool = tools.get(step.call.tool)
        definition = tool.identity if tool else None
        changed = step.definition != definition
        if step.outcome is None and step.attempts and (changed or not _is_repeatable(tool)):
            interrupted = interrupted or step
        if step.outcome is None and changed:
            how = "has changed" if tool else "has gone missing"
            reasons.append(
                Text(
                    "The tool {tool} {change} since the call was made.",
                    tool=step.call.tool,
                    change=as_text(how),
                )
            )
            step = replace(step, definition=definition, approved=None, basis=None)
        journal.append(step)
    updated = replace(checkpoint, behaviour=fresh.behaviour, journal=tuple(journal))
    if checkpoint.graph != fresh.graph:
        updated = replace(updated, graph=fresh.graph, node="", state={})  # The graph starts over.
    if interrupted:
        return updated, _outcome_question(interrupted, reasons)
    return updated, Question("change", sentences(*reasons), Policy()) if reasons else None


def _is_repeatable(tool: Tool | None) -> bool:
    return tool is not None and tool.spec.repeatable


def _outcome_question(step: Step, reasons: list[str]) -> Question:
    reason = "The gateway stopped while this call ran, so it may have done all, part or none of it."
    return Question("outcome", sentences(reason, *reasons), step.approved or Policy(), step)
