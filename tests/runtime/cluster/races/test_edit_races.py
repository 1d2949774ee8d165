"""An edit, and another transaction that decides or changes the same request."""

from functools import partial

import pytest

from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.execution import call_edits
from sayso.runtime.runs import control, decisions
from tests.support.races import ANN, BOB, both_orders, kinds


async def reviewed_edit(races, decision, by, fact):
    """The last step of an edit that has passed its checks."""
    request = await races.engine.open_for_edit(decision.id, by)
    question = await races.engine.review_edit(request, {"fact": fact})
    return partial(call_edits.store, request=request, question=question)


async def open_facts(races):
    return [d.call.arguments["fact"] for d in await races.find("decisions", status="pending")]


@both_orders
async def test_an_approval_never_runs_the_call_of_an_edit_that_it_races_with(races, swapped):
    _, decision = await races.request()
    edit = await reviewed_edit(races, decision, ANN, "Tea, edited.")
    approve = partial(decisions.decide, decision_id=decision.id, by=BOB, choice="approve")
    outcomes = await races.run(edit, approve, swapped=swapped)
    assert kinds(*outcomes) == ((Conflict, None) if swapped else (None, Conflict)) and races.waited
    await races.work_off()
    assert [fact.text for fact in await races.find("facts")] == ["Tea."] * swapped
    assert await open_facts(races) == ["Tea, edited."] * (not swapped)


async def test_the_first_of_two_edits_replaces_the_request(races):
    _, decision = await races.request()
    edits = [await reviewed_edit(races, decision, by, f"Tea, {by.name}.") for by in (ANN, BOB)]
    assert kinds(*await races.run(*edits)) == (None, Conflict)
    assert await open_facts(races) == ["Tea, ann."] and len(await races.audited("edit")) == 1


@both_orders
@pytest.mark.parametrize("ending", ["expiry", "stop"])
async def test_a_run_that_ends_during_an_edit_leaves_no_request_open(races, swapped, ending):
    run, decision = await races.request()
    edit = await reviewed_edit(races, decision, ANN, "Tea, edited.")

    def end(work):
        if ending == "stop":
            return control.cancel(work, run.session_id, OPERATOR)
        work.now = decision.expires_at + 1
        return decisions.expire(work, decision.id)

    outcome, _ = await races.run(edit, end, swapped=swapped)
    assert kinds(outcome) == ((Conflict,) if swapped else (None,))
    goes_on = ending == "expiry" and not swapped  # The new request has a time limit of its own.
    assert await open_facts(races) == ["Tea, edited."] * goes_on
    assert (await races.fresh("runs", run)).status == ("PAUSED" if goes_on else "CANCELLED")
