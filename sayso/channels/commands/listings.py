"""`/memory`, `/schedules` and `/tools`."""

from sayso.channels.commands.command import Command
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import tr, translate
from sayso.runtime.people import memory
from sayso.runtime.schedules import operations, timing
from sayso.runtime.unit_of_work import UnitOfWork


def facts(work: UnitOfWork, command: Command) -> str:
    address = command.address
    match command.rest.lower().split():
        case ["forget" | "delete", which]:
            count = memory.forget(work.tx, command.by, address, which)
            return tr("Forgot 1 fact.") if count == 1 else tr("Forgot {count} facts.", count=count)
        case [_, *_]:
            raise Invalid("Use /memory, /memory forget ID or /memory forget all.")
    known = memory.recall(work.tx, command.by, address)
    lines = [f"- `{fact.id}` {cards.escape(fact.text)}" for fact in known]
    if not lines:
        if address.private:
            return tr("I remember nothing about you.")
        return tr("I remember nothing about you from this group.")
    return "\n".join(
        [*lines, "", tr("`/memory forget ID` removes one, and `/memory forget all` all.")]
    )


def schedules(work: UnitOfWork, command: Command) -> str:
    by, address = command.by, command.address
    match command.rest.lower().split():
        case ["pause", which]:
            schedule = operations.pause(work, by, which)
            return tr("Paused. `/schedules resume {id}` goes on.", id=schedule.id)
        case ["resume", which]:
            when = operations.resume(work, by, which).timing
            echo = timing.echo(work.config.calendar, when, work.now)
            return tr("Resumed. {when}.", when=cards.escape(translate(echo)))
        case ["delete" | "cancel", which]:
            return tr("Deleted `{id}`.", id=operations.delete(work, by, which).id)
        case ["secret", which]:
            operations.send_secret(work, operations.renew_secret(work, by, which), by)
            return tr("The old secret no longer works. The new one is in your direct messages.")
        case [] | ["list"]:
            if not (lines := operations.listing(work.tx, by, address)):
                how = tr(" To make one, tell me what to do and when.")
                if address.private:
                    return tr("You have no schedules.") + how
                return tr("You have no schedules in this group.") + how
            hint = tr("`/schedules pause ID` pauses one. There are also `resume` and `delete`.")
            return "\n".join([*lines, "", hint])
    raise Invalid("Use /schedules alone, or with pause, resume, delete or secret and an id.")


def tools(work: UnitOfWork, command: Command) -> str:
    by, toolbox = command.by, work.config.tools
    lines = [tr("**Tools:** ") + ", ".join(f"`{name}`" for name in toolbox.serving(by.tenant)), ""]
    for part in toolbox.conditions(by.tenant):
        state = cards.escape(part.about[:100])
        if part.problem:  # It may name the machine's paths.
            state = "⚠️ " + (cards.escape(part.problem) if by.role == "admin" else tr("not working"))
        lines.append(f"- {part.kind} {cards.escape(part.name)}: {state}")
    return "\n".join(lines)
