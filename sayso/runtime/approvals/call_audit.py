"""Writes the audit entries for tool calls, and for the guard's settings."""

import orjson

from sayso.runtime.audit import chain
from sayso.runtime.core.records import Outcome, Run, Step
from sayso.runtime.core.values import Json, digest
from sayso.runtime.unit_of_work import UnitOfWork


def record_call(work: UnitOfWork, run: Run, step: Step, kind: str, **more: object) -> None:
    """Audit a call. Its arguments are stored as the sender's text, so they can be erased."""
    shown = work.secrets.mask_call(step.call)
    facts: Json = {"run": run.id, "call": shown.id, "tool": shown.tool[:200]} | more
    facts |= {"basis": step.basis} if step.basis else {}
    work.audit(kind, run.sender, text=orjson.dumps(shown.arguments).decode(), **facts)


def record_policy(work: UnitOfWork, settings: Json) -> None:
    """Audit the access settings if they differ from the last audited ones."""
    chain.link_queued(work.tx)
    last, now = chain.latest(work.tx, kind="policy"), digest(settings)
    if last is None or orjson.loads(last.facts)["digest"] != now:
        work.audit("policy", chain.SAYSO, digest=now, settings=settings)


def record_result(work: UnitOfWork, run: Run, step: Step, outcome: Outcome, *, ran: bool) -> None:
    """Audit how a call ended: with a result, or refused before it started."""
    status: Json = {} if outcome.ok else {"status": outcome.status}
    if step.attempts:
        work.audit("result", run.sender, run=run.id, call=step.call.id, ok=outcome.ok, **status)
    elif ran:  # A quick read, which finished before its start was stored.
        record_call(work, run, step, "execution", ok=outcome.ok, **status)
    else:
        record_call(work, run, step, "refusal", **status)
