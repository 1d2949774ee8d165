"""Schedules that are made, fired and changed at the same time, and the agents that run them."""

from functools import partial

import pytest

from sayso.runtime.admin import agents, membership
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Conflict, Forbidden, NotFound, OverLimit
from sayso.runtime.core.records import When
from sayso.runtime.core.values import OPERATOR, new_id
from sayso.runtime.runs import decisions, sessions
from sayso.runtime.schedules import operations, scheduler, webhooks
from tests.fakes.model import call
from tests.support.races import ANN, CHAT_MEMBER, GROUP, MAX, both_orders, kinds, message

HOURLY, WEBHOOK = When("UTC", cron="0 * * * *"), When("UTC")


def create(when=HOURLY, by=MAX, agent_id=1, address=None):
    def job(work):
        agent = work.tx.agents.get(id=agent_id)
        session = sessions.create(work, agent, owner=by.id, conversation=None, workspace=None)
        return operations.create(work, new_id()[-12:], by, "go", when, session, address)

    return job


def create_agent(name):
    return lambda work: agents.create(work, OPERATOR, {"name": name})


def rename_agent(agent, name):
    return lambda work: agents.update(work, OPERATOR, agent.id, {"name": name}, ())


def delete_agent(agent):
    return lambda work: agents.delete(work, OPERATOR, agent.id, ())


def manage(act, schedule):
    return lambda work: act(work, MAX, schedule.id)


def deliver(schedule, key):
    return partial(webhooks._accept, schedule.id, key, b"{}")


async def due(races, schedule):
    """Make the schedule due. Returns it as the timer would read it, with its occurrence."""
    await races.change("schedules", {"id": schedule.id}, next_at=clock.now() - 1)
    schedule = await races.fresh("schedules", schedule)
    return schedule, races.engine._scheduler._tick(schedule)


async def test_two_nodes_fire_an_occurrence_once(races):
    fire = partial(scheduler._fire, *await due(races, await races.write(create())))
    assert await races.run(fire, fire) == (True, False)
    assert not races.waited
    assert await races.write(fire) and len(await races.find("runs")) == 1


@both_orders
@pytest.mark.parametrize("act", [operations.pause, operations.delete])
async def test_firing_against_a_pause_or_a_deletion(races, act, swapped):
    schedule, tick = await due(races, await races.write(create()))
    fire = partial(scheduler._fire, schedule, tick)
    assert kinds(*await races.run(fire, manage(act, schedule), swapped=swapped)) == (None, None)
    await races.write(fire)  # The timer comes back to a schedule that was locked.
    assert len(await races.find("runs")) == (0 if swapped else 1)
    left = [(one.status, one.next_at) for one in await races.find("schedules")]
    assert left == ([("paused", None)] if act is operations.pause else [])


async def test_a_pause_does_not_revive_a_single_time_that_is_firing(races):
    schedule, tick = await due(races, await races.write(create(When("UTC", at=clock.now() + 60))))
    fire = partial(scheduler._fire, schedule, tick)
    assert kinds(*await races.run(fire, manage(operations.pause, schedule))) == (None, Conflict)
    assert (await races.fresh("schedules", schedule)).status == "done"


async def test_skipping_an_occurrence_does_not_undo_a_pause(races):
    schedule, tick = await due(races, await races.write(create()))
    skip = partial(scheduler._skip, schedule, tick, Conflict("Busy."))
    await races.run(manage(operations.pause, schedule), skip)
    assert (await races.fresh("schedules", schedule)).next_at is None


async def test_a_schedule_does_not_overlap_a_run_that_is_approved_as_it_fires(races):
    races.world.model.on("go", call("remember", fact="Tea."))
    schedule = await races.write(create())
    await races.write(partial(scheduler._fire, *await due(races, schedule)))
    await races.work_off()
    [decision] = await races.find("decisions")
    fired, _ = await races.run(
        partial(scheduler._fire, *await due(races, schedule)),
        lambda work: decisions.decide(work, decision.id, ANN, "approve"),
        before="UPDATE schedules",
    )
    assert kinds(fired) == (Conflict,) and len(await races.find("runs")) == 1


async def test_firing_leaves_alone_a_chat_that_turns_to_another_agent(races):
    other = await races.write(create_agent("other"))
    await races.write(message(sender=CHAT_MEMBER, address=GROUP))
    schedule = await races.write(create(by=CHAT_MEMBER, address=GROUP))
    _, said = await races.run(
        partial(scheduler._fire, *await due(races, schedule)),
        message(sender=CHAT_MEMBER, address=GROUP, agent=other.id),
        before="FROM sessions.*FOR UPDATE",
    )
    [session] = await races.find("sessions", conversation=GROUP.key, open=True)
    assert session.id == said.session_id


async def test_the_same_webhook_delivery_twice_has_one_run(races):
    schedule = await races.write(create(WEBHOOK))
    first, second = await races.run(deliver(schedule, "a"), deliver(schedule, "a"))
    assert first == second and len(await races.find("runs")) == 1
    assert not races.collided


async def test_two_deliveries_do_not_both_take_the_last_run_of_a_minute(races):
    races.limit(alert_runs_per_minute=1)
    schedule = await races.write(create(WEBHOOK))
    await races.run(deliver(schedule, "a"), deliver(schedule, "b"))
    assert sorted(each.role for each in await races.find("deliveries")) == ["run", "storm"]


async def test_the_same_unsigned_body_twice_has_one_run(races):
    schedule = await races.write(create(WEBHOOK))
    first, second = await races.run(deliver(schedule, None), deliver(schedule, None))
    assert first == second and len(await races.find("deliveries")) == 1


async def test_two_refused_deliveries_are_reported_once(races):
    schedule = await races.write(create(WEBHOOK, CHAT_MEMBER, address=GROUP))
    report = partial(webhooks._report, schedule.id, OverLimit("Too many."))
    await races.run(report, report)
    assert len(await races.find("outbox")) == 1


async def test_two_schedules_do_not_both_take_the_last_place(races):
    races.limit(max_schedules_per_user=1)
    other = await races.write(create_agent("other"))
    assert kinds(*await races.run(create(), create(agent_id=other.id))) == (None, OverLimit)


@both_orders
async def test_no_new_schedule_outlives_its_creators_removal(races, swapped):
    outcomes = await races.run(
        create(), lambda work: membership.remove(work, OPERATOR, MAX.id), swapped=swapped
    )
    assert kinds(*outcomes) == (Forbidden if swapped else None, None)
    assert await races.find("schedules") == []


async def test_a_removal_deletes_a_schedule_that_is_firing(races):
    fire = partial(scheduler._fire, *await due(races, await races.write(create())))
    await races.run(fire, lambda work: membership.remove(work, OPERATOR, MAX.id))
    await races.work_off()
    assert await races.find("schedules") == [] and races.world.model.requests == []


@both_orders
async def test_a_new_schedule_against_its_agents_deletion(races, swapped):
    agent = await races.write(create_agent("other"))
    outcomes = await races.run(create(agent_id=agent.id), delete_agent(agent), swapped=swapped)
    assert kinds(*outcomes) == ((NotFound, None) if swapped else (None, Conflict))
    assert len(await races.find("schedules")) == len(await races.find("agents", id=agent.id))


@both_orders
async def test_a_rename_and_a_new_agent_do_not_both_get_a_name(races, swapped):
    agent = await races.write(create_agent("other"))
    outcomes = await races.run(rename_agent(agent, "ops"), create_agent("ops"), swapped=swapped)
    assert kinds(*outcomes) == ((Conflict, None) if swapped else (None, Conflict))


async def test_an_agent_that_is_being_deleted_cannot_be_renamed(races):
    agent = await races.write(create_agent("other"))
    outcomes = await races.run(delete_agent(agent), rename_agent(agent, "ops"))
    assert kinds(*outcomes) == (None, NotFound) and await races.audited("agent_changed") == []
