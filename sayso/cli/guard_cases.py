"""`sayso guard test`: checks a file of calls against the verdicts that it expects."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field

from sayso.config import loader
from sayso.config.fields import AnyCase, Count, Table, Text
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.values import DEFAULT_TENANT, FIRST_AGENT, OPERATOR, as_written
from sayso.wiring.guard_trial import Trial


class Case(Table):
    tool: Text
    arguments: dict[str, Any] = Field(default_factory=dict)
    expect: Annotated[Literal["allow", "ask", "deny"], AnyCase]
    quorum: Count | None = None
    approvers: list[Text] | None = None
    person: Text = OPERATOR.id
    agent: Text = str(FIRST_AGENT)
    tenant: Text = DEFAULT_TENANT
    chat: Text | None = None


class CaseFile(Table):
    call: list[Case] = Field(min_length=1)


def read(path: Path) -> list[Case]:
    """Raises `SettingsError` with the place of a mistake."""
    text = loader.read(path)
    with loader.explain_errors(str(path)):
        return CaseFile.model_validate(tomllib.loads(text)).call


def mismatches(trial: Trial, cases: list[Case]) -> Iterator[str]:
    for number, case in enumerate(cases, 1):
        if problem := _problem(trial, case):
            arguments = orjson.dumps(case.arguments).decode()
            yield reveal_hidden(f"call[{number}] {case.tool} {arguments}: {problem}")


def _problem(trial: Trial, case: Case) -> str | None:
    try:
        call = trial.typed_call(
            case.tool, case.arguments, case.person, case.agent, case.tenant, case.chat
        )
    except Refused as refusal:
        return str(refusal)
    verdict = call.judged_by(trial.rules)
    policy, why = verdict.policy, f"{verdict.reason}."
    if verdict.action != case.expect:
        return f"expected {case.expect}, but got {verdict.action}. {why}"
    if case.quorum not in (None, policy.quorum):
        return f"expected a quorum of {case.quorum}, but got {policy.quorum}. {why}"
    approvers = [as_written(name) for name in policy.approvers]
    if case.approvers is not None and set(case.approvers) != set(approvers):
        return f"expected other approvers than {', '.join(approvers) or 'the admins'}. {why}"
    return None
