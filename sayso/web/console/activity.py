"""Console pages for approvals and runs."""

from functools import partial

import orjson

from sayso.runtime.approvals import voters
from sayso.runtime.approvals.edit_fields import hint_for
from sayso.runtime.core import clock
from sayso.runtime.core.states import ENDED, Status
from sayso.runtime.core.values import Json
from sayso.runtime.execution import call_edits, request_log
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import approvals as requests
from sayso.runtime.queries import listings, lookup, turns
from sayso.runtime.runs import reruns
from sayso.web.auth import caller, read_as_caller
from sayso.web.console import waterfall
from sayso.web.console.pages import FETCH_LIMIT, page, rows
from sayso.web.http import engine
from sayso.web.page import timeline

MAX_PENDING, MAX_DECIDED = 20, 15
MAX_SHOWN = 2**20  # The number of characters shown of each field of a model request.


@page("/approvals")
async def approvals(cursor: str = "", others: bool = False) -> Json:
    """List the requests. With `others`, page through those that wait for someone else."""
    viewer = caller()

    def read(tx: Tx) -> Json:
        pending = requests.for_viewer(tx, viewer, None if others else cursor, MAX_PENDING)
        for_others = requests.for_others(tx, viewer, cursor if others else None, MAX_PENDING)
        return {
            "pending": pending,
            "for_others": for_others,
            "only_others": others,
            "in_groups": voters.groups_for(tx, viewer, *pending.items, *for_others.items),
            "decided": requests.decided(tx, viewer, MAX_DECIDED),
        }

    return await engine().read_audit(read)


@page("/approvals/<approval_id>/edit")
async def edit_call(approval_id: str) -> Json:
    # Loading a page is no attempt at a vote, so a refusal here is not audited.
    request = await engine().write(partial(call_edits.load, decision_id=approval_id, by=caller()))
    return {"decision": request.decision, "fields": request.fields, "hint_for": hint_for}


@page("/runs")
async def runs(status: Status | None = None, cursor: str = "") -> Json:
    viewer, store = caller(), engine().store
    found = await store.read(
        lambda tx: listings.runs(tx, viewer, status, cursor, FETCH_LIMIT), in_thread=True
    )
    return {"runs": rows(found, lambda run: run.id)}


@page("/runs/<run_id>")
async def run(run_id: str) -> Json:
    viewer = caller()

    def read(tx: Tx) -> Json:
        run, session = lookup.run_and_session(tx, viewer, run_id)
        [turn] = turns.load(tx, [run], viewer)
        events, no_retry = turn.events, reruns.refusal(tx, viewer, run)
        end = events[-1].created_at if events and run.status in ENDED else clock.now()
        return {
            "run": run,
            "agent": lookup.session_agent(tx, session),
            "seconds": max(end - run.created_at, 0),
            "bars": waterfall.bars(turn, end),
            "call_state": timeline.call_state,
            "decisions": turn.decisions,
            "pending": [d for d in turn.decisions.values() if d.status == "pending"],
            "in_groups": turn.viewers_groups,
            "agent_id": session.agent_id,
            "no_retry": no_retry and no_retry.args[0],
            "children": listings.sub_agent_runs(tx, run, end),
        }

    return await engine().store.read(read, in_thread=True)


@page("/runs/<run_id>/calls/<int(max=2147483647):seq>", admins=True)
async def model_request(run_id: str, seq: int) -> Json:
    """Show a model call's request. It contains the system prompt, which only admins may read."""
    run, _ = await read_as_caller(lookup.run_and_session, run_id)
    body, exact = await request_log.request_sent(
        engine().store, engine().config.models, engine().config.workspaces, run, seq
    )
    mask = engine().config.secrets.mask
    fields = {
        name: mask(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode())
        for name, value in orjson.loads(body).items()
    }
    return {"run": run, "exact": exact, "size": len(body), "fields": fields, "most": MAX_SHOWN}
