"""How tool calls and the rules in force are entered in the audit log."""

import orjson

from sayso.runtime.audit import chain
from sayso.runtime.core.records import Run, Step
from sayso.runtime.core.values import Json, digest
from sayso.runtime.unit_of_work import UnitOfWork


def call(work: UnitOfWork, run: Run, step: Step, kind: str, **more: object) -> None:
    """An entry that names a call, and holds its arguments as its sender's text."""
    shown = work.secrets.mask_call(step.call)
    facts: Json = {"run": run.id, "call": shown.id, "tool": shown.tool[:200]} | more
    facts |= {"basis": step.basis} if step.basis else {}
    work.audit(kind, run.sender, text=orjson.dumps(shown.arguments).decode(), **facts)


def policy(work: UnitOfWork, settings: Json) -> None:
    """At a start, if the settings that say who may do what are not those last entered."""
    chain.link_queued(work.tx)
    last, now = chain.latest(work.tx, kind="policy"), digest(settings)
    if last is None or orjson.loads(last.facts)["digest"] != now:
        work.audit("policy", chain.SAYSO, digest=now, settings=settings)


def ended(work: UnitOfWork, run: Run, step: Step, *, ok: bool, ran: bool) -> None:
    if step.attempts:
        work.audit("result", run.sender, run=run.id, call=step.call.id, ok=ok)
    elif ran:  # A quick read, which was done before its start could be stored.
        call(work, run, step, "execution", ok=ok)
    else:
        call(work, run, step, "refusal")
