"""The commands that start, steer, stop and show a chat's runs."""

from dataclasses import replace
from typing import Any

from sayso.channels.commands.command import Command
from sayso.runtime.approvals import cards
from sayso.runtime.chats import conversations
from sayso.runtime.core.errors import Conflict, Forbidden
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import ACTIVE, SUSPENDED, Status
from sayso.runtime.core.workspaces import STEERED
from sayso.runtime.models.compaction import COMPACT
from sayso.runtime.runs import control, sessions
from sayso.runtime.runs.submissions import admit, chat_message_key
from sayso.runtime.unit_of_work import UnitOfWork


def new(work: UnitOfWork, command: Command) -> str:
    if session := sessions.of_conversation(work, command.sender.tenant, command.address.key):
        sessions.close(work, session)
    return tr("Started a fresh conversation. The files are still here.")


def stop(work: UnitOfWork, command: Command) -> None:
    # The cancelled run posts its own notice, so this command needs no answer.
    idle = not conversations.unfinished_runs(work.tx, command.address)
    # A chat without a run may still have background commands.
    latest = sessions.latest(work, command.sender.tenant, command.address.key) if idle else None
    control.cancel(work, latest.id if latest else _busy_session_id(work, command), command.sender)


def pause(work: UnitOfWork, command: Command) -> str | None:
    session_id = _busy_session_id(work, command)
    before = control.current(work, session_id)
    if control.pause(work, session_id, command.sender).status == Status.PAUSE_REQUESTED:
        return tr("Pausing after the current step.")
    return tr("Already paused.") if before and before.status == Status.PAUSED else None


def resume(work: UnitOfWork, command: Command) -> str:
    control.resume(work, _busy_session_id(work, command), command.sender)
    return tr("Going on.")


def steer(work: UnitOfWork, command: Command) -> str:
    files = command.submission.attachments
    run = control.steer(
        work, _busy_session_id(work, command), command.sender, command.arguments, files
    )
    # Editing or deleting the instruction then stops the run.
    work.set_idempotency_key(chat_message_key(command.address, command.incoming.id), run)
    return tr("I will take that in at the next step.")


def retry(work: UnitOfWork, command: Command) -> str:
    sender = command.sender
    session = sessions.of_conversation(work, sender.tenant, command.address.key)
    last = conversations.last_run(work.tx, session) if session else None
    if last is None:
        raise Conflict("There is nothing to retry yet.")
    if sender.id != last.sender_id and sender.role != "admin":
        raise Forbidden(
            Text("Only {name} or an admin can retry that message.", name=last.sender.name)
        )
    if last.status in ACTIVE:
        raise Conflict("That message is still being answered. /stop it first.")
    _start(
        work,
        command,
        replaces=last.turn_id,
        content=last.content,
        model_content=last.model_content,
        attachments=(
            *last.attachments,
            *(file | {STEERED: True} for file in command.submission.attachments),
        ),
    )
    return tr("Trying that again.")


def plan(work: UnitOfWork, command: Command) -> None:
    if not command.arguments:
        raise Conflict("Say what to plan: /plan GOAL.")
    _start(work, command, content=command.arguments, graph="plan")


def compact(work: UnitOfWork, command: Command) -> None:
    _start(work, command, content=COMPACT, graph="compact")


def undo(work: UnitOfWork, command: Command) -> None:
    _start(work, command, content="/undo", graph="undo", attachments=())


def apply(work: UnitOfWork, command: Command) -> None:
    _start(work, command, content="/apply", graph="apply", attachments=())


def diff(work: UnitOfWork, command: Command) -> None:
    _start(work, command, content="/diff", graph="diff", attachments=())


def _start(work: UnitOfWork, command: Command, **changes: Any) -> None:
    """Queue a run. The command is already in the inbox, so this cannot be a redelivery."""
    work.wake(admit(work, replace(command.submission, **changes)).session_id)


def status(work: UnitOfWork, command: Command) -> str:
    runs = conversations.unfinished_runs(work.tx, command.address)
    lines = [f"- {_describe(run)}: {cards.escape(run.content[:60])}" for run in runs[:10]]
    if len(runs) > len(lines):
        lines.append(tr("- and {count} more", count=len(runs) - len(lines)))
    return "\n".join(lines) or tr("Nothing is running or waiting here.")


def _describe(run: Run) -> str:
    if run.pause_reason == "connect":
        return tr("Waiting for a sign-in")
    if run.decision_id:
        return tr("Waiting for a decision on `{id}`", id=run.decision_id[: cards.SHORT_ID])
    if run.pause_reason == "delegation":
        return tr("Waiting for sub-agents")
    if run.status == Status.RUNNING and run.checkpoint:
        tools = [f"`{step.call.tool}`" for step in run.checkpoint.journal if step.attempts]
        return tr("Running {tools}", tools=", ".join(tools)) if tools else tr("Thinking")
    return {Status.QUEUED: tr("Queued"), Status.PAUSED: tr("Paused")}.get(run.status, tr("Pausing"))


def _busy_session_id(work: UnitOfWork, command: Command) -> str:
    """Return the session of the chat's active run, or else of its latest suspended run."""
    if not (runs := conversations.unfinished_runs(work.tx, command.address)):
        raise Conflict("Nothing is running or paused here.")
    return (runs[-1] if runs[0].status in SUSPENDED else runs[0]).session_id
