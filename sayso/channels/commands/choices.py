"""`/agent`, `/model` and `/workspace`: who answers in a chat, and where. All outlast `/new`.

A native command outside any thread, such as `/sayso agent ops`, chooses for the chat's new threads.
"""

from dataclasses import replace
from typing import Any

from sayso.channels.commands.command import Command
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Forbidden, Invalid
from sayso.runtime.core.i18n import Text, as_text, sentences, tr
from sayso.runtime.core.records import Agent, Session
from sayso.runtime.core.workspaces import OWN_FOLDER
from sayso.runtime.people import access
from sayso.runtime.runs import chat_defaults, sessions
from sayso.runtime.runs.submissions import agent_in_chat, chosen_agent
from sayso.runtime.unit_of_work import UnitOfWork


def agent(work: UnitOfWork, command: Command) -> str:
    submission, in_use = command.submission, agent_in_chat(work, command.submission)
    offered = access.named_agents(work.tx, command.sender, submission.agent, *submission.choices)
    current = next((a.name for a in offered if a.is_named(in_use)), "")
    if not command.arguments:
        descriptions = {
            a.name: a.description if a.enabled else tr("Switched off.") for a in offered
        }
        return _listing("agent", descriptions, current)
    _check_may_choose(work, command)
    name = _match_name("agent", command.arguments, [a.name for a in offered])
    chosen = sessions.agent(work, command.sender, name, at=command.address)
    _open_session(work, command, chosen)
    if _is_for_whole_chat(command):
        agent_id = None if chosen.is_named(submission.agent) else chosen.id
        cleared = {} if name == current else {"model": None, "workspace": None}
        return _choose_for_chat(work, command, name, agent_id=agent_id, **cleared)
    if name == current:
        return tr("You are talking to {name}.", name=cards.escape(name))
    return tr("You are talking to {name}, in a fresh conversation.", name=cards.escape(name))


def model(work: UnitOfWork, command: Command) -> str:
    models = work.config.models.by_name
    current_agent = chosen_agent(work, command.submission)
    if not command.arguments:
        if last := sessions.latest(work, current_agent.tenant, command.address.key):
            current = last.model if last.agent_id == current_agent.id else None
        else:
            current = chat_defaults.get(work.tx, command.address).model
        descriptions = {name: model.name for name, model in models.items()}
        return _listing(
            "model", descriptions, current or current_agent.model or work.config.models.default
        )
    _check_may_choose(work, command)
    name = _match_name("model", command.arguments, list(models))
    _open_session(work, command, current_agent).model = name
    if _is_for_whole_chat(command):
        return _choose_for_chat(work, command, models[name].name, model=name)
    return tr("{name} answers here from now on.", name=cards.escape(models[name].name))


def workspace(work: UnitOfWork, command: Command) -> str:
    current_agent = chosen_agent(work, command.submission)
    offered = sessions.offered_workspaces(work, current_agent)
    own = OWN_FOLDER if OWN_FOLDER not in offered else f"({OWN_FOLDER})"
    choices = {name or own: name for name in offered}
    if not command.arguments:
        descriptions = {label: _describe_workspace(work, name) for label, name in choices.items()}
        current = current_workspace(work, command, current_agent)
        return _listing("workspace", descriptions, current or own)
    _check_may_choose(work, command)
    try:
        label = _match_name("workspace", command.arguments, list(choices))
    except Invalid as error:
        advice = Text("An admin can give the agent further workspaces in the console.")
        raise Invalid(sentences(str(error), advice)) from None
    _start_session(work, command, current_agent, choices[label])
    if _is_for_whole_chat(command):
        return _choose_for_chat(work, command, label, workspace=choices[label])
    opening = tr("Started a fresh conversation in {name}.", name=f"**{cards.escape(label)}**")
    return f"{opening} {_describe_workspace(work, choices[label])}"


def current_workspace(work: UnitOfWork, command: Command, agent: Agent) -> str | None:
    """Return the workspace of the chat's open session, or else that of its next session."""
    address = command.address
    session = sessions.of_conversation(work, agent.tenant, address.key)
    if session and session.agent_id == agent.id:
        return session.workspace
    return sessions.chosen_workspace(work, agent, address.key, address) or agent.workspace


def _is_for_whole_chat(command: Command) -> bool:
    """Whether the command was given in a group without a message, and so outside any thread."""
    address = command.address
    return not (address.private or address.thread or command.incoming.in_history)


def _check_may_choose(work: UnitOfWork, command: Command) -> None:
    """Raise `Forbidden` unless the sender may change what other people here are talking to."""
    sender, address = command.sender, command.address
    if address.private or sender.role == "admin":
        return
    if _is_for_whole_chat(command):
        raise Forbidden(
            Text(
                "Only an admin can change that for the whole chat. To choose for a thread of your "
                "own, mention me with !{command} and the name.",
                command=command.name,
            )
        )
    if sessions.starter(work, sender.tenant, address.key) not in (None, sender.id):
        raise Forbidden(
            "Only an admin, or whoever started this conversation, can change its agent, model or "
            "workspace."
        )


def _choose_for_chat(work: UnitOfWork, command: Command, name: str, **changes: Any) -> str:
    address = command.address
    chat_defaults.put(work.tx, address, replace(chat_defaults.lock(work.tx, address), **changes))
    chat = f"{address.channel}:{address.chat}"
    work.audit("chat_changed", command.sender, chat=chat, **{command.name: name})
    return tr(
        "New threads in this chat now use {name}. Existing threads are unchanged.",
        name=f"**{cards.escape(name)}**",
    )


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
    chosen = sessions.chosen_workspace(work, agent, chat, command.address)
    return _start_session(work, command, agent, chosen)


def _start_session(
    work: UnitOfWork, command: Command, agent: Agent, workspace: str | None
) -> Session:
    address, sender = command.address, command.sender
    if session := sessions.of_conversation(work, sender.tenant, address.key):
        sessions.close(work, session)
    return sessions.create(
        work,
        agent,
        owner=sender.id if address.private else None,
        conversation=address.key,
        workspace=workspace,
        address=address,
        started_by=sender.id,
    )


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
