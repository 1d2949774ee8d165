"""`/schedules`."""

from sayso.channels.command import Command
from sayso.runtime.approval import cards
from sayso.runtime.errors import Invalid
from sayso.runtime.schedules import managing, timing
from sayso.runtime.words import retold, tr
from sayso.runtime.work import Work


def schedules(work: Work, command: Command) -> str:
    by, address = command.by, command.incoming.address
    match command.rest.lower().split():
        case ["pause", which]:
            schedule = managing.pause(work, by, which)
            return tr("Paused. `/schedules resume {id}` goes on.", id=schedule.id)
        case ["resume", which]:
            when = managing.resume(work, by, which).timing
            echo = timing.echo(managing.calendar(work.deps), when, work.now)
            return tr("Resumed. {when}.", when=cards.escape(retold(echo)))
        case ["delete" | "cancel", which]:
            return tr("Deleted `{id}`.", id=managing.delete(work, by, which).id)
        case ["secret", which]:
            managing.send_secret(work, managing.renew_secret(work, by, which), by)
            return tr("The old secret no longer works. The new one is in your direct messages.")
        case [] | ["list"]:
            if not (lines := managing.listing(work.tx, by, address)):
                how = tr(" To make one, tell me what to do and when.")
                if address.private:
                    return tr("You have no schedules.") + how
                return tr("You have no schedules in this group.") + how
            hint = tr("`/schedules pause ID` pauses one. There are also `resume` and `delete`.")
            return "\n".join([*lines, "", hint])
    raise Invalid("Use /schedules alone, or with pause, resume, delete or secret and an id.")
