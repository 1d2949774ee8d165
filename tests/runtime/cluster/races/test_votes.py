"""Two transactions that decide, or change, the same request."""

from dataclasses import replace

import pytest

from sayso.runtime.admin import membership, tokens
from sayso.runtime.approvals import cards, notices
from sayso.runtime.core.errors import Conflict, Forbidden
from sayso.runtime.core.records import Escalation, OutboxMessage
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import OPERATOR, Address
from sayso.runtime.runs import control, decisions
from tests.fakes.model import call
from tests.support.races import (
    ANN,
    BOB,
    CAT,
    CHAT_ADMIN,
    CHAT_MEMBER,
    MAX,
    both_orders,
    kinds,
    message,
)

NEEDS_TWO = call("remember", fact="Two.")
ELSEWHERE = Address("chat", "elsewhere", private=True)


def vote(decision, by, choice="approve", **more):
    return lambda work: decisions.decide(work, decision.id, by, choice, **more)


def cancel(run):
    return lambda work: control.cancel(work, run.session_id, OPERATOR)


def remove(person):
    return lambda work: membership.remove(work, OPERATOR, person.id)


def copy_card(decision):
    return lambda work: notices.copy_to(work, decision, CHAT_ADMIN, ELSEWHERE)


async def buttons_left(races, decision):
    slots = cards.slots(await races.fresh("decisions", decision))
    return [post.slot for post in await races.find("outbox", slot=slots) if post.buttons]


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("approve", "approve", "approved"),
        ("approve", "deny", "approved"),
        ("deny", "approve", "denied"),
    ],
)
async def test_the_first_of_two_votes_settles_the_request(races, first, second, status):
    _, decision = await races.request()
    outcomes = await races.run(vote(decision, ANN, first), vote(decision, BOB, second))
    assert kinds(*outcomes) == (None, Conflict) and "Already settled" in str(outcomes[1])
    decision = await races.fresh("decisions", decision)
    assert (decision.status, [v.person_id for v in decision.votes]) == (status, [ANN.id])
    await races.work_off()
    assert len(await races.audited("execution")) == (status == "approved")
    assert not races.collided


async def test_two_votes_make_a_quorum_of_two(races):
    run, decision = await races.request(NEEDS_TWO)
    counted, settled = await races.run(vote(decision, ANN), vote(decision, BOB))
    assert (counted.status, settled.status) == ("pending", "approved")
    assert (await races.fresh("runs", run)).status == Status.QUEUED


async def test_one_person_voting_twice_makes_no_quorum(races):
    _, decision = await races.request(NEEDS_TWO)
    assert kinds(*await races.run(vote(decision, ANN), vote(decision, ANN))) == (None, Conflict)
    assert len((await races.fresh("decisions", decision)).votes) == 1


@both_orders
async def test_a_vote_against_an_expiry(races, swapped):
    run, decision = await races.request()

    def expire(work):
        work.now = decision.expires_at + 1
        decisions.expire(work, decision.id)

    voted, expired = await races.run(vote(decision, ANN), expire, swapped=swapped)
    assert kinds(voted, expired) == (Conflict if swapped else None, None)
    stored = await races.fresh("decisions", decision), await races.fresh("runs", run)
    expected = ["expired", Status.CANCELLED] if swapped else ["approved", Status.QUEUED]
    assert [one.status for one in stored] == expected
    assert not races.collided


@both_orders
async def test_a_vote_against_a_cancel(races, swapped):
    run, decision = await races.request()
    outcomes = await races.run(vote(decision, ANN), cancel(run), swapped=swapped)
    assert kinds(*outcomes) == (Conflict if swapped else None, None)
    assert (await races.fresh("decisions", decision)).status == ("void" if swapped else "approved")
    assert (await races.fresh("runs", run)).status == Status.CANCELLED


@both_orders
@pytest.mark.parametrize("removed", [ANN, MAX], ids=["giver", "grantee"])
async def test_no_grant_outlives_a_removal(races, removed, swapped):
    _, decision = await races.request()
    outcomes = await races.run(
        vote(decision, ANN, grant="always"), remove(removed), swapped=swapped
    )
    refusal = Forbidden if removed == ANN else Conflict
    assert kinds(*outcomes) == (refusal if swapped else None, None)
    assert await races.find("grants") == []


@both_orders
async def test_no_grant_outlives_its_givers_token(races, swapped):
    _, token = await races.write(
        lambda w: tokens.create(w.tx, OPERATOR, "ann", "default", "approver")
    )
    _, decision = await races.request()
    outcomes = await races.run(
        vote(decision, ANN, grant="always"),
        lambda work: tokens.withdraw(work.tx, OPERATOR, token.id),
        swapped=swapped,
    )
    assert kinds(*outcomes) == (Forbidden if swapped else None, None)
    assert await races.find("grants") == []


@both_orders
@pytest.mark.parametrize("change", ["link", "removal"])
async def test_a_quorum_against_a_change_that_voids_its_first_vote(races, change, swapped):
    _, decision = await races.request(NEEDS_TWO)
    await races.write(vote(decision, ANN))

    def link(work):
        membership.link(work, OPERATOR, ANN.id, BOB.id)

    voids = link if change == "link" else remove(ANN)
    _, changed = await races.run(vote(decision, BOB), voids, swapped=swapped)
    decision = await races.fresh("decisions", decision)
    assert kinds(changed) == (None,)
    assert (decision.status, len(decision.votes)) == (
        ("pending", 1) if swapped else ("approved", 2)
    )


async def test_a_recount_keeps_a_vote_that_is_cast_meanwhile(races):
    _, decision = await races.request(NEEDS_TWO)
    await races.run(vote(decision, ANN), remove(ANN))
    assert (await races.fresh("decisions", decision)).votes == ()
    await races.run(vote(decision, BOB), lambda w: membership.link(w, OPERATOR, CAT.id, "web:dan"))
    assert [v.person_id for v in (await races.fresh("decisions", decision)).votes] == [BOB.id]


@both_orders
async def test_a_typed_answer_against_a_button(races, swapped):
    run, decision = await races.request(
        call("ask_user", question="Which?", choices=["Red", "Blue"])
    )
    button = f"{next(iter(cards.answers(decision)))}:{decision.id}"
    typed, pressed = await races.run(
        message("Green", session_id=run.session_id),
        lambda work: decisions.decide_by_button(work, button, MAX),
        swapped=swapped,
    )
    assert kinds(typed, pressed) == (None, None if swapped else Conflict)
    [answer] = (await races.fresh("decisions", decision)).votes
    assert answer.reason == ("Red" if swapped else "Green")
    assert (typed.id != run.id) == swapped  # Words that come too late are a new message.


async def test_two_nodes_send_one_reminder(races):
    _, decision = await races.request(sender=CHAT_MEMBER)

    def remind(work):
        notices.send_reminder(work, decision.id)

    before = len(await races.find("outbox"))
    await races.run(remind, remind)
    assert len(await races.find("outbox")) == before + 1


async def test_two_nodes_escalate_once(races):
    _, decision = await races.request(sender=CHAT_MEMBER)
    policy = replace(decision.policy, escalation=Escalation(60, ("chat:9",)))
    await races.change("decisions", {"id": decision.id}, policy=policy, escalate_at=1)

    def escalate(work):
        notices.escalate(work, decision.id)

    await races.run(escalate, escalate)
    assert races.waited and len(await races.audited("escalated")) == 1
    assert [message.address.chat for message in await races.find("outbox")].count("9") == 1


@both_orders
async def test_a_card_that_is_copied_during_a_vote_keeps_no_buttons(races, swapped):
    _, decision = await races.request(sender=CHAT_MEMBER)
    outcomes = await races.run(copy_card(decision), vote(decision, CHAT_ADMIN), swapped=swapped)
    assert kinds(*outcomes) == (None, None)
    assert await buttons_left(races, decision) == []


async def test_two_cards_that_cannot_be_delivered_leave_two_warnings(races):
    _, decision = await races.request()

    def undelivered(chat):
        address = Address("chat", chat)
        fields = {"tenant": "default", "session_id": None, "text": "", "created_at": 0}
        post = OutboxMessage(slot=f"{decision.id}.0", lane=address.key, address=address, **fields)
        return lambda work: notices.report_undelivered(work, post, "Blocked")

    await races.run(undelivered("a"), undelivered("b"))
    assert len((await races.fresh("decisions", decision)).warnings) == 2


async def test_a_card_that_is_copied_while_its_sub_agent_is_cancelled_keeps_no_buttons(races):
    races.world.model.on("task", call("write_file", path="f", content="x"))
    delegate = call("delegate", agent="assistant", task="task")
    _, decision = await races.request(delegate, sender=CHAT_MEMBER)
    outcomes = await races.run(copy_card(decision), cancel(decision.child))
    assert kinds(*outcomes) == (None, None)
    assert ELSEWHERE in (await races.fresh("decisions", decision)).cards
    assert await buttons_left(races, decision) == []
