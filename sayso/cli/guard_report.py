"""Judges a call as the gateway would, and explains the guard's reasoning."""

import contextlib
import fnmatch
from collections.abc import Iterator

import orjson

from sayso.cli.data import revision, shared_transaction
from sayso.config import Settings
from sayso.runtime.admin.agents import FIRST_NAME
from sayso.runtime.approvals.guard import Asker, Rule, Verdict, with_single_rights
from sayso.runtime.core.errors import Invalid, NotFound
from sayso.runtime.core.records import Agent, Names
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.values import FIRST_AGENT, GROUP, WEB, Json, Person, as_written
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.tool import CallInfo, Tool, ToolContext, ToolError, ToolSpec
from sayso.wiring import mcp
from sayso.wiring.guard import guard
from sayso.wiring.tools import toolbox
from sayso.wiring.workspaces import build_workspaces

_ACTIONS = {"allow": "ALLOW: it runs", "ask": "ASK: it waits for approval", "deny": "DENY"}
MAX_MISSES = 20
_NO_MATCH = "no, its pattern does not match"


def explain(
    settings: Settings,
    name: str,
    given: dict[str, str],
    person_id: str,
    agent_name: str,
    tenant: str,
) -> Iterator[str]:
    """Yield the lines of the report for a call of the tool `name` with the `given` arguments."""
    channel, _, user = person_id.partition(":")
    if channel not in (channels := [*settings.channels, WEB]) or not user:
        raise Invalid(f"--person is CHANNEL:ID, where CHANNEL is one of: {', '.join(channels)}.")
    person, agent = Person(channel, user, user, tenant=tenant), _agent(settings, tenant, agent_name)
    tools = toolbox(settings)
    rules, asker = guard(settings, tools), Asker(person, agent.id, agent.name)
    workspace = agent.workspace if agent.workspace in settings.workspaces else None
    area = build_workspaces(settings).area("chat", workspace)
    if tool := tools.get(name):
        spec, call = tool.spec, _describe_call(area, tool, given, person, agent)
    elif name.startswith((*mcp.prefixes(settings), "search_knowledge")):
        spec, call = ToolSpec(name, "", {}, name == "search_knowledge"), CallInfo(dict(given))
    else:
        raise NotFound(f"There is no tool called {name!r}. There is: {', '.join(tools)}.")
    verdict = rules.judge(spec, call, asker, in_copy=area.kind == "copy")
    yield f"{_ACTIONS[verdict.action]}. {verdict.reason}."
    yield from _policy(settings, verdict, channel, can_grant=call.applies is None)
    if call.contained:
        yield "The call is contained, provided that a checkpoint of the workspace can be taken."
    arguments = _json_text(call.arguments)
    yield f"\nFor {person.id} and the agent {agent.name}, the guard sees {arguments}"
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
            yield f"  rule {number} ({rule.action} {rule.tool}{pattern}): {finding}"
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
            return (
                "no, a pattern cannot allow a command that chains, pipes, redirects or substitutes"
            )
        return "matches, but an earlier or a stricter rule decides"
    if any(rule.fits(part) for part in call.inner):
        return "matches only a part, and the strictest verdict on the whole and its parts decides"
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


def _describe_call(
    area: WorkArea, tool: Tool, given: dict[str, str], person: Person, agent: Agent
) -> CallInfo:
    arguments: Json = dict(given)
    for name, schema in tool.spec.parameters.get("properties", {}).items():
        if name in given and schema.get("type") != "string":
            with contextlib.suppress(ValueError):  # The tool reports a bad value below.
                arguments[name] = orjson.loads(given[name])
    # A copy does not exist yet, so links are resolved in its real folder.
    folder = area.named.path if area.named else area.path
    try:
        context = ToolContext("", agent.id, person, folder, area=area, agent_name=agent.name)
        return tool.describe_call(arguments, context)
    except ToolError as error:
        raise Invalid(f"The tool refuses this before any rule is tried. {error}") from None


def _agent(settings: Settings, tenant: str, agent_name: str) -> Agent:
    agents = [Agent(id=FIRST_AGENT, tenant=tenant, name=FIRST_NAME)]
    if revision(settings):
        with shared_transaction(settings, write=False) as tx:
            # Before the first start there are none, so assume the default agent.
            if tx.agents.count():
                agents = tx.agents.find(tenant=tenant, order="id")
    for agent in agents:
        if agent_name.casefold() in (str(agent.id), agent.name.casefold()):
            return agent
    names = ", ".join(agent.name for agent in agents) or "none"
    raise NotFound(f"The tenant {tenant} has no agent {agent_name!r}. It has: {names}.")


def _json_text(arguments: Json) -> str:
    return reveal_hidden(orjson.dumps(arguments).decode())
