"""The guard applies the operator's rules to a tool call, and returns `allow`, `ask` or `deny`.

If no rule matches, a harmless call is allowed and any other call needs approval. A rule that allows
only contained calls has the lowest rank: it decides only if no other rule matches. A call that asks
for more rights, such as a credential, is allowed only by a rule that names them.

The rules of the settings file come before those of the console. Each set also judges the call by
itself, and whatever it asks or denies holds. So the console can tighten a rule of the file, and can
never loosen one.
"""

import fnmatch
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import orjson

from sayso.runtime.approvals import joined_policies
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Policy
from sayso.runtime.core.values import ASKER, Address, Json, Person
from sayso.runtime.ports.snapshots import APPLY_TOOL
from sayso.runtime.ports.tool import CallInfo, Tool, ToolSpec

Action = Literal["allow", "ask", "deny"]
Source = Literal["file", "console"]
READ_TOOL, WRITE_TOOLS = "read_file", ("write_file", "edit_file")


def scope_key(kind: str, name: object) -> str:
    """Return the key by which a rule's scope matches. Only ids are case-sensitive."""
    return f"{kind} {name if kind in ('person', 'chat') else str(name).casefold()}"


@dataclass(frozen=True, slots=True)
class Asker:
    """The person for whom a call is made, and the agent that makes it."""

    person: Person
    agent_id: int
    agent_name: str
    chat: Address | None = None  # Where the person's own run answers.

    @property
    def keys(self) -> frozenset[str]:
        person = self.person
        facts = [("person", person.id), ("channel", person.channel), ("tenant", person.tenant)]
        agent = [("agent", self.agent_id), ("agent", self.agent_name)]
        facts += [("chat", f"{self.chat.channel}:{self.chat.chat}")] if self.chat else []
        return frozenset(scope_key(*fact) for fact in (*facts, *agent))


@dataclass(frozen=True, slots=True)
class Rule:
    """One rule from the `guard` settings."""

    tool: str  # A glob.
    action: Action
    # For each argument, a glob that must match its whole value.
    match: Mapping[str, str] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    # Sets of `scope_key` values. The asker must have one key from each set.
    scope: tuple[frozenset[str], ...] = ()
    contained: bool | None = None  # If set, it matches only calls that are, or are not, contained.
    # Globs for a command's program, and for words that it must have in any position.
    words: tuple[str, ...] = ()
    is_widened: bool = False  # Whether this is a wider spelling of a rule, for single commands.
    source: Source = "file"

    @property
    def allows_contained(self) -> bool:
        return self.action == "allow" and bool(self.contained)

    def covers(self, asker: frozenset[str]) -> bool:
        """Whether the rule's scope includes an asker with these keys."""
        return not any(asker.isdisjoint(keys) for keys in self.scope)

    def overlooks(self, rights: Collection[str]) -> bool:
        """Whether this is an allow rule that says nothing about one of these arguments."""
        return self.action == "allow" and not self.match.keys() >= set(rights)

    def fits(self, arguments: Json) -> bool:
        """Whether the rule's patterns match these arguments."""
        if self.words and not _has_words(_text(arguments.get("command", "")), self.words):
            return False
        for name, pattern in self.match.items():
            if name not in arguments:
                return False
            text, pattern = _text(arguments[name]), _text(pattern)
            if text != pattern and not fnmatch.fnmatchcase(text, pattern):
                return False
        return True

    def is_too_loose_for(self, call: CallInfo) -> bool:
        """Whether this rule fits a compound command only loosely, and so applies to its parts."""
        patterns = (item for item in self.match.items() if item[0] not in call.rights)
        uses_wildcard = any(
            _text(call.arguments[name]) != _text(pattern) for name, pattern in patterns
        )
        is_for_parts = bool(self.words) or self.is_widened
        return call.compound and (is_for_parts or (self.action == "allow" and uses_wildcard))


@dataclass(frozen=True, slots=True)
class Verdict:
    """The guard's answer for one call."""

    action: Action
    reason: str
    policy: Policy = field(default_factory=Policy)
    rule: int | None = None  # The number of the deciding rule, counted from 1.
    contained: bool = False  # Whether the call is allowed only because it is contained.
    is_explicit: bool = False  # Whether any rule asks, which no task's grant can override.
    asked_by: Source | None = None  # Whose rules ask. If those of both do, it is the file.

    @property
    def strictness(self) -> tuple[int, int, bool, bool]:
        policy = self.policy
        rank = ("allow", "ask", "deny").index(self.action)
        return rank, policy.quorum, not policy.self_approval, bool(policy.approvers)


def _text(value: object) -> str:
    """Return a value as rules see it. An accent matches however it is encoded."""
    text = value if isinstance(value, str) else orjson.dumps(value).decode()
    return unicodedata.normalize("NFC", text)


def _has_words(command: str, patterns: Sequence[str]) -> bool:
    program, *words = command.split() or [""]
    is_program = fnmatch.fnmatchcase(program, patterns[0])
    return is_program and all(fnmatch.filter(words, pattern) for pattern in patterns[1:])


NumberedRule = tuple[int, Rule]


class _RuleIndex:
    """One tool's rules, indexed so that each call is tested against only a few of them."""

    def __init__(self, rules: Sequence[NumberedRule]) -> None:
        self.rules = rules
        self._general: list[NumberedRule] = []
        self._by_scope: dict[str, list[NumberedRule]] = {}
        # Rules by argument, and then by the longest literal text that its value must contain.
        self._by_text: dict[str, dict[str, list[NumberedRule]]] = {}
        for numbered in rules:
            rule = numbered[1]
            if rule.scope:
                for key in rule.scope[0]:
                    self._by_scope.setdefault(key, []).append(numbered)
            elif rule.match:
                name, pattern = next(iter(rule.match.items()))
                needle = max(re.split(r"[*?]", _text(pattern).partition("[")[0]), key=len)
                self._by_text.setdefault(name, {}).setdefault(needle, []).append(numbered)
            else:
                self._general.append(numbered)

    def matching(
        self,
        arguments: Json,
        asker: frozenset[str],
        *,
        contained: bool = False,
        rights: Collection[str] = (),
    ) -> list[NumberedRule]:
        """Return the rules that match, in the order in which they decide."""
        candidates = self._general + [rule for key in asker for rule in self._by_scope.get(key, ())]
        for name in self._by_text.keys() & arguments.keys():
            needles, text = self._by_text[name], _text(arguments[name])
            candidates += [
                rule for needle in filter(text.__contains__, needles) for rule in needles[needle]
            ]
        found = [
            (number, rule)
            for number, rule in candidates
            if rule.contained in (None, contained)
            and rule.covers(asker)
            and rule.fits(arguments)
            and not rule.overlooks(rights)
        ]
        return sorted(found, key=lambda numbered: (numbered[1].allows_contained, numbered[0]))


class Guard:
    def __init__(
        self, rules: Sequence[Rule] = (), tools: Mapping[str, Tool] | None = None, first: int = 1
    ) -> None:
        """`tools` is used to normalise the rules' patterns. `first` is the first rule's number."""
        self._tools, self._first = {} if tools is None else tools, first
        self.set_rules(rules)

    def set_rules(self, rules: Sequence[Rule]) -> None:
        self.rules = list(enumerate(rules, self._first))
        self.approvers = {who for rule in rules for who in rule.policy.names}
        self._indexes: dict[str, _RuleIndex] = {}
        # A guard for the rules of each source, if there are rules from both.
        self._by_source: tuple[Guard, ...] = ()
        if 0 < (count := sum(rule.source == "file" for rule in rules)) < len(rules):
            of_file = Guard(rules[:count], self._tools)
            self._by_source = of_file, Guard(rules[count:], self._tools, count + 1)

    def judge(
        self,
        tool: ToolSpec,
        info: CallInfo,
        asker: Asker | None = None,
        *,
        late: bool = False,
        in_copy: bool = False,
    ) -> Verdict:
        """Judge a call. The first rule that matches the whole call decides, unless one is stricter.

        A stricter verdict can come from a command inside the call, from a command that could not be
        parsed, or from a message that arrived `late`. `in_copy` says that the call is made in a
        private copy, where a contained call needs no rule.
        """
        verdict = self._judge(tool, info, asker, late=late, in_copy=in_copy)
        if not self._by_source:
            return verdict
        alone = (each.judge(tool, info, asker, in_copy=in_copy) for each in self._by_source)
        return strictest([verdict, *filter(_restricts, alone)])

    def _judge(
        self, tool: ToolSpec, info: CallInfo, asker: Asker | None, *, late: bool, in_copy: bool
    ) -> Verdict:
        index, keys = self._index_for(tool.name), asker.keys if asker else frozenset()
        if info.applies is not None:
            return strictest(self._judge_apply(info.arguments, info.applies, keys))
        matching = partial(index.matching, asker=keys, contained=info.contained, rights=info.rights)
        parts = [self._judge(tool, part, asker, late=late, in_copy=in_copy) for part in info.chain]
        if parts and all(part.action == "allow" for part in parts):
            return strictest([*_judge_chain(info, matching), *parts])
        verdicts = []
        for call in with_single_rights(info):
            whole = matching(call.arguments)
            verdicts.append(self._judge_whole_call(whole, tool, call, in_copy=in_copy))
            for arguments in call.inner:
                found = whole if arguments == call.arguments else matching(arguments)
                # A rule without patterns applies only to whole calls, which were judged above.
                with_patterns = (n for n in _contenders(found) if n[1].match or n[1].words)
                if deciding := _strictest_rule(with_patterns):
                    verdicts.append(_verdict(*deciding))
        if not info.understood:
            why = "The command could not be parsed, so the strictest rule applies"
            verdicts += [
                replace(_verdict(number, rule), reason=why)
                for number, rule in index.rules
                if rule.covers(keys) and rule.contained in (None, info.contained)
            ]
        if late and not tool.read_only:
            verdicts.append(Verdict("ask", "The message was over an hour old when it arrived"))
        return strictest(verdicts)

    def judge_alone(
        self, tool: ToolSpec, info: CallInfo, asker: Asker, *, in_copy: bool = False
    ) -> list[Verdict]:
        """Judge a call only by the rules that fit it as closely as an `allow` rule must.

        A rule does not count if it matches only a command inside the call, or matches a compound
        command by a wildcard.
        """
        index, verdicts = self._index_for(tool.name), []
        for call in with_single_rights(info):
            found = index.matching(
                call.arguments, asker.keys, contained=info.contained, rights=info.rights
            )
            close = [n for n in found if not replace(n[1], action="allow").is_too_loose_for(call)]
            verdicts.append(self._judge_whole_call(close, tool, call, in_copy=in_copy))
        for each in self._by_source:
            verdicts += filter(_restricts, each.judge_alone(tool, info, asker, in_copy=in_copy))
        return verdicts

    def may_read(self, askers: Sequence[Asker], path: str) -> bool:
        """Whether `read_file` could read this path without asking."""
        if self._by_source:
            return all(each.may_read(askers, path) for each in self._by_source)
        index = self._index_for(READ_TOOL)
        found = (index.matching({"path": path}, asker.keys, contained=True) for asker in askers)
        return all(rules[0][1].action == "allow" for rules in found if rules)

    def _judge_apply(
        self, arguments: Json, paths: Sequence[str], asker: frozenset[str]
    ) -> list[Verdict]:
        """Judge changes to a real folder. They always ask, and each path is judged as a write."""
        own = self._index_for(APPLY_TOOL).matching(arguments, asker)[:1]
        verdicts = {number: _verdict(number, rule) for number, rule in own}
        for index in filter(lambda index: index.rules, map(self._index_for, WRITE_TOOLS)):
            for path in paths:
                for number, rule in index.matching({"path": path}, asker)[:1]:
                    verdicts.setdefault(number, _verdict(number, rule, path))
        policy = own[0][1].policy if own else Policy()
        why = Text("Changes to the real folder always need approval")
        always = Verdict("ask", why, policy, asked_by=verdicts[own[0][0]].asked_by if own else None)
        return [*verdicts.values(), always]

    def _index_for(self, name: str) -> _RuleIndex:
        if name not in self._indexes:
            own = [(n, rule) for n, rule in self.rules if fnmatch.fnmatchcase(name, rule.tool)]
            self._indexes[name] = _RuleIndex(
                [(n, s) for n, r in own for s in self.spellings(name, r)]
            )
        return self._indexes[name]

    def spellings(self, name: str, rule: Rule) -> list[Rule]:
        """Return the rule's normalised variants for this tool. It matches if any of them does."""
        if (tool := self._tools.get(name)) is None:
            return [rule]
        try:
            patterns = [tool.patterns(*item) for item in rule.match.items()]
        except ValueError:  # The pattern is meant for another tool that the rule's glob covers.
            return [rule]
        exact = list(itertools.product(*patterns))
        wider = [
            spelling
            for own in (exact if rule.action != "allow" else ())
            for spelling in itertools.product(*map(tool.wider_patterns, rule.match, own))
            if spelling not in exact
        ]
        return [
            replace(rule, match=dict(zip(rule.match, s, strict=True)), is_widened=s not in exact)
            for s in (*exact, *wider)
        ]

    @staticmethod
    def _judge_whole_call(
        matching: list[NumberedRule], tool: ToolSpec, info: CallInfo, *, in_copy: bool
    ) -> Verdict:
        """Judge the call as a whole.

        An `allow` rule with a wildcard never covers a compound command.
        """
        fitting = (numbered for numbered in matching if not numbered[1].is_too_loose_for(info))
        if found := _strictest_rule(_contenders(fitting)):
            number, rule = found
            return _limit_asker(_verdict(number, rule), rule, info)
        if tool.read_only if info.harmless is None else info.harmless:
            return Verdict("allow", "No rule matches, and it is harmless")
        if in_copy and info.contained:
            return Verdict("allow", "It is contained in a private copy", contained=True)
        return Verdict("ask", "No rule allows this call")


def _restricts(verdict: Verdict) -> bool:
    """Whether a rule asks about the call or denies it, as opposed to no rule allowing it."""
    return verdict.action == "deny" or verdict.is_explicit


def _contenders(matching: Iterable[NumberedRule]) -> Iterator[NumberedRule]:
    """Yield the first rule that matches as it was written, and the widened ones before it.

    A widened rule may match by accident, so it must never hide a stricter rule that comes later.
    """
    for numbered in matching:
        yield numbered
        if not numbered[1].is_widened:
            return


def _strictest_rule(rules: Iterable[NumberedRule]) -> NumberedRule | None:
    """Return the first of the strictest rules, or `None` if there is no rule."""
    return max(rules, key=lambda numbered: _verdict(*numbered).strictness, default=None)


def _judge_chain(info: CallInfo, matching: Callable[[Json], list[NumberedRule]]) -> list[Verdict]:
    """Judge a chain of allowed commands by the rules that match it, but none of its parts."""
    verdicts = []
    for call in with_single_rights(info):
        commands = (call.arguments | {"command": part.arguments["command"]} for part in info.chain)
        of_parts = {number for arguments in commands for number, _ in matching(arguments)}
        own = (n for n in matching(call.arguments) if not n[1].is_too_loose_for(call))
        verdicts += [_verdict(number, rule) for number, rule in own if number not in of_parts][:1]
    return [*verdicts, Verdict("allow", "Every command in it is allowed, and it writes no file")]


def with_single_rights(info: CallInfo) -> list[CallInfo]:
    """Repeat a call for each combination of its rights, so that rules match one name at a time."""
    if not info.rights:
        return [info]
    choices = itertools.product(*(info.arguments[name] for name in info.rights))
    return [
        replace(info, arguments=info.arguments | one, inner=tuple(i | one for i in info.inner))
        for one in (dict(zip(info.rights, choice, strict=True)) for choice in choices)
    ]


def strictest(verdicts: Sequence[Verdict]) -> Verdict:
    """Combine verdicts into one that is at least as strict as each of them."""
    verdict = max(verdicts, key=lambda verdict: verdict.strictness)
    if verdict.action != "ask":
        return replace(verdict, contained=any(v.contained for v in verdicts))
    sources = {v.asked_by for v in verdicts}
    if sources >= {"file", "console"}:
        verdicts = _within_files_policies(verdicts)
        verdict = max(verdicts, key=lambda verdict: verdict.strictness)
    verdict = replace(
        verdict,
        is_explicit=any(v.is_explicit for v in verdicts),
        asked_by="file" if "file" in sources else "console" if "console" in sources else None,
    )
    return _combine_policies(verdict, [v.policy for v in verdicts if v.action == "ask"])


def _within_files_policies(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Keep the console's rules from letting anyone decide whom the file's rules do not let."""
    of_file = [v.policy for v in verdicts if v.asked_by == "file"]
    return [
        replace(v, policy=joined_policies.only_narrowing(v.policy, of_file))
        if v.asked_by == "console"
        else v
        for v in verdicts
    ]


def _combine_policies(verdict: Verdict, policies: list[Policy]) -> Verdict:
    """Require approvers who are named in every policy. If they are below the quorum, deny the call.

    Otherwise, joining two commands would let the approvers of one decide the other.
    """
    if (policy := joined_policies.join([verdict.policy, *policies])) is None:
        return Verdict(
            "deny", "Its parts need different approvers, so each must be a call of its own"
        )
    return replace(verdict, policy=policy)


def _limit_asker(verdict: Verdict, rule: Rule, call: CallInfo) -> Verdict:
    """Let the asker confirm only a call that the same rule could have allowed outright."""
    if ASKER not in rule.policy.approvers:
        return verdict
    as_allow = replace(rule, action="allow")
    if as_allow.is_too_loose_for(call) or as_allow.overlooks(call.rights):
        return replace(verdict, policy=joined_policies.without_asker(verdict.policy))
    return verdict


def _verdict(number: int, rule: Rule, path: str | None = None) -> Verdict:
    """Return a rule's verdict on a call or, with `path`, on one of the files that it changes."""
    if rule.action == "allow":
        reason = f"Guard rule {number} allows this call"
    elif rule.action == "deny":
        what = f"changing {path}" if path else "this call"
        reason = f"Guard rule {number} forbids {what}, and any way around it"
    elif path:  # Only the reasons for asking are shown to a person, on a card.
        reason = Text("Guard rule {number} asks about {path}", number=number, path=path)
    else:
        reason = Text("Guard rule {number} asks about this call", number=number)
    is_explicit = rule.action == "ask"
    asked_by = rule.source if is_explicit else None
    return Verdict(
        rule.action, reason, rule.policy, number, rule.allows_contained, is_explicit, asked_by
    )
