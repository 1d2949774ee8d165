"""Routes for runs, and for the decisions that they wait for."""

from typing import Annotated, Literal

from pydantic import Field

from sayso.runtime.core import views
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.records import DecisionStatus, Run, Scope
from sayso.runtime.core.values import Json
from sayso.runtime.queries import lookup
from sayso.runtime.runs import continuation, decisions, reruns
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web import schemas
from sayso.web.auth import Downstream, caller, downstream_token, read_as_caller
from sayso.web.http import Body, Envelope, engine, envelope
from sayso.web.pagination import Limit
from sayso.web.router import ANY_CASE, Routes

routes = Routes("runs", "/api/v1")

Before = Annotated[str | None, Field(description="The oldest `approvalId` that you have.")]


class Verdict(Body):
    reason: str | None = Field(None, max_length=decisions.MAX_REASON)
    grant: Scope | None = None


class Changes(Body):
    arguments: Json | None = Field(None, description="All of the new call's arguments.")
    fields: dict[str, str] | None = Field(
        None,
        description="In place of `arguments`: only those to change, each as a form would hold it.",
    )


class Reply(Body):
    answer: str = Field(max_length=20_000)


class Recovery(Body):
    action: Literal["retry", "done", "continue", "abandon"]


@routes.get("/runs/<run_id>")
async def get_run(run_id: str) -> Envelope[schemas.Run]:
    """Read a run."""
    return envelope(views.run(await read_as_caller(lookup.run, run_id)))


@routes.post("/runs/<run_id>/recover")
async def recover(
    run_id: str, body: Recovery, downstream: Downstream = None
) -> Envelope[schemas.Run]:
    """Choose how a blocked run continues."""
    by, action, token = caller(), body.action, await downstream_token(downstream)

    def job(work: UnitOfWork) -> Run:
        run, decision_id = lookup.blocked_run(work.tx, by, run_id)
        decisions.decide(work, decision_id, by, action, downstream_token=token)
        return work.lock_run(run.id, run.session_id)

    return envelope(views.run(await engine().vote(by, f"{action}:{run_id}", job)))


@routes.post("/runs/<run_id>/continue")
async def continue_run(run_id: str, downstream: Downstream = None) -> Envelope[schemas.Run]:
    """Continue a run that reached its limit of rounds. Returns the new run, once it is queued.

    Repeating the request returns the same new run.
    """
    by, token = caller(), await downstream_token(downstream)

    def job(work: UnitOfWork) -> Run:
        return continuation.continue_run(work, by, lookup.run(work.tx, by, run_id).id, token)

    return envelope(views.run(await engine().write(job)))


@routes.post("/runs/<run_id>/retry")
async def retry_run(run_id: str, downstream: Downstream = None) -> Envelope[schemas.Run]:
    """Send the message of a conversation's last run again. Returns the new run, once it is queued.

    An admin may retry someone else's run if it failed. The new run is then that person's too.
    Repeating the request returns the same new run.
    """
    by, token = caller(), await downstream_token(downstream)

    def job(work: UnitOfWork) -> Run:
        return reruns.rerun(work, by, lookup.run_and_session(work.tx, by, run_id)[0], token)

    return envelope(views.run(await engine().write(job)))


@routes.get("/approvals")
async def list_approvals(
    status: Annotated[Literal["any", DecisionStatus], ANY_CASE] = "any",
    before: Before = None,
    limit: Limit = lookup.MAX_LISTED,
) -> Envelope[list[schemas.Approval]]:
    """List the latest requests that the caller may see, oldest first."""
    by, wanted = caller(), None if status == "any" else status
    found = await engine().store.read(
        lambda tx: lookup.decisions(tx, by, wanted, before, limit), in_thread=True
    )
    return envelope([views.decision(decision) for decision in found])


@routes.post("/approvals/<approval_id>/<any(approve, deny):choice>")
async def approval(
    approval_id: str,
    choice: Literal["approve", "deny"],
    body: Verdict,
    downstream: Downstream = None,
) -> Envelope[schemas.Approval]:
    """Vote on a request. Approving a budget request extends the budget.

    A request that is already settled gives a 409. An `X-Downstream-Token` replaces the run's
    token if the voter is the person who asked, and is ignored otherwise.
    """
    reason, token = body.reason or "", await downstream_token(downstream)
    decided = await engine().decide(approval_id, caller(), choice, reason, body.grant, token)
    return envelope(views.decision(decided))


@routes.post("/approvals/<approval_id>/edit")
async def edit_call(approval_id: str, body: Changes) -> Envelope[schemas.Approval]:
    """Replace a request with one for the same tool with other arguments. Returns the new request.

    The old request becomes void, and the new one still needs approval. If the edit is refused, the
    old request stays as it was.
    """
    arguments, fields = body.arguments, body.fields
    if (arguments is None) == (fields is None):
        raise Invalid("Give either arguments or fields.", field="arguments")
    edited = await engine().edit(
        approval_id,
        caller(),
        lambda request: request.with_texts(fields or {}) if arguments is None else arguments,
    )
    return envelope(views.decision(edited))


@routes.post("/approvals/<approval_id>/answer")
async def answer_question(
    approval_id: str, body: Reply, downstream: Downstream = None
) -> Envelope[schemas.Approval]:
    """Answer the agent's question."""
    token = await downstream_token(downstream)
    decided = await engine().decide(approval_id, caller(), "answer", body.answer, None, token)
    return envelope(views.decision(decided))
