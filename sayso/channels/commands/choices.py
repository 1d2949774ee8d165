"""`/agent` and `/model`: what answers in this chat. Both choices outlast `/new`."""

from sayso.channels.commands.command import Command
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text, as_text, tr
from sayso.runtime.core.records import Agent, Session
from sayso.runtime.people import access
from sayso.runtime.runs import sessions
from sayso.runtime.runs.submissions import chosen_agent
from sayso.runtime.unit_of_work import UnitOfWork


def agent(work: UnitOfWork, command: Command) -> str:
    offered = access.usable(work.tx, command.by, work.people.rosters)
    last = sessions.latest(work, command.by.tenant, command.address.key)
    current = next((a.name for a in offered if a.is_named(command.message.agent)), "")
    current = next((a.name for a in offered if last and a.id == last.agent_id), current)
    if not command.rest:
        about = {a.name: a.description if a.enabled else tr("Switched off.") for a in offered}
        return _listing("agent", about, current)
    name = _named("agent", command.rest, [a.name for a in offered])
    _session(work, command, sessions.agent(work, command.by, name))
    if name == current:
        return tr("You are talking to {name}.", name=cards.escape(name))
    return tr("You are talking to {name}, in a fresh conversation.", name=cards.escape(name))


def model(work: UnitOfWork, command: Command) -> str:
    models = work.config.models.by_name
    answering = chosen_agent(work, command.message)
    session = _session(work, command, answering)
    if not command.rest:
        about = {name: model.name for name, model in models.items()}
        return _listing(
            "model", about, session.model or answering.model or work.config.models.default
        )
    session.model = _named("model", command.rest, list(models))
    return tr("{name} answers here from now on.", name=cards.escape(models[session.model].name))


def _session(work: UnitOfWork, command: Command, agent: Agent) -> Session:
    """The chat's open session, with this agent."""
    address, by = command.address, command.by
    if session := sessions.of_conversation(work, by.tenant, address.key):
        if session.agent_id == agent.id:
            return session
        sessions.close(work, session)
    owner = by.id if address.private else None
    return sessions.create(work, agent, owner=owner, conversation=address.key, workspace=None)


def _named(what: str, typed: str, names: list[str]) -> str:
    typed = typed.strip()
    alike = [name for name in names if name.casefold() == typed.casefold()]
    if typed not in names and len(alike) != 1:
        raise Invalid(
            Text(
                "There is no {kind} {name} here. Choose from: {choices}.",
                kind=as_text(what),
                name=repr(typed[:100]),
                choices=", ".join(names),
            )
        )
    return typed if typed in names else alike[0]


def _listing(what: str, about: dict[str, str], current: str) -> str:
    lines = [
        f"- **{cards.escape(name)}**{tr(' (now)') * (name == current)} {cards.escape(text)}"
        for name, text in about.items()
    ]
    return "\n".join([*lines, "", tr("`/{command} NAME` switches.", command=what)])
