"""Creates decisions and counts votes on them.

`ask` stores a decision and suspends its run. `decide` records a vote. The vote, the updated cards
and the run's return to its queue all commit together.
"""

import os
from dataclasses import dataclass, replace
from typing import cast

import orjson

from sayso.runtime.approvals import briefings, call_audit, cards, grants, notices, voters
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core import provenance
from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, NotFound, Refused
from sayso.runtime.core.i18n import Text, sentences, with_full_stop
from sayso.runtime.core.records import (
    Choice,
    Decision,
    DecisionKind,
    DecisionStatus,
    Outcome,
    Policy,
    Run,
    RunRef,
    Scope,
    Step,
    Vote,
)
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import WEB, Json, Person, digest
from sayso.runtime.models.projection import clip
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Below
from sayso.runtime.runs import budget, lifecycle, results
from sayso.runtime.unit_of_work import UnitOfWork

MAX_REASON = 1000
_STATUS: dict[Choice, DecisionStatus] = {
    "approve": "approved",
    "deny": "denied",
    "retry": "retried",
    "done": "done",
    "continue": "continued",
    "abandon": "abandoned",
    "answer": "answered",
}


@dataclass(frozen=True, slots=True)
class Question:
    """A decision that a run needs, before it is stored."""

    kind: DecisionKind
    reason: str
    policy: Policy
    step: Step | None = None  # The call that the decision is about, if any.
    diff: str | None = None
    summary: str | None = None
    contained: bool = False
    once: bool = False
    service: str | None = None  # The service at which the asker must sign in.


def ask(work: UnitOfWork, run: Run, question: Question) -> None:
    """Store a decision, post its cards and suspend the run.

    If too few people could ever approve the call, it is denied at once instead.
    """
    root, decision = _new_decision(work, run, question)
    if question.step and (why := voters.why_unapprovable(work, decision)):
        _deny_without_asking(work, run, question.step, why)
    else:
        _open(work, run, root, decision, question.step)


def ask_instead(work: UnitOfWork, run: Run, question: Question, replaced: Decision) -> Decision:
    """Withdraw a request, and ask about its edited call in its place. The run keeps waiting."""
    root, decision = _new_decision(work, run, question)
    notices.keep_escalation(work, decision, replaced)
    if why := voters.why_unapprovable(work, decision):
        raise Invalid(Text("That edit leaves too few approvers: {why}.", why=why))
    edit, call = decision.edit, decision.call
    assert edit and call
    # The entry of each request holds its whole call. This one holds what the editor wrote.
    written = {name: call.arguments.get(name) for name in edit.changed}
    facts: Json = {"run": run.id, "call": call.id, "tool": call.tool}
    facts |= {"request": replaced.id, "replacedBy": decision.id}
    text = orjson.dumps(written).decode()
    work.audit("edit", edit.editors[-1], tenant=run.tenant, text=text, **facts)
    decision.cards, replaced.replaced_by = replaced.cards, decision.id
    work.tx.decisions.update({"id": replaced.id}, replaced_by=decision.id)
    lifecycle.settle(work, run, replaced, "void")
    _open(work, run, root, decision, question.step)
    return decision


def lock_for_edit(work: UnitOfWork, decision_id: str, by: Person) -> tuple[Run, Decision, Step]:
    """Lock an open request that this person may edit. Returns it with its run and its call."""
    run, decision = _lock_as_voter(work, decision_id, by)
    _check_may_decide_now(work, decision, by)
    if why := cards.why_not_editable(decision):
        raise Invalid(why)
    assert run.checkpoint  # The call is in its journal.
    return run, decision, next(s for s in run.checkpoint.journal if _digest(s) == decision.digest)


def _new_decision(work: UnitOfWork, run: Run, question: Question) -> tuple[Run, Decision]:
    """Return the person's own run, and a decision that is not stored yet."""
    timeout = work.limits.approval_timeout
    step, reason = question.step, question.reason
    root, child = run, None
    if run.callers:  # A sub-agent's question is shown in the person's own session.
        root = work.lock_run(run.callers[0].run_id, run.callers[0].session_id)
        child = RunRef(run.id, run.session_id)
        reason = sentences(
            reason, Text("A sub-agent asks, whose task is “{task}”.", task=clip(run.content, 200))
        )
    decision = Decision(
        id=os.urandom(12).hex(),
        tenant=run.tenant,
        session_id=root.session_id,
        run_id=root.id,
        child=child,
        kind=question.kind,
        call=work.secrets.mask_call(step.call) if step else None,
        digest=_digest(step) if step else None,
        diff=question.diff and work.secrets.mask(question.diff),
        summary=question.summary and work.secrets.mask(question.summary),
        reason=work.secrets.mask(reason),
        contained=question.contained,
        once=question.once,
        edit=step.edit if step else None,
        asker=run.sender,
        asked_of=run.sender_id if question.kind == "question" else None,
        service=question.service,
        policy=question.policy,
        cards=(),
        created_at=work.now,
        expires_at=work.now + timeout,
    )
    notices.set_deadlines(work, decision)
    return root, decision


def _open(work: UnitOfWork, run: Run, root: Run, decision: Decision, step: Step | None) -> None:
    """Store and audit a decision, post its cards and suspend the run."""
    decision.briefing = briefings.for_decision(work, run, root, decision)
    chats = (*notices.destinations(work, root, decision), *decision.cards)
    decision.cards = tuple(dict.fromkeys(chats))
    decision.warnings = notices.delivery_warnings(work, root, decision)
    policy = decision.policy
    facts: Json = {"request": decision.id, "about": decision.kind, "quorum": policy.quorum}
    facts |= {"approvers": voters.named_approvers(decision), "selfApproval": policy.self_approval}
    if step:
        call_audit.record_call(work, run, step, "request", **facts)
    else:
        work.audit("request", run.sender, run=run.id, **facts)
    lifecycle.suspend(work, run, decision)


def decide_by_button(work: UnitOfWork, data: str, by: Person) -> Decision:
    """Vote with the data of a card's button, which is `CHOICE:ID` or `CHOICE:ID:EDITION`.

    Restoring a backup gives each open card a new edition, so that its old buttons stop working.
    """
    choice, _, target = data.partition(":")
    decision_id, _, edition = target.partition(":")
    found = work.tx.decisions.get(id=decision_id, tenant=by.tenant)
    if found and found.status == "pending" and edition != (found.edition or ""):
        raise Conflict("That button is from before a restore. Read the card again, then decide.")
    if found and (answer := cards.answers(found).get(choice)):
        return decide(work, decision_id, by, "answer", answer)
    if choice in cards.GRANTS:
        return decide(work, decision_id, by, "approve", grant=cast(Scope, choice))
    return decide(work, decision_id, by, cast(Choice, choice))


def decide(
    work: UnitOfWork,
    decision_id: str,
    by: Person,
    choice: Choice,
    reason: str = "",
    grant: Scope | None = None,
    downstream_token: str | None = None,
) -> Decision:
    """Record a vote. If it settles the decision, queue the run again or stop it.

    If the voter is the asker, their `downstream_token` replaces the one that the run has.
    """
    run, decision = _lock_as_voter(work, decision_id, by)
    _check_vote(work, decision, by, choice, grant)
    reason = work.secrets.mask(reason.strip())
    if choice != "answer" and len(reason) > MAX_REASON:
        raise Invalid(
            Text(
                "Nothing was decided, as the reason is over {count} characters.",
                count=f"{MAX_REASON:,}",
            )
        )
    if choice == "answer" and not reason:
        raise Invalid("The answer is empty.")
    decision.votes = (
        *voters.valid_votes(work, decision),
        Vote(by.id, by.name, choice, reason, grant),
    )
    # The answer to a question is a message, which must not outlast its conversation.
    audited = "" if decision.kind == "question" else reason
    work.audit("vote", by, tenant=run.tenant, text=audited, request=decision.id, choice=choice)
    if downstream_token and (by.id, by.tenant) == (run.sender_id, run.tenant):
        _replace_downstream_token(work, run, downstream_token)
    # Only a choice that lets a call run needs a quorum.
    if choice in ("approve", "retry") and len(decision.votes) < decision.policy.quorum:
        _show_votes(work, decision)
        return decision
    lifecycle.settle(work, run, decision, _STATUS[choice])
    if choice == "abandon" or (choice, decision.kind) == ("deny", "budget"):
        why = (
            Text("Stopped by {name}.", name=by.name)
            if choice == "deny"
            else Text("Abandoned by {name}.", name=by.name)
        )
        lifecycle.cancel(work, run, why)
        return decision
    if decision.kind == "budget":
        for agent in work.tx.agents.find(id=work.lock_session(run.session_id).agent_id):
            budget.extend(work, by, run.sender, agent)
    _resume(work, run, decision)
    return decision


def resume_after_sign_in(work: UnitOfWork, decision_id: str) -> None:
    """Settle a "connect" decision whose asker has signed in, and queue its run again."""
    if decision := notices.lock_pending(work, decision_id, kind="connect"):
        run = _waiting_run(work, decision)
        decision.votes = (Vote(decision.asker.id, decision.asker.name, "approve"),)
        lifecycle.settle(work, run, decision, "approved")
        work.requeue(run)  # The journal stays as it is, because a sign-in approves no call.


def check_unconditional(words: str) -> None:
    """Refuse an approval that was typed with more words, which may be meant as a condition."""
    if words.strip():
        raise Invalid(
            "Nothing was approved. An approval runs exactly what the card shows, and words after "
            "it cannot change that. To have something else done, deny it and give those words "
            "as the reason."
        )


def record_refusal(work: UnitOfWork, by: Person, attempt: str, refusal: Refused) -> None:
    """Audit a refused vote.

    Call this after the vote has been rolled back, or the entry is lost too.
    """
    why = type(refusal).__name__.lower()
    work.audit("vote_refused", by, text=attempt[:200], why=why)


def recount(work: UnitOfWork, tenant: str, erased: str | None = None) -> None:
    """Drop votes that no longer count, and deny decisions that can no longer reach their quorum.

    Call this after a person is removed or erased, or after two accounts are linked.
    """
    for found in work.tx.decisions.find(tenant=tenant, status="pending", asked_of=None):
        if found.policy == Policy():
            # Under the default policy the first vote settles a decision, so a pending one has no
            # votes. The operator can always decide it.
            continue
        if (decision := notices.lock_pending(work, found.id)) is None:
            continue
        run = _waiting_run(work, decision)
        before = decision.votes
        decision.votes = tuple(
            v for v in voters.valid_votes(work, decision) if v.person_id != erased
        )
        for vote in (vote for vote in before if vote not in decision.votes):
            work.audit("vote_lapsed", SAYSO, tenant=tenant, request=found.id, person=vote.person_id)
        if why := voters.why_unapprovable(work, decision):
            decision.votes += (Vote(SAYSO, "Sayso", "deny", with_full_stop(why)),)
            lifecycle.settle(work, run, decision, "denied")
            _resume(work, run, decision)
        elif before != decision.votes:
            _show_votes(work, decision)


def expire(work: UnitOfWork, decision_id: str) -> None:
    """Expire a decision that nobody made in time, and stop its run."""
    if decision := notices.lock_pending(work, decision_id, expires_at=Below(work.now)):
        run = _waiting_run(work, decision)
        lifecycle.settle(work, run, decision, "expired")
        if decision.kind == "connect":
            lifecycle.cancel(
                work, run, "The account was not connected in time, so this was stopped."
            )
        else:
            lifecycle.cancel(work, run, "Nobody decided in time, so this was stopped.")


def _replace_downstream_token(work: UnitOfWork, run: Run, token: str) -> None:
    """Give a fresh token to the waiting run, and to the runs that delegated down to it."""
    encrypted = work.config.cipher.encrypt(token)
    for ref in run.callers:
        work.change(work.lock_run(ref.run_id, ref.session_id), downstream_token=encrypted)
    work.change(run, downstream_token=encrypted)


def _deny_without_asking(work: UnitOfWork, run: Run, step: Step, why: str) -> None:
    outcome = Outcome(False, f"Denied: {why}. The call did not run.", failure="denied")
    call_audit.record_call(work, run, step, "refusal", why=why, status=outcome.status)
    results.announce_result(work, run, step, outcome)
    checkpoint = run.checkpoint
    assert checkpoint  # The step is from its journal.
    journal = (
        replace(s, outcome=outcome) if s.call == step.call else s for s in checkpoint.journal
    )
    work.move(run, Status.QUEUED, checkpoint=replace(checkpoint, journal=tuple(journal)))
    work.wake(run.session_id)


def _show_votes(work: UnitOfWork, decision: Decision) -> None:
    work.tx.decisions.update({"id": decision.id}, votes=decision.votes)
    cards.show(work, decision)


def _resume(work: UnitOfWork, run: Run, decision: Decision) -> None:
    """Write the settled decision into the run's journal, and queue the run again."""
    if run.checkpoint:
        journal = tuple(
            _apply_to_step(work, run, step, decision) for step in run.checkpoint.journal
        )
        work.requeue(run, checkpoint=replace(run.checkpoint, journal=journal))


def _waiting_run(work: UnitOfWork, decision: Decision) -> Run:
    """Lock and return the run that waits for the decision.

    For a sub-agent, lock the person's own session before the sub-agent's.
    """
    work.lock_session(decision.session_id)
    asking = decision.child or decision
    return work.lock_run(asking.run_id, asking.session_id)


def _lock_as_voter(work: UnitOfWork, decision_id: str, by: Person) -> tuple[Run, Decision]:
    """Lock a decision that this person may know of, and return it with the run that waits."""
    found = work.tx.decisions.get(id=decision_id)
    if not (found and by.reaches(found.tenant)) or (
        by.channel == WEB and not voters.may_know_of(work.tx, by, found)
    ):
        raise NotFound("There is no such request.")
    identity.lock_as_actor(work.tx, by)
    run = _waiting_run(work, found)
    # Read it again, now that it is locked.
    return run, work.tx.decisions.get(id=decision_id) or found


def _check_may_decide_now(work: UnitOfWork, decision: Decision, by: Person) -> None:
    if not voters.may_vote(work.tx, by, decision):
        if not decision.policy.self_approval and by.id in decision.askers - {decision.asker.id}:
            raise Forbidden("You edited this call, so someone else must decide it.")
        if decision.asked_of:
            raise Forbidden(Text("This question is for {name}.", name=decision.asker.name))
        who = ", ".join(voters.named_approvers(decision))
        if not decision.policy.approvers:
            who = Text("an admin or {who}", who=who) if who else Text("an admin")
        if not decision.policy.self_approval:
            raise Forbidden(Text("Only {who} other than the asker can decide this.", who=who))
        raise Forbidden(Text("Only {who} can decide this.", who=who))
    if decision.status != "pending":
        raise Conflict(Text("Already settled. {outcome}.", outcome=cards.outcome(decision)))
    if decision.expires_at <= work.now:
        raise Conflict("This request has expired.")


def _check_vote(
    work: UnitOfWork, decision: Decision, by: Person, choice: Choice, grant: Scope | None
) -> None:
    _check_may_decide_now(work, decision, by)
    if choice not in (choices := cards.CHOICES[decision.kind]):
        raise Invalid(Text("The choices here are: {choices}.", choices=", ".join(choices)))
    if grant and (choice != "approve" or grant not in decision.offers):
        raise Invalid("This request can be approved only for this once.")
    own = identity.accounts(work.tx, decision.tenant, by.id)
    if any(v.person_id in own and v.choice == choice for v in voters.valid_votes(work, decision)):
        raise Conflict("Your vote is already counted.")


def _apply_to_step(work: UnitOfWork, run: Run, step: Step, decision: Decision) -> Step:
    """Return the step with the decision applied. Only the exact call that was shown is affected."""
    if _digest(step) != decision.digest:
        return step
    vote = decision.votes[-1]
    if vote.choice in ("approve", "retry"):
        step = replace(step, approved=decision.policy, basis=f"request:{decision.id}", attempts=0)
        if vote.grant:
            grants.give(work, run, step, decision.policy, scope=vote.grant)
        if step.covers_session and decision.kind == "call":
            grants.give(work, run, grants.any_call(step), decision.policy, scope="session")
        return step
    if vote.choice == "done":
        outcome = Outcome(True, f"{vote.name} confirms that this call ran. Its output was lost.")
    elif vote.choice == "answer":
        offered = vote.reason in map(str.strip, cards.answers(decision).values())
        # An offered choice was written by a model, so its URLs are not trusted.
        links = () if offered else provenance.find_links(vote.reason)
        outcome = Outcome(True, f"{vote.name} answers: {vote.reason}", links=links)
    elif decision.kind == "connect":
        why = f"The user chose not to connect their account at {decision.service}"
        text = f"{why}, so the call did not run. {vote.reason}".strip()
        outcome = Outcome(False, text, failure="not_run")
    else:
        reason = f" Reason: {vote.reason}" if vote.reason else ""
        # This wording keeps a model from mistaking the denial for a lack of permissions.
        who = "The user" if vote.person_id == run.sender_id else f"The approver {vote.name}"
        why = "It cannot be approved" if vote.person_id == SAYSO else f"{who} chose not to allow it"
        text = f"The {decision.kind} was denied. {why}, so it did not run.{reason}"
        outcome = Outcome(False, text, failure="denied")
    results.announce_result(work, run, step, outcome)
    return replace(step, outcome=outcome)


def _digest(step: Step) -> str:
    return digest(step.call.id, step.call.tool, step.call.arguments)
