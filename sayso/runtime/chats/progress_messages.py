"""Progress messages as a channel uses them: finding and reading them, and their Stop button."""

from dataclasses import dataclass

from sayso.runtime.core.errors import Conflict, Forbidden
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import OutboxMessage, Run
from sayso.runtime.core.states import ENDED, UNFINISHED
from sayso.runtime.core.values import Person
from sayso.runtime.ports.store import Containing, Tx
from sayso.runtime.runs import control, progress
from sayso.runtime.unit_of_work import UnitOfWork


@dataclass(frozen=True, slots=True)
class OpenMessage:
    """A progress message that is in its chat, with the current state of its run."""

    row: OutboxMessage
    run: Run | None  # None if the run has ended, is gone or cannot be read.
    sub_agents: list[Run]


def standing(tx: Tx, channel: str) -> list[OutboxMessage]:
    """Return the progress messages that have been sent on a channel, and are still open."""
    with_stop = Containing(f'"{progress.STOP}:')
    rows = tx.outbox.find(status="standing", channel=channel, buttons=with_stop)
    return list(filter(progress.is_open_message, rows))


def run_id_of(message: OutboxMessage) -> str:
    return message.slot.partition(".")[0]


def read(tx: Tx, slot: str) -> OpenMessage | None:
    """Return the progress message in a slot, unless it has been closed or is not in its chat."""
    row = tx.outbox.get(slot=slot, status="standing")
    if row is None or not progress.is_open_message(row):
        return None
    try:
        run = tx.runs.get(id=run_id_of(row), status=UNFINISHED)
    except ValueError:
        run = None
    return OpenMessage(row, run, _sub_agents(tx, run) if run else [])


def _sub_agents(tx: Tx, run: Run) -> list[Run]:
    journal = run.checkpoint.journal if run.checkpoint else ()
    ids = tuple(step.child.run_id for step in journal if step.child and step.outcome is None)
    children = tx.runs.find(id=ids) if ids else []
    return [*children, *(deeper for child in children for deeper in _sub_agents(tx, child))]


def stop(work: UnitOfWork, run_id: str, by: Person) -> Run:
    """Stop the run whose button was pressed, as `/stop` would."""
    if not work.people.has_access(work.tx, by):
        raise Forbidden(Text("{name} no longer has access.", name=by.name))
    found = work.tx.runs.get(id=run_id, tenant=by.tenant, channel=by.channel)
    if found is None or (run := work.lock_run(found.id, found.session_id)).status in ENDED:
        raise Conflict("This run has ended.")
    return control.cancel(work, run.session_id, by, run.client_message_id)
