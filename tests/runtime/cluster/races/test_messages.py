"""Messages that meet each other, a budget, or the transactions of their own run."""

import asyncio
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from sayso.runtime.admin import membership
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Conflict, NotFound, OverLimit
from sayso.runtime.core.states import FinishReason, Status
from sayso.runtime.core.values import OPERATOR, Message, Usage
from sayso.runtime.execution import worker
from sayso.runtime.execution.builtin_tools import Remember, RememberArguments
from sayso.runtime.execution.claim import Postponed, claim
from sayso.runtime.execution.turn import Claim
from sayso.runtime.people import memory
from sayso.runtime.runs import budget, control, decisions, edits, lifecycle, transcripts
from sayso.runtime.runs.submissions import Submission
from tests.fakes.model import Reply, call
from tests.support.races import CHAT_MEMBER, GROUP, MAX, both_orders, kinds, message

ESTIMATE = budget.MIN_PROMPT_TOKENS + budget.TYPICAL_REPLY_TOKENS  # What each message reserves.


def transcript(before="start", earlier=()):
    return transcripts.Transcript(
        earlier=earlier, instructions="", before=before, through=f"{before}+"
    )


def take(request, content="hello"):
    return lambda work: transcripts.submit_transcript(
        work, request, Submission(sender=MAX, agent=1, content=content)
    )


def take_lane(run):
    return lambda work: claim(work, run.session_id)[0]


def cancel(run):
    return lambda work: control.cancel(work, run.session_id, OPERATOR)


def complete(run):
    def job(work):
        if (now := work.lock_run(run.id, run.session_id)).status != Status.RUNNING:
            raise Conflict("The run has ended.")
        lifecycle.complete(work, now, "done", FinishReason.NORMAL)

    return job


async def delegating(races, *tasks):
    """A run that waits for its sub-agents, and their runs, each of which a worker has taken."""
    calls = [("delegate", {"agent": "assistant", "task": task}) for task in tasks]
    races.world.model.on("go", Reply(calls=calls))
    parent = await races.write(message("go"))
    await worker.do_next_run(races.engine._services, parent.session_id)
    children = await races.find("runs", status=Status.QUEUED)
    return parent, [(await races.write(take_lane(child))).run for child in children]


@pytest.mark.parametrize("scope", ["user", "agent", "tenant", "rate"])
async def test_a_hundred_requests_against_one_budget(races, scope):
    limit = {f"daily_tokens_per_{scope}": 30 * ESTIMATE}
    races.limit(**({"messages_per_minute": 30} if scope == "rate" else limit))
    now = clock.now()

    def send(number, work):
        work.now = now  # All of them fall into one minute.
        sender = MAX if scope in ("user", "rate") else replace(MAX, user=f"user{number}")
        return message(sender=sender)(work)

    outcomes = await asyncio.gather(*(races.outcome(partial(send, n)) for n in range(100)))
    assert Counter(kinds(*outcomes)) == {None: 30, OverLimit: 70}
    assert await races.reserved_tokens() == 30 * ESTIMATE


@pytest.mark.parametrize(
    "limit",
    [{f"daily_tokens_per_{scope}": ESTIMATE} for scope in ("user", "agent", "tenant")]
    + [{"messages_per_minute": 1}],
    ids=lambda limit: next(iter(limit)),
)
async def test_two_messages_do_not_both_take_the_last_of_a_budget(races, limit):
    races.limit(**limit)
    now = clock.now()

    def send(work):
        work.now = now
        return message()(work)

    assert kinds(*await races.run(send, send)) == (None, OverLimit)


async def test_linked_accounts_do_not_both_take_the_last_of_their_budget(races):
    races.limit(daily_tokens_per_user=ESTIMATE)
    await races.write(lambda work: membership.link(work, OPERATOR, MAX.id, CHAT_MEMBER.id))
    assert kinds(*await races.run(message(), message(sender=CHAT_MEMBER))) == (None, OverLimit)


async def test_messages_far_from_any_limit_do_not_wait_for_each_other(races):
    def send(conversation):
        return races.engine.write(message(conversation=conversation), order_key=conversation)

    assert kinds(*await races.run(send("a"), send("b"))) == (None, None)
    assert not races.waited


async def test_two_extensions_add_half_of_the_limit_once(races):
    races.limit(daily_tokens_per_user=1000)
    [agent] = await races.find("agents")
    await races.write(lambda work: budget.spend(work, MAX, agent, Usage(1000)))

    def extend(work):
        budget.extend_for(work, OPERATOR, MAX.id, agent)

    assert kinds(*await races.run(extend, extend)) == (None, NotFound)
    assert sum(row.extra for row in await races.find("spending")) == budget.EXTENSION


@pytest.mark.parametrize(
    "limits", [{}, {"daily_tokens_per_user": ESTIMATE}], ids=["roomy", "tight"]
)
async def test_the_same_message_twice_has_one_run(races, limits):
    races.limit(**limits)
    first, second = await races.run(*[message(client_message_id="m1")] * 2)
    assert kinds(first, second) == (None, None) and first.id == second.id
    assert len(await races.find("sessions")) == 1 and await races.reserved_tokens() == ESTIMATE


@pytest.mark.parametrize("before", [None, "DELETE FROM inbox"])
async def test_a_refused_message_that_is_sent_again_twice_has_one_new_run(races, before):
    send = message(client_message_id="m1")
    races.limit(max_queued_per_session=0)
    assert (await races.write(send)).refused
    races.limit(max_queued_per_session=5)
    first, second = await races.run(send, send, before=before)
    assert first.id == second.id and len(await races.find("runs", status=Status.QUEUED)) == 1


async def test_the_same_chat_completion_request_twice_has_one_run(races):
    first, second = await races.run(take(transcript()), take(transcript()))
    assert first.id == second.id and len(await races.find("runs")) == 1


async def test_a_chat_completion_that_answers_too_late_is_a_new_message(races):
    run, decision = await races.request(call("ask_user", question="Which?"))
    await races.write(lambda work: work.set_idempotency_key("reply/card", run))
    request = transcript("card", [Message("assistant", decision.id)])
    _, typed = await races.run(
        lambda work: decisions.decide(work, decision.id, MAX, "answer", "Red"),
        take(request, "Green"),
    )
    assert kinds(typed) == (None,) and typed.content == "Green"


async def test_two_first_messages_of_a_conversation_share_a_session(races):
    first, second = await races.run(*[message(conversation="c")] * 2)
    [session] = await races.find("sessions")
    assert first.session_id == second.session_id and session.turns == 2


@pytest.mark.parametrize("named_by", ["conversation", "session_id"])
async def test_two_messages_do_not_both_take_a_sessions_last_turn(races, named_by):
    races.limit(max_turns_per_session=2)
    run = await races.write(message(conversation="c"))
    send = message(**{named_by: "c" if named_by == "conversation" else run.session_id})
    assert kinds(*await races.run(send, send)) == (None, Conflict)


async def test_two_messages_to_a_worn_out_chat_start_one_fresh_session(races):
    races.limit(max_turns_per_session=2)
    send = message(sender=CHAT_MEMBER, address=GROUP)
    old, _ = await races.write(send), await races.write(send)
    first, second = await races.run(send, send)
    assert old.session_id != first.session_id == second.session_id
    assert len(await races.find("outbox")) == 1


async def test_two_workers_do_not_both_take_a_run(races):
    run = await races.write(message())
    first, second = await races.run(take_lane(run), take_lane(run))
    assert (type(first), type(second), races.waited) == (Claim, Postponed, False)


@both_orders
async def test_an_answer_against_a_cancel(races, swapped):
    run = (await races.write(take_lane(await races.write(message())))).run
    outcomes = await races.run(complete(run), cancel(run), swapped=swapped)
    assert kinds(*outcomes) == ((Conflict, None) if swapped else (None, Conflict))
    assert (await races.fresh("runs", run)).status == ("CANCELLED" if swapped else "COMPLETED")
    assert await races.reserved_tokens() == 0
    assert not races.collided


async def test_two_instructions_both_reach_their_run(races):
    run = await races.write(message())

    def steer(instruction):
        return lambda work: control.steer(work, run.session_id, MAX, instruction)

    await races.run(steer("one"), steer("two"))
    assert (await races.fresh("runs", run)).steering == ("one", "two")


async def test_a_resume_sees_a_pause_that_is_under_way(races):
    run = await races.write(message())
    outcomes = await races.run(
        lambda work: control.pause(work, run.session_id, MAX),
        lambda work: control.resume(work, run.session_id, MAX),
    )
    assert kinds(*outcomes) == (None, None)
    assert (await races.fresh("runs", run)).status == Status.QUEUED


async def test_deleting_a_message_leaves_the_answer_that_has_just_come(races):
    run = (await races.write(take_lane(await races.write(message())))).run
    await races.change("runs", {"id": run.id}, address=GROUP)
    _, found = await races.run(
        complete(run), lambda w: edits.unanswered_run(w, GROUP, "m1", run.id)
    )
    assert found is None


async def test_two_sub_agents_that_end_together_both_report_back(races):
    parent, children = await delegating(races, "left", "right")
    await races.run(*map(complete, children))
    parent = await races.fresh("runs", parent)
    assert parent.status == Status.QUEUED
    assert [step.outcome.text for step in parent.checkpoint.journal] == ["done", "done"]
    assert not races.collided


@pytest.mark.parametrize(
    ("swapped", "before"),
    [(False, None), (True, None), (False, "FROM entries|FROM outbox")],
    ids=["end first", "cancel first", "deadlock"],
)
async def test_a_sub_agents_end_against_its_parents_cancel(races, swapped, before):
    parent, [child] = await delegating(races, "task")
    await races.change("runs", {"id": child.id}, address=GROUP)  # So that its end has a post.
    ended, stopped = await races.run(
        complete(child), cancel(parent), swapped=swapped, before=before
    )
    assert kinds(stopped) == (None,)
    assert (await races.fresh("runs", parent)).status == Status.CANCELLED
    assert (await races.fresh("runs", child)).status == ("CANCELLED" if ended else "COMPLETED")
    assert len(await races.find("events", run_id=parent.id, type="tool_call_end")) == 1
    assert await races.reserved_tokens() == 0


async def test_two_facts_do_not_both_take_the_last_place(races, monkeypatch):
    monkeypatch.setattr(memory, "MAX_FACTS", 1)
    run = await races.write(message())

    def remember(fact):
        return lambda work: Remember().apply(RememberArguments(fact=fact), work, run, None)

    assert kinds(*await races.run(remember("Tea."), remember("Coffee."))) == (None, OverLimit)
