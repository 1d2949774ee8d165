"""Judge a call as the gateway would, and put the guard's reasoning into words."""

import contextlib
import fnmatch
from collections.abc import Iterator

import orjson

from sayso.cli.data import beside_the_gateway, revision
from sayso.config import Settings
from sayso.runtime.admin.agents import FIRST_NAME
from sayso.runtime.approvals.guard import Asker, Rule, Verdict
from sayso.runtime.core.errors import Invalid, NotFound
from sayso.runtime.core.records import Agent
from sayso.runtime.core.safe_text import revealed
from sayso.runtime.core.values import FIRST_AGENT, WEB, Json, Person
from sayso.runtime.ports.tool import CallInfo, Tool, ToolContext, ToolError, ToolSpec
from sayso.wiring import mcp
from sayso.wiring.guard import guard
from sayso.wiring.tools import toolbox

_ACTIONS = {"allow": "ALLOW: it runs", "ask": "ASK: it waits for approval", "deny": "DENY"}
MAX_MISSES = 20
_NO_MATCH = "no, its pattern does not match"


def explain(
    settings: Settings, name: str, given: dict[str, str], who: str, which: str, tenant: str
) -> Iterator[str]:
    channel, _, user = who.partition(":")
    if channel not in (channels := [*settings.channels, WEB]) or not user:
        raise Invalid(f"--person is CHANNEL:ID, where CHANNEL is one of: {', '.join(channels)}.")
    person, agent = Person(channel, user, user, tenant=tenant), _agent(settings, tenant, which)
    tools = toolbox(settings)
    rules, asker = guard(settings, tools), Asker(person, agent.id, agent.name)
    if tool := tools.get(name):
        spec, reading = tool.spec, _read(settings, tool, given, person, agent)
    elif name.startswith((*mcp.prefixes(settings), "search_knowledge")):
        spec, reading = ToolSpec(name, "", {}, name == "search_knowledge"), CallInfo(dict(given))
    else:
        raise NotFound(f"There is no tool called {name!r}. There is: {', '.join(tools)}.")
    verdict = rules.judge(spec, reading, asker)
    yield f"{_ACTIONS[verdict.action]}. {verdict.reason}."
    yield from _policy(verdict, channel)
    yield f"\nFor {person.id} and the agent {agent.name}, the guard sees {_text(reading.arguments)}"
    inner = [part for part in reading.inner if part != reading.arguments]
    yield from (f"  and inside it: {_text(part)}" for part in inner)
    own = [(n, rule) for n, rule in rules.rules if fnmatch.fnmatchcase(name, rule.tool)]
    misses = 0
    for number, rule in own:
        findings = [
            _finding(spelling, reading, inner, asker, decides=number == verdict.rule)
            for spelling in rules.spellings(name, rule)
        ]
        finding = next((one for one in findings if one != _NO_MATCH), _NO_MATCH)
        misses += (missed := finding.startswith("no"))
        if not missed or misses <= MAX_MISSES:
            pattern = f" {_text(dict(rule.match))}" * bool(rule.match)
            yield f"  rule {number} ({rule.action} {rule.tool}{pattern}): {finding}"
    if misses > MAX_MISSES:
        yield f"  and {misses - MAX_MISSES} more rules that do not match"


def _finding(
    rule: Rule, reading: CallInfo, inner: list[Json], asker: Asker, *, decides: bool
) -> str:
    if decides:
        return "DECIDES"
    for keys in rule.scope:
        if asker.keys.isdisjoint(keys):
            return f"no, it is only for {', '.join(sorted(keys))}"
    if rule.fits(reading.arguments):
        wild = rule.action == "allow" and rule.match and not rule.spells_out(reading.arguments)
        if wild and reading.compound:
            return (
                "no, a pattern cannot allow a command that chains, pipes, redirects or substitutes"
            )
        return "matches, but an earlier or a stricter rule decides"
    if any(rule.fits(part) for part in inner):
        return "matches only a part, and the strictest verdict on the whole and its parts decides"
    return _NO_MATCH


def _policy(verdict: Verdict, channel: str) -> Iterator[str]:
    if verdict.action != "ask":
        return
    policy = verdict.policy
    admins = (
        f"the admins of {channel}, and " * (channel != WEB) + "tokens of role approver or admin"
    )
    own = "The asker may vote" if policy.self_approval else "The asker may not vote"
    yield f"{policy.quorum} must approve, out of: {', '.join(policy.approvers) or admins}. {own}."
    if policy.notify:
        yield f"The card also goes to {policy.notify.channel}:{policy.notify.chat}."
    if policy.quorum == 1:
        yield "A grant for this exact call would let it run unasked: see `sayso grants list`."


def _read(
    settings: Settings, tool: Tool, given: dict[str, str], person: Person, agent: Agent
) -> CallInfo:
    arguments: Json = dict(given)
    for name, schema in tool.spec.parameters.get("properties", {}).items():
        if name in given and schema.get("type") != "string":
            with contextlib.suppress(ValueError):  # The tool says what is wrong with it.
                arguments[name] = orjson.loads(given[name])
    named = settings.workspaces.get(agent.workspace or "")
    folder = named.path if named else settings.data_dir / "workspaces" / "chat"
    try:
        return tool.describe_call(arguments, ToolContext("", agent.id, person, folder))
    except ToolError as error:
        raise Invalid(f"The tool refuses this before any rule is tried. {error}") from None


def _agent(settings: Settings, tenant: str, which: str) -> Agent:
    agents = [Agent(id=FIRST_AGENT, tenant=tenant, name=FIRST_NAME)]
    if revision(settings):
        with beside_the_gateway(settings, write=False) as tx:
            if tx.agents.count():  # The first start makes the first one.
                agents = tx.agents.find(tenant=tenant, order="id")
    for agent in agents:
        if which.casefold() in (str(agent.id), agent.name.casefold()):
            return agent
    names = ", ".join(agent.name for agent in agents) or "none"
    raise NotFound(f"The tenant {tenant} has no agent {which!r}. It has: {names}.")


def _text(arguments: Json) -> str:
    return revealed(orjson.dumps(arguments).decode())
