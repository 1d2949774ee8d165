"""The guard: may this call run, must someone be asked, or is it forbidden? It fails closed."""

import fnmatch
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import orjson

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Policy
from sayso.runtime.core.values import Json, Person
from sayso.runtime.ports.tool import CallInfo, Tool, ToolSpec

Action = Literal["allow", "ask", "deny"]


def scope_key(kind: str, name: object) -> str:
    """A person's id is taken as it is, and other names in any letter case."""
    return f"{kind} {name if kind == 'person' else str(name).casefold()}"


@dataclass(frozen=True, slots=True)
class Asker:
    """For whom, and by which agent, a call is made."""

    person: Person
    agent_id: int
    agent_name: str

    @property
    def keys(self) -> frozenset[str]:
        person = self.person
        facts = [("person", person.id), ("channel", person.channel), ("tenant", person.tenant)]
        agent = [("agent", self.agent_id), ("agent", self.agent_name)]
        return frozenset(scope_key(*fact) for fact in (*facts, *agent))


@dataclass(frozen=True, slots=True)
class Rule:
    tool: str  # A glob.
    action: Action
    match: Mapping[str, str] = field(default_factory=dict)  # Argument -> glob over its whole value.
    policy: Policy = field(default_factory=Policy)
    scope: tuple[frozenset[str], ...] = ()  # Sets of `scope_key`s. An asker needs one of each.

    def covers(self, asker: frozenset[str]) -> bool:
        return not any(asker.isdisjoint(keys) for keys in self.scope)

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
    rule: int | None = None  # The number of the one that decides.

    @property
    def strictness(self) -> tuple[int, int, bool, bool]:
        policy = self.policy
        rank = ("allow", "ask", "deny").index(self.action)
        return rank, policy.quorum, not policy.self_approval, bool(policy.approvers)


def _text(value: object) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


Numbered = tuple[int, Rule]


class _Sieve:
    """One tool's rules, arranged so that a call is tried against few of them."""

    def __init__(self, rules: Sequence[Numbered]) -> None:
        self.rules = rules
        self._general: list[Numbered] = []
        self._by_scope: dict[str, list[Numbered]] = {}
        # Argument -> the longest stretch that a value must hold -> rules.
        self._by_text: dict[str, dict[str, list[Numbered]]] = {}
        for numbered in rules:
            rule = numbered[1]
            if rule.scope:
                for key in rule.scope[0]:
                    self._by_scope.setdefault(key, []).append(numbered)
            elif rule.match:
                name, pattern = next(iter(rule.match.items()))
                needle = max(re.split(r"[*?]", pattern.partition("[")[0]), key=len)
                self._by_text.setdefault(name, {}).setdefault(needle, []).append(numbered)
            else:
                self._general.append(numbered)

    def fitting(self, arguments: Json, asker: frozenset[str]) -> list[Numbered]:
        likely = self._general + [rule for key in asker for rule in self._by_scope.get(key, ())]
        for name in self._by_text.keys() & arguments.keys():
            needles, text = self._by_text[name], _text(arguments[name])
            likely += [
                rule for needle in filter(text.__contains__, needles) for rule in needles[needle]
            ]
        found = [(n, r) for n, r in likely if r.covers(asker) and r.fits(arguments)]
        return sorted(found, key=lambda numbered: numbered[0])


class Guard:
    def __init__(self, rules: Sequence[Rule] = (), tools: Mapping[str, Tool] | None = None) -> None:
        """Patterns are normalised by the `tools` that they are for."""
        self.rules, self._tools = list(enumerate(rules, 1)), tools or {}
        self.approvers = {who for rule in rules for who in rule.policy.approvers}
        self._sieves: dict[str, _Sieve] = {}

    def judge(
        self, tool: ToolSpec, reading: CallInfo, asker: Asker | None = None, *, late: bool = False
    ) -> Verdict:
        """The first rule that fits the whole call decides, unless something stricter applies."""
        sieve, keys = self._sieve(tool.name), asker.keys if asker else frozenset()
        whole = sieve.fitting(reading.arguments, keys)
        verdicts = [self._whole(whole, tool, reading)]
        for arguments in reading.inner:
            fitting = whole if arguments == reading.arguments else sieve.fitting(arguments, keys)
            # A rule without a pattern is about whole calls, and has had its turn.
            if fitting and fitting[0][1].match:
                verdicts.append(_verdict(*fitting[0]))
        if not reading.understood:
            why = "The command could not be parsed, so the strictest rule applies"
            verdicts += [
                Verdict(r.action, why, r.policy, n) for n, r in sieve.rules if r.covers(keys)
            ]
        if late and not tool.read_only:
            verdicts.append(Verdict("ask", "The message was over an hour old when it arrived"))
        return strictest(verdicts)

    def _sieve(self, name: str) -> _Sieve:
        if name not in self._sieves:
            own = [(n, rule) for n, rule in self.rules if fnmatch.fnmatchcase(name, rule.tool)]
            self._sieves[name] = _Sieve([(n, s) for n, r in own for s in self.spellings(name, r)])
        return self._sieves[name]

    def spellings(self, name: str, rule: Rule) -> list[Rule]:
        """The rule with its patterns normalised for this tool. It matches if any of these does."""
        if (tool := self._tools.get(name)) is None:
            return [rule]
        try:
            patterns = [tool.patterns(*item) for item in rule.match.items()]
        except ValueError:  # It is meant for another of the tools that its glob covers.
            return [rule]
        return [
            replace(rule, match=dict(zip(rule.match, spelling, strict=True)))
            for spelling in itertools.product(*patterns)
        ]

    @staticmethod
    def _whole(fitting: list[Numbered], tool: ToolSpec, reading: CallInfo) -> Verdict:
        for number, rule in fitting:
            wild = rule.match and not rule.spells_out(reading.arguments)
            if not (rule.action == "allow" and wild and reading.compound):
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
    if rule.action == "allow":
        reason = f"Guard rule {number} allows this call"
    elif rule.action == "deny":
        reason = f"Guard rule {number} forbids this call, and any way around it"
    else:  # Only this reason is shown to a person, on a card.
        reason = Text("Guard rule {number} asks about this call", number=number)
    return Verdict(rule.action, reason, rule.policy, number)
