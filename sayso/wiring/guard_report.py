"""Explains the guard's reasoning about one call."""

import fnmatch
from collections.abc import Iterator

import orjson

from sayso.config import Settings
from sayso.runtime.approvals.guard import Asker, Guard, Rule, Verdict, with_single_rights
from sayso.runtime.core.records import Names
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.values import GROUP, WEB, Json, as_written
from sayso.runtime.ports.coding_agents import ONLY_IF_IT_ASKS, UNBOUND_TOOLS
from sayso.runtime.ports.tool import CallInfo
from sayso.wiring.guard_trial import TrialCall

_ACTIONS = {"allow": "ALLOW: it runs", "ask": "ASK: it waits for approval", "deny": "DENY"}
MAX_MISSES = 20
_ONLY_A_PART = "matches only a part, and the strictest verdict on the whole and its parts decides"
_NO_MATCH = "no, its pattern does not match"


def explain(settings: Settings, rules: Guard, tried: TrialCall) -> Iterator[str]:
    """Yield the lines of the report."""
    name, call, asker = tried.spec.name, tried.info, tried.asker
    verdict, channel = tried.judged_by(rules), asker.person.channel
    yield f"{_ACTIONS[verdict.action]}. {verdict.reason}."
    if name in UNBOUND_TOOLS and verdict.action != "allow" and not call.rights:
        if tried.by_coding_agent:
            yield f"NOT ENFORCED: this holds only if the agent asks. {ONLY_IF_IT_ASKS}"
        elif settings.coding_agents:
            names = ", ".join(settings.coding_agents)
            yield f"No such verdict is enforced on a coding agent ({names}). Try it as that agent."
    yield from _policy(settings, verdict, channel, can_grant=call.applies is None)
    if call.contained:
        yield "The call is contained, provided that a checkpoint of the workspace can be taken."
    arguments = _json_text(call.arguments)
    yield f"\nFor {asker.person.id} and the agent {asker.agent_name}, the guard sees {arguments}"
    inner = [part for part in call.inner if part != call.arguments]
    yield from (f"  and inside it: {_json_text(part)}" for part in inner)
    tool_rules = [(n, rule) for n, rule in rules.rules if fnmatch.fnmatchcase(name, rule.tool)]
    misses = 0
    for number, rule in tool_rules:
        findings = [
            _finding(spelling, single, asker, decides=number == verdict.rule)
            for spelling in rules.spellings(name, rule)
            for single in with_single_rights(call)
        ]
        finding = next((text for text in findings if text != _NO_MATCH), _NO_MATCH)
        missed = finding.startswith("no")
        if missed:
            misses += 1
        if not missed or misses <= MAX_MISSES:
            pattern = f" {_json_text(dict(rule.match))}" if rule.match else ""
            pattern += f" with the words {' '.join(rule.words)}" if rule.words else ""
            source = f", {label} in the console" if (label := settings.console_name(number)) else ""
            yield f"  rule {number}{source} ({rule.action} {rule.tool}{pattern}): {finding}"
    if misses > MAX_MISSES:
        yield f"  and {misses - MAX_MISSES} more rules that do not match"


def _finding(rule: Rule, call: CallInfo, asker: Asker, *, decides: bool) -> str:
    """Say whether a rule matches the call, and why or why not."""
    if decides:
        return "DECIDES"
    for keys in rule.scope:
        if asker.keys.isdisjoint(keys):
            return f"no, it is only for {', '.join(sorted(keys))}"
    if rule.contained not in (None, call.contained):
        return f"no, the call is {'' if call.contained else 'not '}contained"
    if rule.fits(call.arguments):
        if rule.overlooks(call.rights):
            return f"no, it does not name the call's {' and '.join(call.rights)}"
        if rule.is_too_loose_for(call):
            if any(map(rule.fits, call.inner)) and (call.chain or rule.words):
                return _ONLY_A_PART
            return "no, a pattern cannot allow a command that writes a file or is not a plain chain"
        return "matches, but an earlier or a stricter rule decides"
    if any(rule.fits(part) for part in call.inner):
        return _ONLY_A_PART
    return _NO_MATCH


def _policy(
    settings: Settings, verdict: Verdict, channel: str, *, can_grant: bool
) -> Iterator[str]:
    """Yield the lines that say who must approve the call, if it needs approval."""
    if verdict.action != "ask":
        return
    policy = verdict.policy
    admins = "tokens of role approver or admin"
    if channel != WEB:
        admins = f"the admins of {channel}, and {admins}"
    self_vote = "The requester may vote" if policy.self_approval else "The requester may not vote"
    approvers = _people(policy.lists) or admins
    yield f"{policy.quorum} must approve, out of: {approvers}. {self_vote}."
    if later := policy.escalation:
        yield f"After {_duration(later.after)}, these may decide too: {_people(later.lists)}."
    for name, members in settings.groups.items():
        if GROUP + name in policy.names:
            yield f"{GROUP}{name} is {', '.join(members)}."
    if policy.remind:
        yield f"Those who have not voted are reminded after {_duration(policy.remind)}."
    if policy.notify:
        yield f"The card also goes to {policy.notify.channel}:{policy.notify.chat}."
    if policy.quorum == 1 and can_grant:
        yield "A grant for this exact call would let it run unasked: see `sayso grants list`."


def _people(lists: tuple[Names, ...]) -> str:
    return ", if also among ".join(", ".join(map(as_written, names)) for names in lists)


def _duration(seconds: float) -> str:
    return f"{seconds:g}s" if seconds % 60 else f"{seconds / 60:g}m"


def _json_text(arguments: Json) -> str:
    return reveal_hidden(orjson.dumps(arguments).decode())
