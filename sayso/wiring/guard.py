"""Build the guard, and check the tools and agents that the settings name."""

import fnmatch
import logging
import re
from collections.abc import Iterable, Mapping

from sayso.config import Settings
from sayso.config.schema import GuardRule
from sayso.runtime.admin.agents import AgentReference
from sayso.runtime.approvals.guard import READ_TOOL, Guard, Rule, Source, scope_key
from sayso.runtime.core.records import Agent, Escalation, Policy
from sayso.runtime.core.values import DEFAULT_TENANT, FIRST_AGENT, Address
from sayso.runtime.ports.snapshots import APPLY_TOOL
from sayso.runtime.ports.tool import Tool
from sayso.wiring import mcp, people

log = logging.getLogger(__name__)

SCOPES = ("person", "chat", "agent", "channel", "tenant")  # The most selective scope comes first.


class BadRule(Exception):
    """A guard rule can never match, so it must be a mistake."""


def guard(settings: Settings, tools: Mapping[str, Tool]) -> Guard:
    return Guard(checked_rules(settings, tools), tools)


def checked_rules(settings: Settings, tools: Mapping[str, Tool]) -> list[Rule]:
    """Refuse a deny or ask rule of the file that can never match, as it would protect nothing.

    Any other such rule gets a warning. One from the console was checked when it was saved.
    """
    rules = []
    for number, rule in enumerate(settings.guard, 1):
        is_in_file = number <= settings.rules_in_file
        rules.append(rule_from(settings, rule, "file" if is_in_file else "console"))
        if problem := why_unmatchable(settings, rule, tools):
            if is_in_file and rule.action != "allow":
                raise BadRule(f"guard[{number}].{problem}.")
            log.warning("guard[%d].%s.", number, problem)
        if (rule.tool, rule.action) == (APPLY_TOOL, "allow"):
            log.warning("guard[%d]: %s always asks, so no rule can allow it.", number, APPLY_TOOL)
    return rules


def rule_from(settings: Settings, rule: GuardRule, source: Source) -> Rule:
    words = tuple((rule.words or "").split())
    return Rule(
        rule.tool,
        rule.action,
        rule.match,
        _policy(settings, rule),
        _scope(rule),
        rule.contained,
        words,
        source=source,
    )


def reading_depends_on_path(settings: Settings) -> bool:
    """Whether the rules might let `read_file` read one file of a workspace, but not another."""
    return any(rule.match and fnmatch.fnmatchcase(READ_TOOL, rule.tool) for rule in settings.guard)


def agent_references(settings: Settings) -> list[AgentReference]:
    """Every agent that a guard rule, a channel, a knowledge folder or a credential names."""
    references = [
        AgentReference(f"guard[{number}].agent", agent, tuple(rule.tenant or ()), any_case=True)
        for number, rule in enumerate(settings.guard, 1)
        for agent in rule.agent or ()
    ]
    for name, channel in settings.channels.items():
        for key, agents in (("agent", channel.offered_agents[:1]), ("agents", channel.agents)):
            setting = f"channels.{name}.{key}"
            references += [AgentReference(setting, agent, (DEFAULT_TENANT,)) for agent in agents]
        references += [
            AgentReference(f"channels.{name}.chats.{chat_id}.agent", chat.agent, (DEFAULT_TENANT,))
            for chat_id, chat in channel.chats.items()
            if chat.agent
        ]
    for name, folder in settings.knowledge.folders.items():
        setting, agent_name = f"knowledge.folders.{name}.agent", folder.agent or FIRST_AGENT
        references.append(AgentReference(setting, agent_name, (folder.tenant,), any_case=True))
    for name, credential in settings.credentials.items():
        setting, tenants = f"credentials.{name}.agents", tuple(credential.tenants)
        agents = credential.agents or ()
        references += [AgentReference(setting, agent, tenants, any_case=True) for agent in agents]
    for name, table in settings.coding_agents.items():
        setting, tenants = f"coding_agents.{name}.agents", tuple(table.tenants)
        agents = table.agents or ()
        references += [AgentReference(setting, agent, tenants, any_case=True) for agent in agents]
    return references


def warn_of_unknown_agents(settings: Settings, agents: Iterable[Agent]) -> None:
    """Warn of rules and credentials that name an unknown agent, which may be created later."""
    known = {scope_key("agent", name) for agent in agents for name in (agent.id, agent.name)}
    named = {f"guard[{number}].agent": rule.agent for number, rule in enumerate(settings.guard, 1)}
    named |= {f"credentials.{name}.agents": c.agents for name, c in settings.credentials.items()}
    for setting, names in named.items():
        for name in names or ():
            if scope_key("agent", name) not in known:
                log.warning("%s: there is no agent %r yet. Check its spelling.", setting, name)


def _scope(rule: GuardRule) -> tuple[frozenset[str], ...]:
    given = {kind: getattr(rule, kind) for kind in SCOPES}
    return tuple(
        frozenset(scope_key(kind, name) for name in names) for kind, names in given.items() if names
    )


def _may_match_mcp_tool(pattern: str, prefixes: list[str]) -> bool:
    """Whether a pattern could match an MCP tool. Those are unknown until their server starts."""
    literal = re.split(r"[*?\[]", pattern)[0]
    wild = literal != pattern
    return any(literal.startswith(p) or (wild and p.startswith(literal)) for p in prefixes)


def why_unmatchable(settings: Settings, rule: GuardRule, tools: Mapping[str, Tool]) -> str:
    """Explain why a rule can never match, starting with the key at fault, or return ""."""
    if _may_match_mcp_tool(rule.tool, mcp.prefixes(settings)):
        return ""
    covered = [tool for name, tool in tools.items() if fnmatch.fnmatchcase(name, rule.tool)]
    arguments = {name for tool in covered for name in tool.argument_names}
    if not covered:
        return f"tool: no tool matches {rule.tool!r}. The tools are: {', '.join(tools)}"
    if unknown := rule.match.keys() - arguments:
        known = ", ".join(sorted(arguments)) or "none"
        return f"match: {rule.tool} has no argument {min(unknown)!r}. It has: {known}"
    return _explain_unmatchable(rule, covered)


def _explain_unmatchable(rule: GuardRule, covered: list[Tool]) -> str:
    """Explain why one of the rule's patterns can match no call of a covered tool, or return ""."""
    for name, pattern in rule.match.items():
        problems = []
        with_argument = [tool for tool in covered if name in tool.argument_names]
        for tool in with_argument:
            try:
                tool.patterns(name, pattern)
            except ValueError as error:
                problems.append(f"match.{name}: {pattern!r} can never match, because {error}")
        if len(problems) == len(with_argument):
            return problems[0]
    return ""


def _policy(settings: Settings, rule: GuardRule) -> Policy:
    notify = None
    if rule.notify:
        channel_name, _, chat = rule.notify.partition(":")
        notify = Address(channel_name, chat)
    later = rule.escalate
    return Policy(
        people.ids(settings, rule.approvers),
        rule.quorum,
        rule.self_approval,
        notify,
        remind=rule.remind,
        escalation=Escalation(later.after, people.ids(settings, later.to)) if later else None,
    )
