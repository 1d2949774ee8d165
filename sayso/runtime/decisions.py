"""Questions put to people. A vote, the run's requeue and the cards' updates commit together."""

import os
from dataclasses import dataclass, replace
from typing import cast

from sayso.runtime import cards, ending, provenance, results
from sayso.runtime.errors import Conflict, Forbidden, Invalid, NotFound
from sayso.runtime.ports.store import Below
from sayso.runtime.projection import clip
from sayso.runtime.records import (
    Choice,
    Decision,
    DecisionKind,
    DecisionStatus,
    Outcome,
    Policy,
    Run,
    RunRef,
    Step,
    Vote,
)
from sayso.runtime.values import WEB, Address, Person, digest
from sayso.runtime.work import Work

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
    kind: DecisionKind
    reason: str
    policy: Policy
    step: Step | None = None
    diff: str | None = None


def ask(work: Work, run: Run, question: Question, **values: object) -> None:
    """Bring the run to rest on a question."""
    step, reason = question.step, question.reason
    root, child = run, None
    if run.callers:  # A sub-agent's question is put where the person is.
        root = work.run(run.callers[0].run_id, run.callers[0].session_id)
        child = RunRef(run.id, run.session_id)
        reason += f" A sub-agent asks, whose task is “{clip(run.content, 200)}”."
    decision = Decision(
        id=os.urandom(12).hex(),
        tenant=run.tenant,
        session_id=root.session_id,
        run_id=root.id,
        child=child,
        kind=question.kind,
        call=work.deps.secrets.mask_call(step.call) if step else None,
        digest=_digest(step) if step else None,
        diff=question.diff and work.deps.secrets.mask(question.diff),
        reason=work.deps.secrets.mask(reason),
        asker=run.sender,
        asked_of=run.sender_id if question.kind == "question" else None,
        policy=question.policy,
        cards=(),
        created_at=work.now,
        expires_at=work.now + work.deps.limits.approval_timeout,
    )
    decision.cards = _destinations(work, root, decision)
    ending.rest(work, run, decision, **values)


def may_decide(person: Person, decision: Decision) -> bool:
    policy, asker = decision.policy, decision.asker
    if person.tenant != decision.tenant or (person.id == asker.id and not policy.self_approval):
        return False
    if policy.approvers:
        return person.id in policy.approvers
    if person.channel == WEB:
        return person.role != "member"
    return person.role == "admin" and person.channel == asker.channel


def may_see(person: Person, decision: Decision) -> bool:
    involved = person.id in (decision.asker.id, *decision.policy.approvers)
    return person.tenant == decision.tenant and (involved or person.role != "member")


def press(work: Work, data: str, by: Person) -> Decision:
    """Decide by a button of a card."""
    choice, _, decision_id = data.partition(":")
    found = work.tx.decisions.get(id=decision_id, tenant=by.tenant)
    if found and (answer := cards.answers(found).get(choice)):
        return decide(work, decision_id, by, "answer", answer)
    return decide(work, decision_id, by, cast(Choice, choice))


def decide(work: Work, decision_id: str, by: Person, choice: Choice, reason: str = "") -> Decision:
    found = work.tx.decisions.get(id=decision_id, tenant=by.tenant)
    if found is None or (by.channel == WEB and not may_see(by, found)):
        raise NotFound("There is no such request.")
    run = _asking(work, found)
    decision = work.tx.decisions.get(id=decision_id) or found  # As it is under the lock.
    _check_vote(work, decision, by, choice)
    reason = work.deps.secrets.mask(reason.strip())[: None if choice == "answer" else MAX_REASON]
    if choice == "answer" and not reason:
        raise Invalid("The answer is empty.")
    decision.votes += (Vote(by.id, by.name, choice, reason),)
    # Only what lets a call run needs a quorum.
    if choice in ("approve", "retry") and len(decision.votes) < decision.policy.quorum:
        work.tx.decisions.update({"id": decision.id}, votes=decision.votes)
        cards.show(work, decision)
        return decision
    ending.settle(work, run, decision, _STATUS[choice])
    if choice == "abandon":
        ending.cancel(work, run, f"Abandoned by {by.name}.")
    elif run.checkpoint:
        journal = tuple(_ruled(work, run, step, decision) for step in run.checkpoint.journal)
        work.requeue(run, checkpoint=replace(run.checkpoint, journal=journal))
    return decision


def expire(work: Work) -> float | None:
    """End the runs whose questions nobody answered. Returns when the next one is due."""
    for found in work.tx.decisions.find(status="pending", expires_at=Below(work.now), limit=100):
        run = _asking(work, found)
        if decision := work.tx.decisions.get(id=found.id, status="pending"):
            ending.settle(work, run, decision, "expired")
            ending.cancel(work, run, "Nobody decided in time, so this was stopped.")
    following = work.tx.decisions.find(status="pending", order="expires_at", limit=1)
    return following[0].expires_at if following else None


def _asking(work: Work, decision: Decision) -> Run:
    work.session(decision.session_id)
    asking = decision.child or decision
    return work.run(asking.run_id, asking.session_id)


def _check_vote(work: Work, decision: Decision, by: Person, choice: Choice) -> None:
    if not may_decide(by, decision):
        if decision.asked_of:
            raise Forbidden(f"This question is for {decision.asker.name}.")
        who = ", ".join(decision.policy.approvers) or "an admin"
        other = " other than the asker" * (not decision.policy.self_approval)
        raise Forbidden(f"Only {who}{other} can decide this.")
    if decision.status != "pending":
        raise Conflict(f"Already settled. {cards.outcome(decision)}.")
    if decision.expires_at <= work.now:
        raise Conflict("This request has expired.")
    if choice not in (choices := cards.CHOICES[decision.kind]):
        raise Invalid(f"The choices here are: {', '.join(choices)}.")
    if any(vote.person_id == by.id and vote.choice == choice for vote in decision.votes):
        raise Conflict("Your vote is already counted.")


def _ruled(work: Work, run: Run, step: Step, decision: Decision) -> Step:
    """The step as the decision leaves it. It binds only the very call that was shown."""
    if _digest(step) != decision.digest:
        return step
    vote = decision.votes[-1]
    if vote.choice in ("approve", "retry"):
        return replace(step, approved=decision.policy, attempts=0)
    if vote.choice == "done":
        outcome = Outcome(True, f"{vote.name} confirms that this call ran. Its output was lost.")
    elif vote.choice == "answer":
        outcome = Outcome(
            True, f"{vote.name} answers: {vote.reason}", links=provenance.links(vote.reason)
        )
    else:
        reason = f" Reason: {vote.reason}" if vote.reason else ""
        outcome = Outcome(False, f"Denied by {vote.name}. The {decision.kind} did not run.{reason}")
    results.announce_result(work, run, step, outcome)
    return replace(step, outcome=outcome)


def _digest(step: Step) -> str:
    return digest(step.call.id, step.call.tool, step.call.arguments)


def _destinations(work: Work, run: Run, decision: Decision) -> tuple[Address, ...]:
    """The chat that asked and the rule's own; and the approvers, if they would not see it there."""
    policy, origin = decision.policy, run.address
    addresses = [address for address in (origin, policy.notify) if address]
    alone = policy.quorum == 1 and may_decide(run.sender, decision)
    if (origin is None or origin.private) and not alone and not policy.notify:
        channel = run.sender.channel
        admins = (f"{channel}:{user}" for user in sorted(work.deps.people.admins(work.tx, channel)))
        for person_id in policy.approvers or admins:
            channel_name, _, user = person_id.partition(":")
            if channel_name != WEB and person_id != run.sender_id:
                addresses.append(Address(channel_name, user, private=True))
    return tuple(dict.fromkeys(addresses))
