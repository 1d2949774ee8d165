"""The commands that list and manage things: `/memory` and `/schedules`."""

from sayso.channels.commands.command import Command
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import tr, translate
from sayso.runtime.people import memory
from sayso.runtime.schedules import editing, operations, timing
from sayso.runtime.unit_of_work import UnitOfWork

SCHEDULE_FIELDS = ("prompt", "cron", "at", "timezone", "chat", "group_by")


def memory_facts(work: UnitOfWork, command: Command) -> str:
    address = command.address
    match command.arguments.lower().split():
        case ["forget" | "delete", fact_id]:
            count = memory.forget(work.tx, command.sender, address, fact_id)
            return tr("Forgot 1 fact.") if count == 1 else tr("Forgot {count} facts.", count=count)
        case [_, *_]:
            raise Invalid("Use /memory, /memory forget ID or /memory forget all.")
    known = memory.visible_facts(work.tx, command.sender, address)
    lines = [f"- `{fact.id}` {cards.escape(fact.text)}" for fact in known]
    if lines:
        lines += ["", tr("`/memory forget ID` removes one, and `/memory forget all` all.")]
    elif address.private:
        lines = [tr("I remember nothing about you.")]
    else:
        lines = [tr("I remember nothing about you from this group.")]
    if shared := memory.group_facts(work.tx, command.sender.tenant, address):
        lines += ["", tr("**For everyone in this chat:**"), ""]
        lines += [f"- `{fact.id}` {cards.escape(fact.text)} (`{fact.added_by}`)" for fact in shared]
        lines += ["", tr("Whoever added one, or an admin, can remove it with `/memory forget ID`.")]
    return "\n".join(lines)


def schedules(work: UnitOfWork, command: Command) -> str:
    sender, address = command.sender, command.address
    match command.arguments.lower().split():
        case ["pause", schedule_id]:
            schedule = operations.pause(work, sender, schedule_id)
            return tr("Paused. `/schedules resume {id}` goes on.", id=schedule.id)
        case ["resume", schedule_id]:
            when = operations.resume(work, sender, schedule_id).timing
            echo = timing.describe(work.config.calendar, when, work.now)
            return tr("Resumed. {when}.", when=cards.escape(translate(echo)))
        case ["delete" | "cancel", schedule_id]:
            return tr("Deleted `{id}`.", id=operations.delete(work, sender, schedule_id).id)
        case ["run", schedule_id]:
            editing.run_now(work, sender, schedule_id)
            return tr("Its run is queued.")
        case ["edit", *_]:
            return _edit_schedule(work, command)
        case ["secret", schedule_id]:
            operations.send_secret(work, operations.renew_secret(work, sender, schedule_id), sender)
            return tr("The old secret no longer works. The new one is in your direct messages.")
        case [] | ["list"]:
            if not (lines := operations.listing(work.tx, sender, address)):
                hint = tr(" To make one, tell me what to do and when.")
                if address.private:
                    return tr("You have no schedules.") + hint
                return tr("You have no schedules in this group.") + hint
            hint = tr(
                "`/schedules pause ID` pauses one. There are also `resume`, `run`, `edit` and "
                "`delete`."
            )
            return "\n".join([*lines, "", hint])
    raise Invalid(
        "Use /schedules alone, or with pause, resume, run, edit, delete or secret and an id."
    )


def _edit_schedule(work: UnitOfWork, command: Command) -> str:
    words, address = command.arguments.split(maxsplit=3), command.address
    if len(words) < 4 or (field := words[2].lower()) not in SCHEDULE_FIELDS:
        raise Invalid(
            "Use /schedules edit ID FIELD VALUE. FIELD is prompt, cron, at, timezone, chat or "
            "group_by."
        )
    here = f"{address.channel}:{address.chat}"
    shorthands = {("chat", "here"): here, ("chat", "none"): "", ("group_by", "none"): ""}
    value = shorthands.get((field, words[3].lower()), words[3])
    before = operations.get(work.tx, command.sender, words[1])
    had_grants = operations.count_grants(work.tx, before)
    schedule = editing.edit_as_person(work, command.sender, before.id, {field: value}, address)
    echo = timing.describe(work.config.calendar, schedule.timing, work.now)
    answer = tr("Changed. {when}.", when=cards.escape(translate(echo)))
    if schedule.status == "paused":
        answer = tr("Changed. It is still paused.")
    if had_grants and not operations.count_grants(work.tx, schedule):
        answer += tr(" Its grants have ended, so those calls will ask again.")
    return answer
