"""Starts runs for the messages of another bot, as the `[triggers]` settings ask.

Two bots must not keep each other talking. So a trigger starts only so many runs in a row. After
that Sayso writes nothing more until it has been quiet for a while, which leaves a bot that merely
answers with nothing to answer.
"""

from dataclasses import dataclass

from sayso.runtime.approvals import cards
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core import provenance
from sayso.runtime.core.errors import Forbidden, Refused
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.records import Delivery
from sayso.runtime.core.states import ACTIVE
from sayso.runtime.core.values import Address, Person
from sayso.runtime.ports.store import Above
from sayso.runtime.runs import lifecycle, sessions
from sayso.runtime.schedules import alerts, launch
from sayso.runtime.unit_of_work import UnitOfWork

SOURCE_PREFIX = "trigger:"
MAX_RUNS_IN_A_ROW, QUIET_MINUTES = 20, 15


@dataclass(frozen=True, slots=True, kw_only=True)
class Trigger:
    """One `[triggers.NAME]` table."""

    name: str
    chat: str
    bot: str
    person: Person  # Its runs have this person's rights and budget.
    agent: int | str
    prompt: str

    @property
    def source(self) -> str:
        return SOURCE_PREFIX + self.name


def fire(work: UnitOfWork, trigger: Trigger, thread: Address, text: str, sent_at: float) -> bool:
    """Store a bot's message. Returns whether a run will answer in the message's own thread.

    If this raises `Refused`, the transaction must be rolled back.
    """
    work.tx.lock(trigger.source)
    source = _source(work, trigger, thread, sent_at)
    delivery = alerts.new_delivery(work, source, text, None)
    rows = work.tx.deliveries
    where = {"source": source.id, "role": ("run", "storm")}
    last = next(iter(rows.find(order="-created_at", limit=1, **where)), None)
    streak = last.streak if last and not _has_been_quiet(work, last) else 0
    if last and streak >= MAX_RUNS_IN_A_ROW:
        if not rows.pluck("id", source=source.id, role="unanswered", id=Above(last.id), limit=1):
            _announce_pause(work, trigger, thread)
        delivery.role, delivery.pending = "unanswered", False
        rows.add(delivery)
        return False
    if last and not streak:
        _report_unanswered(work, last, thread)
    delivery.streak = streak + 1
    alerts.take(work, source, delivery, None)
    return delivery.role != "folded" and delivery.announcement is None


def report(work: UnitOfWork, trigger: Trigger, thread: Address, refusal: Refused) -> None:
    """Record a message that started no run, and tell its thread why, at most once an hour."""
    work.audit("trigger_refused", SAYSO, text=str(refusal), trigger=trigger.name)
    if work.record_first_delivery(f"{trigger.source}/{work.now // launch.NOTICE_SECONDS:.0f}"):
        name, why = cards.code_span(trigger.name), cards.escape(translate(str(refusal)))
        work.post(thread, tr("⚠️ The trigger {name} started no run. {why}", name=name, why=why))


def _source(work: UnitOfWork, trigger: Trigger, thread: Address, sent_at: float) -> alerts.Source:
    if (person := work.people.with_current_role(work.tx, trigger.person)) is None:
        raise Forbidden(Text("{name} no longer has access.", name=trigger.person.id))
    notes = (
        f"[The trigger {trigger.name} is running, because a bot posted in this chat. Do the task "
        "below now; your answer goes to the message's thread. If there is nothing to tell, answer "
        f"only {lifecycle.NOTHING_TO_REPORT}.]"
    )
    return alerts.Source(
        id=trigger.source,
        sender=person,
        agent=sessions.agent(work, person, trigger.agent),
        prompt=trigger.prompt,
        notes=notes,
        address=thread,
        in_thread=True,
        links=provenance.find_links(trigger.prompt),
        sent_at=sent_at,
    )


def _has_been_quiet(work: UnitOfWork, last: Delivery) -> bool:
    """Whether nothing has happened in the conversation of the trigger's last run for a while."""
    since = work.now - QUIET_MINUTES * 60
    if last.created_at > since or work.tx.runs.count(id=last.run_id, status=ACTIVE):
        return False
    times = work.tx.events.pluck("created_at", session_id=last.session_id, order="-seq", limit=1)
    return max(times, default=0) <= since


def _announce_pause(work: UnitOfWork, trigger: Trigger, thread: Address) -> None:
    work.audit("trigger_paused", SAYSO, trigger=trigger.name)
    text = tr(
        "⚠️ The trigger {name} has started {count} runs in a row. In case this bot is answering "
        "me, I will only count its messages for {minutes} minutes. You can still mention me.",
        name=cards.code_span(trigger.name),
        count=MAX_RUNS_IN_A_ROW,
        minutes=QUIET_MINUTES,
    )
    work.post(thread, text)


def _report_unanswered(work: UnitOfWork, last: Delivery, thread: Address) -> None:
    if count := work.tx.deliveries.count(source=last.source, role="unanswered", id=Above(last.id)):
        text = tr("Messages of this bot that I left unanswered: {count:,}.", count=count)
        work.post(thread, text)
