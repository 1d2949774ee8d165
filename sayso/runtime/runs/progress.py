"""Keeps track of what a run has done, and opens and closes its progress message in the chat.

Only the first and the last version of that message go through the outbox. In between, the
channel's sender reads the run and edits the message, as often as its platform allows.
"""

from dataclasses import replace

from sayso.runtime.core import call_words
from sayso.runtime.core.activity import Activity, CallLine
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.records import OutboxMessage, Outcome, Run, Step
from sayso.runtime.core.states import ACTIVE
from sayso.runtime.core.values import Button
from sayso.runtime.people import mentions
from sayso.runtime.ports.tool import Tool
from sayso.runtime.runs import progress_text
from sayso.runtime.runs.progress_text import FEW, LINES, NESTED_LINES, REMARK_CHARACTERS
from sayso.runtime.unit_of_work import UnitOfWork

STOP = "stop"  # The data of the Stop button is `stop:RUN`.
QUICK_CALLS = 2  # A run that makes no more quick calls than this gets no progress message.
SLOW_SECONDS = 2  # A read that takes longer than this is not quick.


def is_wanted(run: Run) -> bool:
    """Whether a run may get a progress message.

    A scheduled run may turn out to have nothing to say, and a command such as `/undo` is not the
    agent's work.
    """
    return run.address is not None and not run.schedule_id and run.graph in (None, "plan")


def is_remark(text: str) -> bool:
    """Whether text is short enough to be a passing remark, rather than a part of the answer."""
    return len(text) <= REMARK_CHARACTERS and "\n" not in text.strip()


def is_open_message(message: OutboxMessage) -> bool:
    """Whether an outbox row is the progress message of a run that has not ended."""
    return any(button.data.startswith(f"{STOP}:") for button in message.buttons)


# What the run has done


def add_call(work: UnitOfWork, run: Run, step: Step, outcome: Outcome) -> None:
    """Note that a call has ended. A sub-agent's calls are shown in its caller's message."""
    if not (is_wanted(run) or run.callers):
        return
    line = CallLine(
        work.secrets.mask(step.call.tool),
        call_words.subject_of(step.call, work.secrets.mask),
        "skipped" if outcome.status == "not_run" else outcome.status,
    )
    _add_lines(work, run, 1, (line,))


def add_sub_agent(work: UnitOfWork, parent: Run, child: Run) -> None:
    """Add the calls of a sub-agent that has ended to those of its caller."""
    if child.activity and (is_wanted(parent) or parent.callers):
        lines = (replace(line, nested=True) for line in child.activity.latest[-NESTED_LINES:])
        _add_lines(work, parent, child.activity.calls, tuple(lines))


def add_remark(work: UnitOfWork, run: Run, text: str) -> None:
    """Note the text that a model wrote along with its calls, if it is only a remark."""
    text = work.secrets.mask(text.strip())
    if text and is_wanted(run) and is_remark(text):
        activity = run.activity or Activity()
        work.change(run, activity=replace(activity, remarks=(*activity.remarks[-FEW:], text)))


def without_remarks(run: Run, said: str) -> str:
    """Remove the remarks that the progress message shows from the text that is still to be sent."""
    if not (said and run.activity and run.activity.slot):
        return said
    return "\n\n".join(part for part in said.split("\n\n") if part not in run.activity.remarks)


def forget_sent_remarks(work: UnitOfWork, run: Run) -> None:
    """Note that a run without a progress message has sent its remarks as an ordinary message."""
    if (activity := run.activity) and activity.remarks and not activity.slot:
        work.change(run, activity=replace(activity, remarks=()))


def _add_lines(work: UnitOfWork, run: Run, count: int, lines: tuple[CallLine, ...]) -> None:
    activity = run.activity or Activity()
    latest = (*activity.latest, *lines)[-LINES:]
    work.change(run, activity=replace(activity, calls=activity.calls + count, latest=latest))


# The message


def show_if_due(work: UnitOfWork, run: Run) -> None:
    """Post the progress message once a run does more than a few quick calls."""
    if not (run.status in ACTIVE and (checkpoint := run.checkpoint) and is_wanted(run)):
        return
    running = [step for step in checkpoint.journal if step.attempts and step.outcome is None]
    if (
        checkpoint.awaits_workspace
        or len(running) + (run.activity.calls if run.activity else 0) > QUICK_CALLS
        or any(step.child or _is_work(work.config.tools.get(step.call.tool)) for step in running)
    ):
        show(work, run)


def show(work: UnitOfWork, run: Run) -> None:
    """Post a run's progress message, unless it has one.

    The message takes the slot of the run's reply, and so replaces any preview. The reply then gets
    a new slot, below the progress message.
    """
    activity, slot = run.activity or Activity(), run.slot
    if activity.slot or not is_wanted(run):
        return
    work.change(run, activity=replace(activity, slot=slot))
    with work.language_of(run.address):
        text = progress_text.current(run, (), work.secrets).with_time(work.now - run.created_at)
        stop = Button(tr("Stop"), f"{STOP}:{run.id}")
    work.post(run.address, text, slot=slot, buttons=[stop], session_id=run.session_id)


def post_last_reply(work: UnitOfWork, run: Run, text: str) -> None:
    """Post the reply of a run that has ended, and turn its progress message into a summary."""
    slot = run.activity and run.activity.slot
    # Editing a message that is already in the chat must not hold up the reply. A message that has
    # not been sent yet must go first, so that it stands above the reply.
    is_in_chat = bool(slot and (row := work.tx.outbox.get(slot=slot)) and row.shown)
    if not is_in_chat:
        _post_summary(work, run)
    mentioned = mentions.in_answer(work.tx, run, text)
    work.post(run.address, text, slot=run.slot, mentions=mentioned, session_id=run.session_id)
    if is_in_chat:
        _post_summary(work, run)


def close_abandoned(slot: str, work: UnitOfWork) -> None:
    """Remove the button of a progress message whose run is gone, or was too damaged to close it."""
    if (row := work.tx.outbox.lock(slot=slot)) and is_open_message(row):
        with work.language_of(row.address):
            work.post(row.address, tr("This run has ended."), slot=slot, session_id=row.session_id)


def _post_summary(work: UnitOfWork, run: Run) -> None:
    if run.activity and run.activity.slot:
        with work.language_of(run.address):
            text = progress_text.summary(run, work.now - run.created_at, work.secrets)
        work.post(run.address, text, slot=run.activity.slot, session_id=run.session_id)


def _is_work(tool: Tool | None) -> bool:
    """Whether a call is more than a read or one of Sayso's own small actions, like `remember`."""
    return not (tool and (tool.spec.read_only or (tool.spec.repeatable and not tool.added)))
