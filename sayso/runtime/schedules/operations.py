"""Creates, lists, pauses and deletes schedules.

Members manage their own, and admins their tenant's.
"""

import base64
import os
import re
from dataclasses import replace

from sayso.runtime.approvals import cards
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core import provenance
from sayso.runtime.core.encryption import SECRET_SLOT, Cipher
from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, NotFound, OverLimit
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.records import Run, Schedule, Session, When
from sayso.runtime.core.safe_text import disarm_fake_cards
from sayso.runtime.core.values import Address, Json, Person, fix_surrogates, iso_time, new_id
from sayso.runtime.people import identity, memory
from sayso.runtime.people.access import agent_filter
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import sessions, titles
from sayso.runtime.schedules import destinations, timing
from sayso.runtime.unit_of_work import UnitOfWork

MAX_PROMPT_CHARACTERS, MAX_LISTED = 10_000, 100
ID_LENGTH = 12
LIVE = ("active", "paused")
HOOKS = "/api/v1/hooks"
SECRET_PREFIX = "whsec_"
MAX_PATH_CHARACTERS = 200
_FIELD_PATH = re.compile(r"[\w@/:-]+(\.[\w@/:-]+)*")


def check_prompt(prompt: str) -> None:
    if not 0 < len(prompt.strip()) <= MAX_PROMPT_CHARACTERS:
        raise Invalid(
            Text(
                "The prompt should have 1 to {limit} characters.",
                limit=f"{MAX_PROMPT_CHARACTERS:,}",
            ),
            field="prompt",
        )


def create(
    work: UnitOfWork,
    schedule_id: str,
    by: Person,
    prompt: str,
    when: When,
    session: Session,
    address: Address | None = None,
    unapproved_run: Run | None = None,
    *,
    chat: str | None = None,
    group_by: str | None = None,
    keeps_session: bool = False,
) -> Schedule:
    """Create a schedule.

    `unapproved_run` is the run whose model wrote the prompt, if unapproved. `chat` names a chat
    to deliver to in place of `address`.
    """
    check_prompt(prompt)
    identity.lock_as_actor(work.tx, by)
    if work.tx.agents.lock(id=session.agent_id) is None:
        raise NotFound(Text("There is no agent {name}.", name=session.agent_id))
    identity.lock_quota(work.tx, "schedules", by)
    count = work.tx.schedules.count(
        tenant=by.tenant, creator_id=_account_ids(work.tx, by), status=LIVE
    )
    if count >= (limit := work.limits.max_schedules_per_user):
        raise OverLimit(
            Text(
                "{name} is at the limit of {limit} schedules (max_schedules_per_user). Delete one "
                "first.",
                name=by.name,
                limit=f"{limit:,}",
            )
        )
    prompt = work.secrets.mask(fix_surrogates(prompt.strip()))
    links = provenance.find_links(prompt)
    schedule = Schedule(
        id=schedule_id,
        tenant=by.tenant,
        creator=by,
        creator_id=by.id,
        prompt=prompt,
        outside=unapproved_run is not None,
        links=tuple(
            link for link in links if unapproved_run is None or link in unapproved_run.links
        ),
        timing=when,
        secret=_new_secret(work) if when.webhook else None,
        agent_id=session.agent_id,
        address=address,
        room=memory.room(address),
        session_id=session.id,
        workspace=session.workspace,
        folder=session.folder,
        next_at=first_time(work, when),
        keeps_session=keeps_session,
        created_at=work.now,
    )
    schedule.group_by = checked_group_by(schedule, group_by)
    if chat:
        schedule = replace(schedule, **chat_fields(work, schedule, chat))
    work.tx.schedules.add(schedule)
    facts: Json = {"cron": when.cron, "at": when.at and iso_time(when.at), "timezone": when.zone}
    facts |= {"chat": schedule.chat_name} if chat else {}
    work.audit("schedule_made", by, text=prompt, schedule=schedule_id, **facts)
    work.tx.after_commit(work.node.schedule_changed.set)
    return schedule


def new_session(work: UnitOfWork, by: Person, agent_id: int, prompt: str) -> Session:
    """Create a session for a schedule without a chat. It is archived until it has a run."""
    agent = sessions.agent(work, by, agent_id)
    session = sessions.create(work, agent, owner=by.id, conversation=None, workspace=None)
    session.title, session.archived = titles.from_message(work.secrets.mask(prompt)), True
    return session


def chat_fields(work: UnitOfWork, schedule: Schedule, chat: str) -> Json:
    """Return the fields with which a schedule delivers to a named chat, if its creator may."""
    if schedule.keeps_session:
        raise Invalid("A schedule that was given a session cannot deliver to a chat.", field="chat")
    creator = work.people.with_current_role(work.tx, schedule.creator) or schedule.creator
    address = destinations.resolve(work, creator, fix_surrogates(chat))
    return {"address": address, "room": memory.room(address), "named_chat": True}


def checked_group_by(schedule: Schedule, path: str | None) -> str | None:
    """Return the field that groups a schedule's deliveries. A blank path means none."""
    if not (path := (path or "").strip()):
        return None
    if not schedule.timing.webhook or schedule.keeps_session:
        raise Invalid("Only a webhook without a fixed session can group.", field="groupBy")
    if len(path) > MAX_PATH_CHARACTERS or not _FIELD_PATH.fullmatch(path):
        raise Invalid(
            "Name a field of the JSON body, such as groupKey or commonLabels.alertname.",
            field="groupBy",
        )
    return path


def scope(tx: Tx, by: Person) -> Json:
    """Return the `where` condition for the schedules that this person may see."""
    own = {} if by.role == "admin" else {"creator_id": _account_ids(tx, by)}
    return {"tenant": by.tenant} | own | agent_filter(by)


def get(tx: Tx, by: Person, schedule_id: str) -> Schedule:
    schedule_id = fix_surrogates(schedule_id).strip("`[] ").lower()
    if (schedule := tx.schedules.get(id=schedule_id, **scope(tx, by))) is None:
        raise NotFound("There is no schedule of yours with that id.")
    return with_agent_problem(tx, schedule)


def with_agent_problem(tx: Tx, schedule: Schedule) -> Schedule:
    """Set `problem` if the schedule's agent cannot run it, so people see that before it fires."""
    if schedule.status in LIVE:
        if (agent := tx.agents.get(tenant=schedule.tenant, id=schedule.agent_id)) is None:
            schedule.problem = Text("There is no agent {name}.", name=repr(schedule.agent_id))
        elif not agent.enabled:
            schedule.problem = Text("The agent {name} is switched off.", name=repr(agent.name))
    return schedule


def listing(tx: Tx, by: Person, address: Address | None, length: int = 120) -> list[str]:
    """List schedules as lines of Markdown.

    A group sees only the schedules that deliver to it.
    """
    where = scope(tx, by) | {"status": LIVE}
    if room := memory.room(address):
        where["room"] = room
    found = tx.schedules.find(order="-created_at", limit=MAX_LISTED, **where)
    lines = [
        _listing_line(with_agent_problem(tx, schedule), by, length) for schedule in reversed(found)
    ]
    if more := tx.schedules.count(**where) - len(found):
        lines.append(tr("- and {count:,} older ones, which the HTTP API lists", count=more))
    return lines


def pause(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
    if (schedule := lock_live(work, by, schedule_id)).status == "active":
        set_paused(work, by, schedule)
    return schedule


def set_paused(work: UnitOfWork, by: Person | str, schedule: Schedule) -> None:
    change(work, schedule, status="paused", next_at=None)
    work.audit("schedule_paused", by, tenant=schedule.tenant, schedule=schedule.id)


def resume(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
    """Resume a schedule.

    A cron schedule continues from now. A one-off that is overdue runs at once.
    """
    schedule = lock_live(work, by, schedule_id)
    if schedule.status == "paused":
        next_at = first_time(work, schedule.timing)
        change(work, schedule, status="active", next_at=next_at, problem=None, told_at=0)
        work.audit("schedule_resumed", by, schedule=schedule.id)
        work.tx.after_commit(work.node.schedule_changed.set)
    return with_agent_problem(work.tx, schedule)


def delete(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
    remove(work, schedule := lock(work, by, schedule_id))
    work.audit("schedule_deleted", by, schedule=schedule.id)
    return schedule


def renew_secret(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
    schedule = lock(work, by, schedule_id)
    if not schedule.timing.webhook:
        raise Conflict("That schedule runs by the clock, so it has no secret.")
    # Anyone who has the secret can start runs in the creator's name.
    if schedule.creator_id not in _account_ids(work.tx, by):
        raise Forbidden(Text("Only {name} can have its secret.", name=schedule.creator.name))
    work.audit("schedule_secret_renewed", by, schedule=schedule.id)
    return change(work, schedule, secret=_new_secret(work), problem=None)


def count_grants(tx: Tx, schedule: Schedule) -> int:
    return tx.grants.count(person_id=schedule.creator_id, schedule_id=schedule.id)


def secret(cipher: Cipher, schedule: Schedule) -> str | None:
    return schedule.secret and cipher.decrypt(schedule.secret)


def send_secret(work: UnitOfWork, schedule: Schedule, creator: Person) -> None:
    """Send a webhook's secret to its creator in a direct message, so that no model sees it."""
    with work.language_of(address := Address(creator.channel, creator.user, private=True)):
        text = tr(
            "The webhook {label} takes POST requests at `{path}` on this gateway, "
            "with its secret as a bearer token, or signed as Standard Webhooks or GitHub sign "
            "them. Its secret:",
            label=label(schedule),
            path=f"{HOOKS}/{schedule.id}",
        )
    encrypted = work.config.cipher.encrypt(
        f"{disarm_fake_cards(text)}\n\n`{secret(work.config.cipher, schedule)}`"
    )
    work.post(address, encrypted, slot=SECRET_SLOT + new_id(), card=True)


def remove_all_of(work: UnitOfWork, tenant: str, person_id: str) -> int:
    """Delete the schedules of a person who is erased or removed. Returns how many there were."""
    ids = work.tx.schedules.pluck("id", tenant=tenant, creator_id=person_id)
    found = [
        schedule for schedule_id in ids if (schedule := work.tx.schedules.lock(id=schedule_id))
    ]
    for schedule in found:
        remove(work, schedule)
        work.audit("schedule_deleted", SAYSO, tenant=tenant, schedule=schedule.id)
    return len(found)


def remove(work: UnitOfWork, schedule: Schedule) -> None:
    tx = work.tx
    tx.grants.delete(person_id=schedule.creator_id, schedule_id=schedule.id)
    tx.occurrences.delete(schedule_id=schedule.id)
    # A run that has not begun still needs its deliveries.
    tx.deliveries.delete(source=schedule.id, pending=False)
    tx.schedules.delete(id=schedule.id)


def change(work: UnitOfWork, schedule: Schedule, **values: object) -> Schedule:
    work.tx.schedules.update({"id": schedule.id}, **values)
    for name, value in values.items():
        setattr(schedule, name, value)
    return schedule


def label(schedule: Schedule, length: int = 60) -> str:
    more = "…" if len(schedule.prompt) > length else ""
    return f"`{schedule.id}` “{cards.escape(schedule.prompt[:length])}{more}”"


def _listing_line(schedule: Schedule, reader: Person, length: int) -> str:
    when = schedule.timing
    facts = [
        f"`{when.cron}`" if when.cron else tr("on its webhook") if when.webhook else tr("once")
    ]
    if schedule.status == "paused":
        facts.append(tr("paused"))
    elif schedule.next_at:
        due = translate(timing.local(schedule.next_at, when.zone))
        facts.append(tr("next {time} (`{zone}`)", time=due, zone=when.zone))
    if schedule.chat_name:
        facts.append(tr("to {chat}", chat=cards.code_span(schedule.chat_name)))
    if schedule.group_by:
        facts.append(tr("grouped by {field}", field=cards.code_span(schedule.group_by)))
    if schedule.creator_id != reader.id:
        facts.append(tr("by {name}", name=cards.escape(schedule.creator.name)))
    problem = f" ⚠️ {cards.escape(translate(schedule.problem))}" if schedule.problem else ""
    return (
        tr("- {label}: {facts}.", label=label(schedule, length), facts=tr(", ").join(facts))
        + problem
    )


def _account_ids(tx: Tx, person: Person) -> tuple[str, ...]:
    return identity.accounts(tx, person.tenant, person.id)


def lock(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
    work.tx.schedules.lock(id=get(work.tx, by, schedule_id).id)
    return get(work.tx, by, schedule_id)


def lock_live(work: UnitOfWork, by: Person, schedule_id: str) -> Schedule:
    if (schedule := lock(work, by, schedule_id)).status not in LIVE:
        raise Conflict("That schedule's one time is over.")
    return schedule


def first_time(work: UnitOfWork, when: When) -> float | None:
    return next(iter(timing.upcoming(work.config.calendar, when, work.now, 1)), None)


def _new_secret(work: UnitOfWork) -> str:
    """Generate a webhook secret, encrypted for storage."""
    return work.config.cipher.encrypt(SECRET_PREFIX + base64.b64encode(os.urandom(24)).decode())
