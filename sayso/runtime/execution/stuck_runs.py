"""Fails a run that no worker can take, so that its sender is told and its lane goes on."""

import contextlib
from functools import partial

import orjson

from sayso.runtime.approvals import cards
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.states import IN_LANE, WORKING, Status
from sayso.runtime.core.values import Address
from sayso.runtime.runs import lifecycle
from sayso.runtime.unit_of_work import Transactions, UnitOfWork


async def fail_first(transactions: Transactions, session_id: str, error: BaseException) -> None:
    """Fail the run at the head of a session's queue, after workers have repeatedly failed on it.

    This tells the sender, and lets later runs proceed. The stored run may itself be damaged, so
    each further attempt reads less of it.
    """

    def find_first(work: UnitOfWork) -> list[str]:
        run_ids = partial(work.tx.runs.pluck, "id", order="position", limit=1, session_id=session_id)
        return run_ids(status=WORKING) or run_ids(status=Status.QUEUED)

    def fail(work: UnitOfWork, **reset: object) -> None:
        if reset:
            work.tx.runs.update({"id": run_id}, **reset)
        run = work.run(run_id, session_id)
        if run.status in IN_LANE and not work.node.leaves_to_another(work.tx, run):
            lifecycle.fail(work, run, text)

    def mark_failed(work: UnitOfWork) -> None:
        ended = {"error": text, "checkpoint": None, "downstream_token": None}
        work.tx.runs.update({"id": run_id, "status": IN_LANE}, status=Status.FAILED, **ended)
        [stored] = work.tx.runs.pluck("address", id=run_id)
        with contextlib.suppress(ValueError, TypeError):
            with work.language_of(address := Address(**orjson.loads(stored))):
                reply = tr("⚠️ I could not answer that. {why}", why=cards.escape(translate(text)))
            work.post(address, reply, session_id=session_id)

    if not (found := await transactions.write_with_retry(find_first)):
        return
    [run_id] = found
    text = Text(
        "Sayso itself failed ({error}). See its log for run {run}.",
        error=type(error).__name__,
        run=run_id,
    )
    for job in (fail, partial(fail, checkpoint=None, plan=None, steering=(), reserved=None)):
        with contextlib.suppress(Exception):
            await transactions.write_with_retry(job)
            return
    await transactions.write_with_retry(mark_failed)
