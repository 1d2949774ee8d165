"""`sayso guard replay`: finds the past calls that the rules in the settings would judge otherwise.

The audit log has each call, and the rules that were in force. Both sets of rules judge the same
description of the call, so a difference always comes from the rules.
"""

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import orjson

from sayso.config.schema import GuardRule
from sayso.runtime.approvals.guard import Asker, Guard, Verdict
from sayso.runtime.audit import chain, reports
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.records import AuditEntry, Session
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.values import Json, as_written, iso_time
from sayso.runtime.ports.snapshots import APPLY_TOOL, UNDO_TOOL
from sayso.runtime.ports.store import Above, Below, Tx
from sayso.wiring.guard import rule_from
from sayso.wiring.guard_trial import Trial, TrialCall

SHOWN_CHARACTERS = 200
_CALL_KINDS = ("request", "execution", "refusal")


@dataclass
class Replay:
    differences: Counter[tuple[str, str]] = field(default_factory=Counter)  # By change and call.
    judged: int = 0
    skipped: int = 0  # Their text was erased or cut, or their tool or session is gone.

    def lines(self) -> Iterator[str]:
        heading = None
        for (change, call), count in sorted(self.differences.items()):
            if change != heading:
                yield (heading := change)
            yield f"  {call}" + (f" ({count} times)" if count > 1 else "")
        different = self.differences.total()
        yield f"{different} of {self.judged} calls would now be judged differently."
        if self.skipped:
            yield f"{self.skipped} more could not be judged again."


def replay(tx: Tx, trial: Trial, since: float) -> Replay:
    result, seen, first = Replay(), set[tuple[str, str, str | None]](), _first_entry(tx, since)
    earlier = tx.audit.find(kind="policy", seq=Below(first), order="-seq", limit=1)
    then = _rules_in(earlier[0], trial) if earlier else Guard()
    for entry in reports.entries(tx, seq=Above(first - 1)):
        if entry.kind == "policy":
            then = _rules_in(entry, trial)
        facts = orjson.loads(entry.facts) if entry.kind in _CALL_KINDS else {}
        if "tool" not in facts or facts.get("about", "call") != "call":
            continue
        # A call that was asked about has several entries.
        if (key := (facts["run"], facts["call"], entry.text)) in seen:
            continue
        seen.add(key)
        if (call := _call(tx, trial, entry, facts["run"], facts["tool"])) is None:
            result.skipped += 1
            continue
        result.judged += 1
        before, now = call.judged_by(then), call.judged_by(trial.rules)
        if _outcome(before) != _outcome(now):
            change = f"Was {_outcome(before)}, now {_outcome(now)}. {now.reason}:"
            shown = f"{entry.actor} {call.spec.name} {entry.text}"[:SHOWN_CHARACTERS]
            result.differences[change, reveal_hidden(shown)] += 1
    return result


def _first_entry(tx: Tx, since: float) -> int:
    """Return the number of the first entry since this time. Entries are in the order of time."""
    last = chain.latest(tx)
    numbers = range(1, last.seq + 1 if last else 1)
    return 1 + bisect.bisect_left(
        numbers, iso_time(since), key=lambda seq: "".join(tx.audit.pluck("at", seq=seq))
    )


def _rules_in(entry: AuditEntry, trial: Trial) -> Guard:
    policy = orjson.loads(entry.facts)["settings"]
    stored = [GuardRule.model_construct(**_without_timing(r)) for r in policy.get("guard", [])]
    in_file = len(stored) - len(policy.get("console_rules", ()))
    rules = [
        rule_from(trial.settings, rule, "file" if index < in_file else "console")
        for index, rule in enumerate(stored)
    ]
    return Guard(rules, trial.tools)


def _without_timing(rule: Json) -> Json:
    return {key: value for key, value in rule.items() if key not in ("remind", "escalate")}


def _call(tx: Tx, trial: Trial, entry: AuditEntry, run_id: str, tool: str) -> TrialCall | None:
    run = tx.runs.get(id=run_id)
    session = run and tx.sessions.get(id=run.session_id)
    # The paths of an apply were in its snapshot, which is not kept.
    if not (run and session and entry.text) or tool in (APPLY_TOOL, UNDO_TOOL):
        return None
    root = tx.runs.get(id=run.root.run_id) or run

    def asker_in(each: Session) -> Asker:
        agent = tx.agents.get(id=each.agent_id)
        return Asker(run.sender, each.agent_id, agent.name if agent else "", root.address)

    above = [found for ref in run.callers if (found := tx.sessions.get(id=ref.session_id))]
    try:
        call = trial.call(tool, orjson.loads(entry.text), asker_in(session), session.workspace)
    except (Refused, ValueError):
        return None
    return replace(call, callers=tuple(map(asker_in, above)))


def _outcome(verdict: Verdict) -> str:
    if verdict.action != "ask":
        return verdict.action
    policy = verdict.policy
    who = (
        " and of ".join(", ".join(map(as_written, sorted(n))) for n in policy.lists) or "the admins"
    )
    return f"ask ({policy.quorum} of {who}{'' if policy.self_approval else ', not the asker'})"
