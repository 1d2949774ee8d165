"""Chat commands, such as `/stop`.

A command acts as soon as it arrives, in one transaction with its inbox record and its answer.
"""

import re
from collections.abc import Callable

from sayso.channels.commands import access, choices, connections, listings, runs, tools, votes, why
from sayso.channels.commands.command import Command
from sayso.channels.port import Incoming
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.runs.submissions import Submission
from sayso.runtime.unit_of_work import UnitOfWork

_COMMAND = re.compile(r"([/!！])([A-Za-z]+)(?:\s+(.*))?", re.DOTALL)


def command_name(incoming: Incoming) -> str | None:
    """Return the name of the command in a message, or None if the message is ordinary text.

    An unknown name counts only after a slash and without arguments. So `!important` is ordinary
    text, and so is `/etc/hosts`.
    """
    if match := _COMMAND.fullmatch(incoming.text.strip()):
        name = match[2].lower()
        if name in _HANDLERS or (match[1] == "/" and not match[3]):
            return name
    return None


def execute(work: UnitOfWork, name: str, incoming: Incoming, submission: Submission) -> None:
    """Run a command and post its answer. Raises `Refused` with the reason if it cannot run."""
    if name not in _HANDLERS:
        raise Conflict(Text("There is no command /{name}. /help lists them.", name=name))
    # A replayed command could approve a call, or let someone back in.
    if work.node.last_restore.is_after(incoming.sent_at):
        raise Conflict(
            Text(
                "/{name} was sent before a restore from a backup. Send it again if needed.",
                name=name,
            )
        )
    arguments = "".join(incoming.text.strip().split(maxsplit=1)[1:])
    if answer := _HANDLERS[name](work, Command(name, arguments, incoming, submission)):
        work.post(incoming.address, answer)


def _help(work: UnitOfWork, command: Command) -> str:
    lines = "\n".join(f"- `/{name}` {tr(description)}" for name, description in MENU.items())
    opening = tr("Write to me, and I will ask before doing anything risky.")
    closing = tr("If a command does not reach me, type `!` in place of `/`.")
    return f"{opening}\n\n{lines}\n\n{closing}"


_COMMANDS: dict[str, tuple[Callable[[UnitOfWork, Command], str | None], str]] = {
    "help": (_help, "List the commands"),
    "new": (runs.new, "Start a fresh conversation, keeping the files"),
    "stop": (runs.stop, "Stop the current run"),
    "pause": (runs.pause, "Pause the current run at its next step"),
    "resume": (runs.resume, "Continue a paused run"),
    "status": (runs.status, "Show what is running and what waits"),
    "steer": (runs.steer, "Add an instruction to the running turn"),
    "retry": (runs.retry, "Answer the last message again"),
    "plan": (runs.plan, "Make a plan for a goal, and work through it"),
    "compact": (runs.compact, "Summarise the conversation, to make room"),
    "diff": (runs.diff, "Show what the last run changed"),
    "undo": (runs.undo, "Take back the last run's changes"),
    "apply": (runs.apply, "Ask to apply the private copy's changes"),
    "agent": (choices.agent, "List the agents, or switch to one"),
    "model": (choices.model, "List the models, or switch to one"),
    "workspace": (choices.workspace, "List the workspaces, or start afresh in one"),
    "approve": (votes.decide, "Approve a request: reply to its card, or give its id"),
    "deny": (votes.decide, "Deny a request, with a reason if you like"),
    "edit": (votes.edit_too_late, "Change a request's arguments before it is approved"),
    "request": (votes.request, "Show a request's card here, by its id"),
    "grants": (access.standing_grants, "List the calls that need no approval, or revoke one"),
    "usage": (access.usage, "Show today's use of the budgets"),
    "link": (access.link, "Join your accounts on different platforms"),
    "connections": (connections.list_or_end, "List your connected accounts, or end one"),
    "people": (access.people, "For admins: list, add or remove people"),
    "memory": (listings.memory_facts, "List what I remember about you, or forget some"),
    "tools": (tools.list_tools, "List the tools, servers and skills"),
    "why": (why.explain, "For admins: show why messages were not answered"),
    "schedules": (listings.schedules, "List your schedules, or run, edit, pause or delete one"),
    "whoami": (access.whoami, "Show your id and your role"),
}
# The platforms' own command menus use this too.
MENU = {name: description for name, (_, description) in _COMMANDS.items()}
_HANDLERS = {name: handler for name, (handler, _) in _COMMANDS.items()}
_HANDLERS["start"] = _help  # Telegram sends it when someone opens the chat.
