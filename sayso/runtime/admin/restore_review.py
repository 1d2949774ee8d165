"""Makes a database that was restored from a backup safe to start on.

A backup knows nothing of what happened after it was made. So all its unfinished work must ask again
before any side effect, and anything that the replaced database had revoked stays revoked.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import orjson

from sayso.runtime.admin import erasure, last_restore
from sayso.runtime.audit import chain
from sayso.runtime.core import clock
from sayso.runtime.core.i18n import sentences
from sayso.runtime.core.records import Agent
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import DEFAULT_TENANT, Json
from sayso.runtime.people.identity import role_rank
from sayso.runtime.ports.personal import CONNECTED
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.schedules.operations import LIVE

PAGE = 512
REDELIVERY_SECONDS = 86_400  # How long a webhook's sender may repeat a delivery.
MAYBE_DONE = "This began before a restore from a backup, so it may have been done already."
MAYBE_SENT = "It is from before a restore, and may have been sent already."
DELETED_SINCE = "It was deleted after the backup was made, so the restore has paused it."


@dataclass(slots=True)
class Report:
    """What the operator needs to know about a restore."""

    # Whether the replaced database continued from this backup, and so shows what had changed.
    informed: bool
    notes: list[str] = field(default_factory=list)


def prepare(tx: Tx, replaced: Tx | None, root: Path) -> Report:
    """Update the restored database `tx`, whose sessions' folders are in `root`.

    `replaced` is the database that it replaces, if that can still be read.
    """
    head, now = chain.latest(tx), clock.now()
    informed = bool(replaced and head and replaced.audit.count(seq=head.seq, hash=head.hash))
    report = Report(informed)
    chain.link_queued(tx)  # A backup of a running cluster may have queued entries.
    if replaced:
        _keep_revocations(tx, replaced, root, report)
        _keep_idempotency_keys(tx, replaced)
        # Newer attachments may still be in a workspace, and an erasure must be able to find them.
        known = set(tx.files.distinct("id"))
        tx.files.add(*(file for file in replaced.files.find() if file.id not in known))
    later = replaced if informed else None
    _review_access(tx, later, report)
    if later:
        _update_schedules(tx, later, report)
    _review_channel_state(tx, later, report)
    _review_settings(tx, later, report)
    _withdraw_approvals(tx, later, now, report)
    # Since the backup, people may have ended these connections, or their tokens were replaced.
    if ended := tx.personal_secrets.delete(kind=CONNECTED):
        report.notes.append(f"Personal connections, which ask for a new sign-in: {ended}.")
    where = {"status": "pending", "text": Above("")}
    if held := tx.outbox.update(where, status="dead", error=MAYBE_SENT):
        report.notes.append(f"Unsent messages, set aside in /api/v1/outbox: {held}.")
    last_restore.save(tx, now, 0 if informed else now + REDELIVERY_SECONDS)
    last = replaced and chain.latest(replaced)
    facts = {"replaced": f"{last.seq}:{last.hash}" if last else None}
    chain.append(tx, DEFAULT_TENANT, "restore", chain.SAYSO, facts)
    return report


def access(tx: Tx) -> list[str]:
    """List the people to whom the database gives access, in addition to those in the settings."""
    tokens = tx.tokens.find(kind="api", expires_at=Above(clock.now()), order="created_at")
    members = tx.members.find(role=("member", "admin"))
    return [
        *(f"{t.person_id}: {t.person.role} in {t.tenant}, by the token {t.id}" for t in tokens),
        *(f"{member.channel}:{member.user}: {member.role}" for member in members),
    ]


def _keep_revocations(tx: Tx, replaced: Tx, root: Path, report: Report) -> None:
    """Carry over erasures, removals, revoked tokens and lowered roles, whatever the backup."""
    erased = {
        (entry.tenant, orjson.loads(entry.facts)["person"]): entry.actor
        for entry in replaced.audit.find(kind="erasure", order="seq")
        if not tx.audit.count(seq=entry.seq, hash=entry.hash)
    }
    for (tenant, person_id), by in erased.items():
        erasure.erase_from_copy(tx, root, tenant, person_id, by)
        report.notes.append(f"{person_id} was erased after the backup, and is erased again.")
    for member in replaced.members.find(role="removed"):
        same = {"tenant": member.tenant, "channel": member.channel, "user": member.user}
        if not tx.members.count(role="removed", **same):
            tx.members.delete(**same)
            tx.members.add(member)
            person_id = f"{member.channel}:{member.user}"
            tx.personal_secrets.delete(tenant=member.tenant, person_id=person_id)
            report.notes.append(f"{person_id} stays removed.")
    for token in replaced.tokens.find(kind="api", expires_at=0):
        if tx.tokens.update({"hash": token.hash, "expires_at": Above(0)}, expires_at=0):
            report.notes.append(f"The token {token.id} of {token.person_id} stays revoked.")
    for token in tx.tokens.find():
        later = replaced.tokens.get(hash=token.hash)
        if later and role_rank(role := later.person.role) < role_rank(token.person.role):
            tx.tokens.update({"hash": token.hash}, person=later.person)
            report.notes.append(f"The token {token.id} of {token.person_id} keeps the role {role}.")


def _keep_idempotency_keys(tx: Tx, replaced: Tx) -> None:
    """Carry over idempotency keys, so that no message or delivery is handled a second time."""
    unanswered, after = set(replaced.runs.distinct("id", status=UNFINISHED)), ""
    while page := replaced.inbox.find(key=Above(after), order="key", limit=PAGE):
        known = set(tx.inbox.distinct("key", key=tuple(row.key for row in page)))
        tx.inbox.add(*(r for r in page if r.key not in known and r.run_id not in unanswered))
        after = page[-1].key
    for schedule_id in tx.schedules.distinct("id"):
        known = set(tx.occurrences.distinct("key", schedule_id=schedule_id))
        handled = replaced.occurrences.find(schedule_id=schedule_id)
        tx.occurrences.add(*(occurrence for occurrence in handled if occurrence.key not in known))


def _review_settings(tx: Tx, later: Tx | None, report: Report) -> None:
    """Keep the console's latest settings, so that a restore brings back no rule or old key."""
    entries = tx.stored_settings.find(order="position")
    if later and (latest := later.stored_settings.find(order="position")) != entries:
        for entry in entries:
            tx.stored_settings.delete(kind=entry.kind, name=entry.name)
        tx.stored_settings.add(*latest)
        report.notes.append("The settings made in the console stay as they were last changed.")
    elif entries and not later:
        names = ", ".join(f"{entry.kind}.{entry.name}" for entry in entries)
        report.notes.append(f"Settings made in the console, which may have changed since: {names}.")


def _review_channel_state(tx: Tx, later: Tx | None, report: Report) -> None:
    """Keep each channel's latest state, since encryption keys must not go back in time."""
    current = later.channel_state.distinct("channel") if later else []
    for channel in current:
        assert later
        tx.channel_state.delete(channel=channel)
        tx.channel_state.add(*later.channel_state.find(channel=channel))
    for channel in sorted(set(tx.channel_state.distinct("channel")) - set(current)):
        report.notes.append(
            f"channels.{channel} has its state from the backup. If it uses encryption, give it a "
            "new token, since its keys have changed since."
        )


def _review_access(tx: Tx, later: Tx | None, report: Report) -> None:
    """Keep only the access that the later database confirms.

    Grants and browser sessions leave no record when they end, so without it they are all deleted.
    """
    tx.pairings.delete(refused=False)
    for token in tx.tokens.find(kind=("link", "join", "browser")):
        if not (later and later.tokens.count(hash=token.hash)):
            tx.tokens.delete(hash=token.hash)
    for grant in tx.grants.find(order="created_at"):
        if later and (current := later.grants.get(id=grant.id)):
            tx.grants.delete(id=grant.id)
            tx.grants.add(current)
            continue
        tx.grants.delete(id=grant.id)
        fate = "stays revoked" if later else "may have been revoked, so its call asks again"
        report.notes.append(f"The {grant.tool} grant {grant.id} of {grant.person_id} {fate}.")
    if later is None:
        return
    for member in tx.members.find(role=("member", "admin")):
        same: Json = {"tenant": member.tenant, "channel": member.channel, "user": member.user}
        if not later.members.count(role=member.role, **same):
            tx.members.delete(**same)
            tx.members.add(*later.members.find(**same))
    for agent in tx.agents.find():
        if (now := later.agents.get(id=agent.id, name=agent.name)) and (
            lost := _lost_rights(agent, now)
        ):
            tx.agents.update({"id": agent.id}, **lost)
            report.notes.append(f"The agent {agent.name} keeps its later {' and '.join(lost)}.")
    for account in tx.accounts.find():
        if not later.accounts.count(tenant=account.tenant, person_id=account.person_id):
            tx.accounts.delete(tenant=account.tenant, person_id=account.person_id)


def _lost_rights(then: Agent, now: Agent) -> Json:
    """Return the later values of the fields through which an agent may have lost a right."""
    lost: Json = {"enabled": False} if then.enabled and not now.enabled else {}
    lost |= {"workspace": now.workspace} if then.workspace not in (None, now.workspace) else {}
    if not set(then.workspaces) <= set(now.workspaces):
        lost["workspaces"] = now.workspaces
    return lost | ({"tools": now.tools} if now.tools not in (None, then.tools) else {})


def _update_schedules(tx: Tx, later: Tx, report: Report) -> None:
    """Give each schedule the state and the secret that it had in the replaced database."""
    for schedule_id in tx.schedules.distinct("id", status=LIVE):
        if current := later.schedules.get(id=schedule_id):
            state = {
                name: getattr(current, name) for name in ("status", "next_at", "secret", "problem")
            }
            tx.schedules.update({"id": schedule_id}, **state)
        # Only pause it, since its deletion may be the mistake that the restore is meant to undo.
        else:
            paused = {"status": "paused", "next_at": None, "problem": DELETED_SINCE}
            tx.schedules.update({"id": schedule_id}, **paused)
            report.notes.append(f"The schedule {schedule_id} was deleted since, so it is paused.")


def _withdraw_approvals(tx: Tx, later: Tx | None, now: float, report: Report) -> None:
    """Make unfinished runs ask again before side effects, and clear votes on open decisions."""
    runs = tx.runs.find(status=UNFINISHED)
    for run in runs:
        if checkpoint := run.checkpoint:
            journal = tuple(
                step if step.outcome else replace(step, approved=None, basis=None)
                for step in checkpoint.journal
            )
            checkpoint = replace(checkpoint, journal=journal, permits=())
        tx.runs.update({"id": run.id}, restored=True, checkpoint=checkpoint)
    if runs:
        report.notes.append(f"Unfinished runs, which ask before any side effect: {len(runs)}.")
    for decision in tx.decisions.find(status="pending"):
        # The new `created_at` keeps an older message, fetched during catch-up, from answering it.
        tx.decisions.update({"id": decision.id}, votes=(), created_at=now)
        if not (later and later.decisions.count(id=decision.id, status="pending")):
            warned = (
                decision.kind in ("question", "budget", "connect") or MAYBE_DONE in decision.reason
            )
            reason = decision.reason if warned else sentences(MAYBE_DONE, decision.reason)
            tx.decisions.update({"id": decision.id}, reason=reason, edition=os.urandom(3).hex())
