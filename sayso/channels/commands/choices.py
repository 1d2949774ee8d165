"""`/agent`, `/model` and `/workspace`: who answers in a chat, and where. All outlast `/new`."""

from sayso.channels.commands.command import Command
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text, as_text, sentences, tr
from sayso.runtime.core.records import Agent, Session
from sayso.runtime.core.workspaces import OWN_FOLDER
from sayso.runtime.people import access
from sayso.runtime.runs import sessions
from sayso.runtime.runs.submissions import chosen_agent
from sayso.runtime.unit_of_work import UnitOfWork


def agent(work: UnitOfWork, command: Command) -> str:
    offered = access.usable_agents(work.tx, command.sender, work.people.rosters)
    last = sessions.latest(work, command.sender.tenant, command.address.key)
    current = next((a.name for a in offered if a.is_named(command.submission.agent)), "")
    current = next((a.name for a in offered if last and a.id == last.agent_id), current)
    if not command.arguments:
        descriptions = {
            a.name: a.description if a.enabled else tr("Switched off.") for a in offered
        }
        return _listing("agent", descriptions, current)
    name = _match_name("agent", command.arguments, [a.name for a in offered])
    _open_session(work, command, sessions.agent(work, command.sender, name))
    if name == current:
        return tr("You are talking to {name}.", name=cards.escape(name))
    return tr("You are talking to {name}, in a fresh conversation.", name=cards.escape(name))


def model(work: UnitOfWork, command: Command) -> str:
    models = work.config.models.by_name
    current_agent = chosen_agent(work, command.submission)
    session = _open_session(work, command, current_agent)
    if not command.arguments:
        descriptions = {name: model.name for name, model in models.items()}
        return _listing(
            "model",
            descriptions,
            session.model or current_agent.model or work.config.models.default,
        )
    session.model = _match_name("model", command.arguments, list(models))
    return tr("{name} answers here from now on.", name=cards.escape(models[session.model].name))


def workspace(work: UnitOfWork, command: Command) -> str:
    current_agent, chat = chosen_agent(work, command.submission), command.address.key
    offered = sessions.offered_workspaces(work, current_agent)
    own = OWN_FOLDER if OWN_FOLDER not in offered else f"({OWN_FOLDER})"
    choices = {name or own: name for name in offered}
    if not command.arguments:
        session = sessions.of_conversation(work, current_agent.tenant, chat)
        if session and session.agent_id == current_agent.id:
            current = session.workspace
        else:
            current = (
                sessions.chosen_workspace(work, current_agent, chat) or current_agent.workspace
            )
        descriptions = {label: _describe_workspace(work, name) for label, name in choices.items()}
        return _listing("workspace", descriptions, current or own)
    try:
        label = _match_name("workspace", command.arguments, list(choices))
    except Invalid as error:
        advice = Text("An admin can give the agent further workspaces in the console.")
        raise Invalid(sentences(str(error), advice)) from None
    _start_session(work, command, current_agent, choices[label])
    opening = tr("Started a fresh conversation in {name}.", name=f"**{cards.escape(label)}**")
    return f"{opening} {_describe_workspace(work, choices[label])}"


def _describe_workspace(work: UnitOfWork, name: str | None) -> str:
    if name is None:
        return tr("This chat's own folder.")
    if work.config.workspaces.named[name].mode == "copy":
        return tr("A private copy, whose changes reach the real folder once they are approved.")
    return tr("A shared folder, which is changed directly.")


def _open_session(work: UnitOfWork, command: Command, agent: Agent) -> Session:
    """Return the chat's open session. Start a new one if it has none with this agent."""
    chat = command.address.key
    session = sessions.of_conversation(work, agent.tenant, chat)
    if session and session.agent_id == agent.id:
        return session
    return _start_session(work, command, agent, sessions.chosen_workspace(work, agent, chat))


def _start_session(
    work: UnitOfWork, command: Command, agent: Agent, workspace: str | None
) -> Session:
    address, sender = command.address, command.sender
    if session := sessions.of_conversation(work, sender.tenant, address.key):
        sessions.close(work, session)
    owner = sender.id if address.private else None
    return sessions.create(work, agent, owner=owner, conversation=address.key, workspace=workspace)


def _match_name(kind: str, typed: str, names: list[str]) -> str:
    """Return the name that was typed, ignoring case unless that would be ambiguous."""
    typed = typed.strip()
    matches = [name for name in names if name.casefold() == typed.casefold()]
    if typed not in names and len(matches) != 1:
        raise Invalid(
            Text(
                "There is no {kind} {name} here. Choose from: {choices}.",
                kind=as_text(kind),
                name=repr(typed[:100]),
                choices=", ".join(names),
            )
        )
    return typed if typed in names else matches[0]


def _listing(kind: str, descriptions: dict[str, str], current: str) -> str:
    lines = []
    for name, text in descriptions.items():
        mark = tr(" (now)") if name == current else ""
        lines.append(f"- **{cards.escape(name)}**{mark} {cards.escape(text)}")
    return "\n".join([*lines, "", tr("`/{command} NAME` switches.", command=kind)])
