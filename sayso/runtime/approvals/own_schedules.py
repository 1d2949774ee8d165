"""Applies the guard's rules to a schedule that a person makes or changes without the model."""

from sayso.runtime.approvals.guard import Asker, Guard
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent
from sayso.runtime.core.values import Address, Json, Person
from sayso.runtime.ports.tool import CallInfo
from sayso.runtime.tools.toolbox import Toolbox


def check(
    guard: Guard,
    tools: Toolbox,
    by: Person,
    agent: Agent,
    arguments: Json,
    typed_in: Address | None,
) -> None:
    """Raise `Forbidden` if a rule denies or asks. Otherwise a person needs nobody's approval."""
    if (tool := tools.get("schedule")) is None:
        return
    verdict = guard.judge(tool.spec, CallInfo(arguments), Asker(by, agent.id, agent.name, typed_in))
    if verdict.action == "deny":
        raise Forbidden(Text("Guard rule {number} forbids this schedule.", number=verdict.rule))
    if verdict.action == "ask" and verdict.rule:
        raise Forbidden(
            Text(
                "Guard rule {number} wants it approved. Ask the agent for it.", number=verdict.rule
            )
        )
