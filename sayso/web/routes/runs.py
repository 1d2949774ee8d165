"""Runs, and the decisions that they wait for."""

from typing import Literal, get_args

from pydantic import Field
from quart import Blueprint, Response

from sayso.runtime import decisions, lookup, views
from sayso.runtime.errors import Conflict
from sayso.runtime.records import DecisionStatus, Run, Scope
from sayso.runtime.states import Status
from sayso.runtime.work import Work
from sayso.web.auth import caller
from sayso.web.http import Body, answer, body, engine, option

routes = Blueprint("runs", __name__, url_prefix="/api/v1")


class Verdict(Body):
    reason: str | None = Field(None, max_length=decisions.MAX_REASON)
    grant: Scope | None = None


class Answer(Body):
    answer: str = Field(max_length=20_000)


class Recovery(Body):
    action: Literal["retry", "done", "continue", "abandon"]


@routes.get("/runs/<run_id>")
async def get_run(run_id: str) -> Response:
    by = caller()
    return answer(views.run(await engine().read(lambda tx: lookup.run(tx, by, run_id))))


@routes.post("/runs/<run_id>/recover")
async def recover(run_id: str) -> Response:
    by, action = caller(), (await body(Recovery)).action

    def job(work: Work) -> Run:
        run = lookup.run(work.tx, by, run_id)
        # The blocked run may be a sub-agent's, which this one waits for.
        blocked = work.tx.decisions.count(id=run.decision_id, kind=("outcome", "change"))
        if not blocked or run.decision_id is None:
            raise Conflict(f"The run is {run.status}, not {Status.RECOVERY_BLOCKED}.")
        decisions.decide(work, run.decision_id, by, action)
        return work.run(run.id, run.session_id)

    return answer(views.run(await engine().vote(by, f"{action}:{run_id}", job)))


@routes.get("/approvals")
async def list_approvals() -> Response:
    by, status = caller(), option("status", "any", *get_args(DecisionStatus))
    wanted = None if status == "any" else status
    found = await engine().read(lambda tx: lookup.decisions(tx, by, wanted))
    return answer([views.decision(decision) for decision in found])


@routes.post("/approvals/<approval_id>/<any(approve, deny):choice>")
async def decide(approval_id: str, choice: Literal["approve", "deny"]) -> Response:
    given = await body(Verdict)
    decided = await engine().decide(approval_id, caller(), choice, given.reason or "", given.grant)
    return answer(views.decision(decided))


@routes.post("/approvals/<approval_id>/answer")
async def answer_question(approval_id: str) -> Response:
    text = (await body(Answer)).answer
    return answer(views.decision(await engine().decide(approval_id, caller(), "answer", text)))
