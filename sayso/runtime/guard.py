"""The guard: may this call run, must someone be asked, or is it forbidden? It fails closed."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import orjson

from sayso.runtime.ports.tool import Reading, ToolSpec
from sayso.runtime.records import Policy
from sayso.runtime.values import Json

Action = Literal["allow", "ask", "deny"]


@dataclass(frozen=True, slots=True)
class Rule:
    tool: str  # A glob.
    action: Action
    match: Mapping[str, str] = field(default_factory=dict)  # Argument -> glob over its whole value.
    policy: Policy = field(default_factory=Policy)

    def fits(self, arguments: Json) -> bool:
        for name, pattern in self.match.items():
            if name not in arguments:
                return False
            text = _text(arguments[name])
            if text != pattern and not fnmatch.fnmatchcase(text, pattern):
                return False
        return True

    def spells_out(self, arguments: Json) -> bool:
        """Whether it names these very values, and no wildcard was needed."""
        return bool(self.match) and all(
            _text(arguments[name]) == pattern for name, pattern in self.match.items()
        )


@dataclass(frozen=True, slots=True)
class Verdict:
    action: Action
    reason: str
    policy: Policy = field(default_factory=Policy)

    @property
    def strictness(self) -> tuple[int, int, bool, bool]:
        policy = self.policy
        rank = ("allow", "ask", "deny").index(self.action)
        return rank, policy.quorum, not policy.self_approval, bool(policy.approvers)


def _text(value: object) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


class Guard:
    def __init__(self, rules: Sequence[Rule] = ()) -> None:
        self._rules = list(enumerate(rules, 1))
        self._by_tool: dict[str, list[tuple[int, Rule]]] = {}

    def judge(self, tool: ToolSpec, reading: Reading, *, late: bool = False) -> Verdict:
        """The first rule that fits the whole call decides, unless something stricter applies."""
        rules = self._rules_for(tool.name)
        verdicts = [self._whole(rules, tool, reading)]
        for arguments in reading.inner:
            first = next(((n, rule) for n, rule in rules if rule.fits(arguments)), None)
            # A rule without a pattern is about whole calls, and has had its turn.
            if first and first[1].match:
                verdicts.append(_verdict(*first))
        if not reading.understood:
            why = "The command could not be parsed, so the strictest rule applies"
            verdicts += [Verdict(rule.action, why, rule.policy) for _, rule in rules]
        if late and not tool.read_only:
            verdicts.append(Verdict("ask", "The message was over an hour old when it arrived"))
        return strictest(verdicts)

    def _rules_for(self, name: str) -> list[tuple[int, Rule]]:
        if name not in self._by_tool:
            self._by_tool[name] = [r for r in self._rules if fnmatch.fnmatchcase(name, r[1].tool)]
        return self._by_tool[name]

    @staticmethod
    def _whole(rules: list[tuple[int, Rule]], tool: ToolSpec, reading: Reading) -> Verdict:
        for number, rule in rules:
            if not rule.fits(reading.arguments):
                continue
            if rule.action == "allow" and not rule.spells_out(reading.arguments):
                if reading.compound and rule.match:
                    continue
                if reading.unconfined:
                    return Verdict("ask", f"Guard rule {number} would allow this only in a sandbox")
            return _verdict(number, rule)
        if tool.read_only if reading.harmless is None else reading.harmless:
            return Verdict("allow", "No rule matches, and it is harmless")
        return Verdict("ask", "No rule allows this call")


def strictest(verdicts: Sequence[Verdict]) -> Verdict:
    """One verdict that is at least as strict as each of these."""
    verdict = max(verdicts, key=lambda verdict: verdict.strictness)
    if verdict.action != "ask":
        return verdict
    return _meeting_all(verdict, [v.policy for v in verdicts if v.action == "ask"])


def _meeting_all(verdict: Verdict, policies: list[Policy]) -> Verdict:
    """Joining two commands must not let the approvers of one decide the other."""
    named = [policy.approvers for policy in policies if policy.approvers]
    common = tuple(who for who in named[0] if all(who in other for other in named)) if named else ()
    if named and len(common) < verdict.policy.quorum:
        return Verdict(
            "deny", "Its parts need different approvers, so each must be a call of its own"
        )
    own_vote = all(policy.self_approval for policy in policies)
    return replace(
        verdict, policy=replace(verdict.policy, approvers=common, self_approval=own_vote)
    )


def _verdict(number: int, rule: Rule) -> Verdict:
    verb = {"allow": "allows", "ask": "asks about", "deny": "forbids"}[rule.action]
    advice = ", and any way around it" * (rule.action == "deny")
    return Verdict(rule.action, f"Guard rule {number} {verb} this call{advice}", rule.policy)
