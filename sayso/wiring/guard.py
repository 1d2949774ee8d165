"""The guard, from rules that are checked against the tools."""

import fnmatch
import logging
import re
from collections.abc import Iterable, Mapping

from sayso.config import Settings
from sayso.config.schema import GuardRule
from sayso.runtime.approvals.guard import Guard, Rule, scope_key
from sayso.runtime.core.records import Agent, Policy
from sayso.runtime.core.values import Address
from sayso.runtime.ports.tool import Tool
from sayso.wiring import mcp

log = logging.getLogger(__name__)

SCOPES = ("person", "agent", "channel", "tenant")  # The one that rules out most comes first.


class BadRule(Exception):
    """A guard rule that could never match, which whoever wrote it cannot have meant."""


def guard(settings: Settings, tools: Mapping[str, Tool]) -> Guard:
    for number, rule in enumerate(settings.guard, 1):
        if not _may_name(rule.tool, mcp.prefixes(settings)):
            _check_rule(number, rule, tools)
    rules = [Rule(r.tool, r.action, r.match, _policy(r), _scope(r)) for r in settings.guard]
    return Guard(rules, tools)


def warn_of_unknown_agents(settings: Settings, agents: Iterable[Agent]) -> None:
    """No more than a warning, since agents are made while the gateway runs."""
    known = {scope_key("agent", name) for agent in agents for name in (agent.id, agent.name)}
    for number, rule in enumerate(settings.guard, 1):
        for name in rule.agent or ():
            if scope_key("agent", name) not in known:
                text = "guard[%d].agent: there is no agent %r yet. Check its spelling."
                log.warning(text, number, name)


def _scope(rule: GuardRule) -> tuple[frozenset[str], ...]:
    given = {kind: getattr(rule, kind) for kind in SCOPES}
    return tuple(frozenset(scope_key(k, n) for n in names) for k, names in given.items() if names)


def _may_name(pattern: str, prefixes: list[str]) -> bool:
    """Whether it could match a tool of a server, which are not known until it has started."""
    literal = re.split(r"[*?\[]", pattern)[0]
    wild = literal != pattern
    return any(literal.startswith(p) or (wild and p.startswith(literal)) for p in prefixes)


def _check_rule(number: int, rule: GuardRule, tools: Mapping[str, Tool]) -> None:
    """A mistyped deny would forbid nothing. A mistyped allow is only useless."""
    covered = [tool.spec for name, tool in tools.items() if fnmatch.fnmatchcase(name, rule.tool)]
    arguments = {name for spec in covered for name in spec.parameters.get("properties", ())}
    if not covered:
        fault = f"tool: no tool matches {rule.tool!r}. The tools are: {', '.join(tools)}"
    elif unknown := rule.match.keys() - arguments:
        known = ", ".join(sorted(arguments)) or "none"
        fault = f"match: {rule.tool} has no argument {min(unknown)!r}. It has: {known}"
    elif not (fault := _unmatchable(rule, [tools[spec.name] for spec in covered])):
        return
    if rule.action != "allow":
        raise BadRule(f"guard[{number}].{fault}.")
    log.warning("guard[%d].%s.", number, fault)


def _unmatchable(rule: GuardRule, covered: list[Tool]) -> str:
    """Why one of its patterns can match no call of any tool that the rule covers, if so."""
    for name, pattern in rule.match.items():
        faults = []
        having = [tool for tool in covered if name in tool.spec.parameters.get("properties", ())]
        for tool in having:
            try:
                tool.patterns(name, pattern)
            except ValueError as error:
                faults.append(f"match.{name}: {pattern!r} can never match, because {error}")
        if len(faults) == len(having):
            return faults[0]
    return ""


def _policy(rule: GuardRule) -> Policy:
    notify = None
    if rule.notify:
        channel_name, _, chat = rule.notify.partition(":")
        notify = Address(channel_name, chat)
    return Policy(tuple(dict.fromkeys(rule.approvers)), rule.quorum, rule.self_approval, notify)
