"""Collects what a card tells its approvers: who they are, the request and the agent's reason."""

from sayso.runtime.approvals import voters
from sayso.runtime.core.call_words import shorten
from sayso.runtime.core.records import Briefing, Decision, Names, Run
from sayso.runtime.core.values import WEB, is_platform_group
from sayso.runtime.people import groups
from sayso.runtime.unit_of_work import UnitOfWork

QUOTED_CHARACTERS = 300
RECENT_ENTRIES = 20  # How far back to look for the agent's last words.


def for_decision(work: UnitOfWork, run: Run, root: Run, decision: Decision) -> Briefing | None:
    """`run` asks, and `root` is the person's own run. They differ if a sub-agent asks."""
    if decision.kind in ("question", "connect"):  # These are for the asker alone.
        return None
    # Whoever has just asked for a call that no rule gives to others needs no notification.
    is_at_hand = not (decision.policy.approvers or root.schedule_id) and decides_alone(
        work, decision
    )
    request = root.content
    if root.schedule_id and root.outside:  # An alert's headline is the title of its session.
        request = f"{work.lock_session(root.session_id).title}: {request}"
    return Briefing(
        approvers=() if is_at_hand else approvers(work, decision),
        request=_start_of(work, request),
        agents_reason=_start_of(work, _last_words(work, run)),
        from_chat=root.address is not None,
    )


def decides_alone(work: UnitOfWork, decision: Decision) -> bool:
    """Whether the asker's own vote is enough."""
    return decision.policy.quorum == 1 and voters.may_vote(work.tx, decision.asker, decision)


def approvers(work: UnitOfWork, decision: Decision) -> Names:
    """Return whom the card names now. A platform's group stands for its members."""
    tx, tenant = work.tx, decision.tenant
    whole_groups = voters.platform_groups(work, decision)
    ways = voters.alternatives(decision)
    named = groups.spelled_out(tx, tenant, (name for lists in ways for name in lists[0]))
    in_groups = set(groups.people_in(tx, tenant, whole_groups))
    people = [
        who
        for who in voters.eligible_voters(work, decision)
        # Where the admins decide, the holders of tokens may too, but they are not listed.
        if who in named or not (who in in_groups or who.startswith(f"{WEB}:"))
    ]
    return (*people, *whole_groups) or tuple(filter(is_platform_group, named))


def _last_words(work: UnitOfWork, run: Run) -> str:
    where = {"session_id": run.session_id, "run_id": run.id}
    stored = work.tx.entries.find(order="-seq", limit=RECENT_ENTRIES, **where)
    for entry in (*reversed(work.entries), *stored):
        message = entry.message
        is_agents = entry.run_id == run.id and entry.kind == "message"
        if is_agents and message.role == "assistant" and message.content.strip():
            return message.content
    return ""


def _start_of(work: UnitOfWork, text: str) -> str:
    return shorten(" ".join(work.secrets.mask(text).split()), QUOTED_CHARACTERS)
