"""`/tools`: the tools that this chat's agent has here, and the state of what they depend on."""

from collections.abc import Collection

from sayso.channels.commands import choices
from sayso.channels.commands.command import Command
from sayso.runtime.approvals import cards
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.records import Agent
from sayso.runtime.runs import sessions
from sayso.runtime.runs.submissions import chosen_agent
from sayso.runtime.tools.toolbox import SourceStatus, is_named
from sayso.runtime.unit_of_work import UnitOfWork


def list_tools(work: UnitOfWork, command: Command) -> str:
    sender, agent = command.sender, chosen_agent(work, command.submission)
    names = _offered(work, command, agent)
    listed = ", ".join(f"`{name}`" for name in names) or tr("no tools")
    lines = [tr("**Tools of {agent}:** {tools}", agent=cards.escape(agent.name), tools=listed), ""]
    for source in work.config.tools.conditions(sender.tenant):
        if not _concerns(source, agent, names):
            continue
        state = cards.escape(source.about[:100])
        if source.problem:  # Only admins see the problem, which may name the machine's paths.
            problem = cards.escape(source.problem) if sender.role == "admin" else tr("not working")
            state = f"⚠️ {problem}"
        lines.append(f"- {source.kind} {cards.escape(source.name)}: {state}")
    return "\n".join(lines)


def _offered(work: UnitOfWork, command: Command, agent: Agent) -> list[str]:
    """Return the tools that the model would be offered for the sender's next message."""
    toolbox, workspace = work.config.tools, choices.current_workspace(work, command, agent)
    sessions.check_workspace(work, agent.tenant, workspace)
    area = work.config.workspaces.area("any", workspace)  # Only its kind matters, not its folder.
    return [
        name
        for name, tool in toolbox.for_agents(work.tx, command.sender, [agent]).items()
        if tool.is_offered_to(agent) and tool.is_offered_in(area) and tool.spec_at(command.address)
    ]


def _concerns(source: SourceStatus, agent: Agent, tools: Collection[str]) -> bool:
    """Whether the agent has tools from this source, or might have if the source were working."""
    if agent.agent_type == "generation":
        return False
    patterns = ("*",) if agent.tools is None else agent.tools
    match source.kind:
        case "mcp":
            prefix = f"{source.name}__"
            might_have = is_named(prefix, patterns) or any(p.startswith(prefix) for p in patterns)
            return might_have or any(name.startswith(prefix) for name in tools)
        case "skill":
            return is_named("load_skill", patterns)
        case "knowledge":
            might_have = bool(source.problem) and is_named("search_knowledge", patterns)
            return might_have or "search_knowledge" in tools
        case "tool":
            return is_named(source.name, patterns)
        case "python":
            return bool(source.problem) or source.about in tools
    return True
