"""Renders a run's progress message, while the run lasts and as a summary after its end.

Everything that a model wrote is shown as code or as an escaped quotation, so that it can imitate
neither a card nor a line of the message itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sayso.runtime.approvals import cards
from sayso.runtime.core import call_words
from sayso.runtime.core.activity import Activity, CallLine
from sayso.runtime.core.i18n import tr, translate
from sayso.runtime.core.records import Run
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.states import ACTIVE, SUSPENDED, FinishReason, Status
from sayso.runtime.core.values import ChangedFiles, join_paragraphs

LINES = 5  # How many calls the message shows.
LINES_WITH_SUB_AGENTS = 9
NESTED_LINES = 2  # How many of each sub-agent's calls it shows.
FEW = 3  # A summary keeps all the calls, and all the remarks, if there are no more than this.
REMARK_CHARACTERS = 300
LISTED_FILES = 8
_MARKS = {
    "running": "▸",
    "succeeded": "✓",
    "failed": "✗",
    "skipped": "○",
    "denied": "○",
    "unknown": "?",
}


@dataclass(frozen=True, slots=True)
class Progress:
    """The progress message of an unfinished run, apart from the elapsed time."""

    heading: str
    calls: int
    body: str
    # Nothing will change until a person acts. The time is then left out, as it would go stale.
    is_resting: bool

    def with_time(self, seconds: float) -> str:
        heading = _with_totals(self.heading, None if self.is_resting else seconds, self.calls)
        return join_paragraphs(heading, self.body)


def current(run: Run, sub_agents: Sequence[Run], secrets: Secrets) -> Progress:
    """Describe an unfinished run. `sub_agents` are its unfinished sub-agents, at any depth."""
    activity, runs = run.activity or Activity(), (run, *sub_agents)
    lines = _lines(run, {child.id: child for child in sub_agents}, secrets)
    lines = lines[-(LINES_WITH_SUB_AGENTS if sub_agents else LINES) :]
    body = join_paragraphs(
        "\n".join(map(_line, lines)),
        *(_quotation(remark, REMARK_CHARACTERS) for remark in activity.remarks[-1:]),
    )
    calls = sum(each.activity.calls for each in runs if each.activity)
    waits_for_person = run.status in SUSPENDED and run.pause_reason != "delegation"
    is_resting = waits_for_person and not any(child.status in ACTIVE for child in sub_agents)
    return Progress(_state(run, sub_agents), calls, body, is_resting)


def summary(run: Run, seconds: float, secrets: Secrets) -> str:
    """Describe a run that has ended."""
    activity = run.activity or Activity()
    lines = activity.latest if activity.calls <= FEW else ()
    remarks = activity.remarks if len(activity.remarks) <= FEW else activity.remarks[-1:]
    return join_paragraphs(
        _with_totals(_ending(run), seconds, activity.calls),
        "\n".join(map(_line, lines)),
        _changed_files(run.changed or ChangedFiles(), secrets),
        *(_quotation(remark, 2 * REMARK_CHARACTERS) for remark in remarks),
    )


def _lines(run: Run, sub_agents: dict[str, Run], secrets: Secrets) -> list[CallLine]:
    """Return a run's latest calls and its running calls, each with the calls of its sub-agent."""
    lines = list(run.activity.latest if run.activity else ())
    if run.status == Status.RECOVERY_BLOCKED or run.checkpoint is None:
        return lines
    for step in run.checkpoint.journal:
        if step.attempts and step.outcome is None:
            subject = call_words.subject_of(step.call, secrets.mask)
            lines.append(CallLine(secrets.mask(step.call.tool), subject, "running"))
            if child := step.child and sub_agents.get(step.child.run_id):
                nested = _lines(child, sub_agents, secrets)[-NESTED_LINES:]
                lines += [replace(line, nested=True) for line in nested]
    return lines


def _line(call: CallLine) -> str:
    words = translate(call_words.describe(call.tool, call.subject, cards.code_span))
    if call.state == "skipped":
        words = tr("{call} (not run)", call=words)
    elif call.state == "denied":
        words = tr("{call} (denied)", call=words)
    elif call.state == "unknown":
        words = tr("{call} (outcome unknown)", call=words)
    return f"{'↳ ' * call.nested}{_MARKS[call.state]} {words}"


def _quotation(remark: str, limit: int) -> str:
    # Spelling out hidden characters makes a text longer, and the message must stay one message.
    if len(shown := reveal_hidden(remark)) > limit:
        remark = call_words.shorten(remark, limit * len(remark) // len(shown))
    return f"> {cards.escape(remark)}"


def _state(run: Run, sub_agents: Sequence[Run]) -> str:
    if run.pause_reason == "question":
        return f"⏸ **{tr('Waiting for an answer')}**"
    if run.pause_reason == "connect":
        return f"⏸ **{tr('Waiting for a sign-in')}**"
    if run.decision_id:
        return f"⏸ **{tr('Waiting for a decision')}**"
    if run.pause_reason == "user":
        return f"⏸ **{tr('Paused')}**"
    queued = (each for each in (run, *sub_agents) if each.status == Status.QUEUED)
    if any(each.checkpoint and each.checkpoint.awaits_workspace for each in queued):
        return f"⏳ **{tr('Waiting for another run to finish in this workspace')}**"
    if run.status == Status.QUEUED:
        return f"⏳ **{tr('Queued')}**"
    return f"⏳ **{tr('Pausing') if run.status == Status.PAUSE_REQUESTED else tr('Working')}**"


def _ending(run: Run) -> str:
    if run.status == Status.FAILED:
        return f"⚠️ **{tr('Failed')}**"
    if run.status == Status.CANCELLED:
        return f"⏹ **{tr('Stopped')}**"
    if run.finish_reason in (FinishReason.MAX_ITERATIONS_REACHED, FinishReason.ERROR_FALLBACK):
        return f"⚠️ **{tr('Ended before the work was complete')}**"
    return f"✅ **{tr('Finished')}**"


def _with_totals(heading: str, seconds: float | None, calls: int) -> str:
    parts = [heading] if seconds is None else [heading, _duration(seconds)]
    if calls:
        parts.append(tr("1 call") if calls == 1 else tr("{count} calls", count=calls))
    return " · ".join(parts)


def _duration(seconds: float) -> str:
    minutes, rest = divmod(max(int(seconds), 0), 60)
    if minutes >= 60:
        return tr("{hours} h {minutes} min", hours=minutes // 60, minutes=minutes % 60)
    if minutes:
        return tr("{minutes} min {seconds} s", minutes=minutes, seconds=rest)
    return tr("{count} s", count=rest)


def _changed_files(changed: ChangedFiles, secrets: Secrets) -> str:
    lines = []
    if count := changed.count:
        paths = changed.paths[:LISTED_FILES]
        names = ", ".join(cards.code_span(cards.short_path(secrets.mask(path))) for path in paths)
        if count > len(paths):
            names = tr("{names} and {count} more", names=names, count=f"{count - len(paths):,}")
        lines.append(
            tr("Changed 1 file: {names}", names=names)
            if count == 1
            else tr("Changed {count} files: {names}", count=f"{count:,}", names=names)
        )
    if changed.awaits_apply:
        lines.append(
            tr(
                "That is only in this conversation's copy so far. "
                "`/apply` shows the diff for approval."
            )
        )
    elif changed.applied == 1:
        lines.append(tr("Applied 1 file to the real folder."))
    elif changed.applied:
        lines.append(tr("Applied {count} files to the real folder.", count=f"{changed.applied:,}"))
    return "\n".join(lines)
