"""Budgets of tokens and money, and each person's rate."""

import asyncio

import pytest

from sayso.runtime.models import router
from tests.fakes.model import Reply, call, delta
from tests.support.api import at, eventually
from tests.support.team import answer, audited, client, says
from tests.support.world import allow, mark

CHAT = at("new", "chat")


def spending(text, tokens):
    return Reply(text, tokens=tokens - 5)


async def usage(api, agent=1):
    return {one["scope"]: one for one in await api.data("GET", f"/api/v1/agents/{agent}/usage")}


@pytest.mark.both_databases
async def test_a_hundred_requests_at_once_stay_within_their_reservations(world):
    api = await world.start(limits={"daily_tokens_per_user": 40_000})
    world.model.on("go", Reply("done", tokens=3995, before=(gate := asyncio.Event())))
    path = at("new", "chat?stream=true&sse=async")
    answers = await asyncio.gather(*(api.ask("POST", path, {"content": "go"}) for _ in range(100)))
    runs = [one["data"] for one in answers if one["code"] == 200]
    refusals = [one for one in answers if one["code"] == 429]
    assert (len(runs), len(refusals)) == (10, 90) and "reserved" in refusals[0]["msg"]
    await api.data("POST", at(runs[0], "cancel"))
    assert (await usage(api))["user"]["reservedTokens"] == 36_000
    await world.start()  # Reservations outlast a restart, as their runs do.
    assert (await usage(api))["tenant"]["reservedTokens"] == 36_000
    gate.set()
    for run in runs[1:]:
        await api.reaches(run, "COMPLETED")
    counts = [(await api.run(run))["usage"] for run in runs]
    spent = sum(one["promptTokens"] + one["completionTokens"] for one in counts)
    assert spent >= 36_000  # And the estimates of the calls that were cut off.
    for budget in (await usage(api)).values():
        assert (budget["tokens"], budget["reservedTokens"]) == (spent, 0)


@pytest.mark.parametrize(
    ("scope", "whose", "refused"),
    [
        ("user", "ada", [1, 0, 1]),
        ("agent", "The agent assistant", [1, 1, 0]),
        ("tenant", "The tenant default", [1, 1, 1]),
    ],
)
@pytest.mark.parametrize(("measure", "limit"), [("tokens", 50_000), ("cost", 0.5)])
async def test_a_refusal_says_whose_budget_and_when_it_resets(
    world, scope, whose, refused, measure, limit
):
    priced = world.model.settings | {"price": {"input": 10, "output": 30}}
    limits = {f"daily_{measure}_per_{scope}": limit}
    api = await world.start(models={"default": priced}, limits=limits)
    other = (await api.data("POST", "/api/v1/agents", {"name": "other"}))["id"]
    ada, bo = await client(world, "ada"), await client(world, "bo")
    world.model.on("costly", spending("phew", 60_005))
    assert (await ada.chat("costly"))["usage"]["cost"] == 0.60015
    tries = [(ada, 1), (bo, 1), (ada, other)]
    told = [
        await who.ask("POST", at("new", "chat", agent), {"content": "hi"}) for who, agent in tries
    ]
    assert [one["code"] == 429 for one in told] == [bool(flag) for flag in refused]
    for words in (f"{whose} has used", f"daily_{measure}_per_{scope}", "resets at 00:00 UTC"):
        assert words in told[0]["msg"]
    assert await ada.code("POST", "/api/v1/agents/1/usage/extend", {"person": "web:ada"}) == 403
    await api.data("POST", "/api/v1/agents/1/usage/extend", {"person": "web:ada"})
    assert (await ada.chat("hi"))["status"] == "COMPLETED"


async def test_a_run_that_reaches_its_budget_rests_until_an_admin_extends_it(world, im):
    await world.start(limits={"daily_tokens_per_user": 50_000}, guard=[allow("shell")])
    world.model.on("go", Reply(calls=mark("m").calls, tokens=59_995), "done")
    await im.say(im.member, "go")
    shown = await im.wait_for(lambda post: post.buttons == ["Extend", "Stop"], im.admin)
    assert "User 2 has used today's budget of 50,000 tokens" in shown.text
    assert "Only an admin" in await im.click(im.member, shown, "Extend")
    await world.all_sent()
    await world.start()
    assert len(world.model.requests) == 1
    assert "Extended by User 1" in await im.click(im.admin, shown, "Extend")
    await im.wait_for(says("done"), im.member)
    assert world.marks("m") == 1
    assert "You: 60,015 of 85,000 tokens" in await answer(im, im.member, "!usage")
    assert len(audited(world, "budget_extended")) == 1


async def test_a_tenants_own_admin_cannot_lift_its_limit_and_stop_ends_the_run(world):
    api = await world.start(limits={"daily_tokens_per_tenant": 50_000})
    boss = await client(world, "boss", "admin", "acme")
    agent = (await boss.data("POST", "/api/v1/agents", {"name": "own"}))["id"]
    world.model.on("go", Reply(calls=call("current_time").calls, tokens=60_000), "done")
    run = await boss.chat("go", agent=agent)
    assert run["pauseReason"] == "budget" and await boss.decide(run) == 403
    extend = f"/api/v1/agents/{agent}/usage/extend"
    assert await boss.code("POST", extend, {"person": "web:boss"}) == 403
    assert (await api.chat("hi"))["status"] == "COMPLETED"
    assert await api.decide(run, "deny") == 200
    await boss.reaches(run, "CANCELLED")


async def test_a_queued_message_fails_when_those_before_it_spent_the_budget(world):
    api = await world.start(limits={"daily_tokens_per_user": 50_000})
    world.model.on("costly", Reply("phew", tokens=60_000, before=(gate := asyncio.Event())))
    waiting = await api.submit("next", await api.submit("costly"))
    gate.set()
    assert "has used" in (await api.reaches(waiting, "FAILED"))["error"]


async def test_a_model_that_counts_nothing_is_estimated(world):
    api = await world.start()
    world.model.on(
        "go", Reply(raw=[delta(content="word " * 300), delta("stop"), b"data: [DONE]\n\n"])
    )
    assert (await api.chat("go"))["usage"]["completionTokens"] > 300
    assert (await usage(api))["user"]["tokens"] > 600


async def test_each_person_has_a_rate(world):
    api = await world.start(limits={"messages_per_minute": 2})
    told = [await api.ask("POST", CHAT, {"content": "hi"}) for _ in range(5)]
    # A minute may end among them, but not twice.
    refusal = next(one for one in told if one["code"] == 429)
    assert "messages_per_minute" in refusal["msg"] and "Send it again in" in refusal["msg"]
    assert (await (await client(world, "ada")).chat("hi"))["status"] == "COMPLETED"
    world.rows("UPDATE spending SET minute = minute - 1")
    assert await api.code("POST", CHAT, {"content": "hi"}) == 200


async def test_a_call_that_is_stopped_is_booked_once_by_an_estimate(world):
    api = await world.start()
    slow = Reply("word " * 600, midway=asyncio.Event())
    world.model.on("go", Reply(calls=call("current_time").calls, tokens=99_995), slow)
    run = await api.submit("go")
    await eventually(lambda: any(len(d.text) > 1400 for d in world.engine.node.hub.drafts.values()))
    await api.data("POST", at(run, "cancel"))
    await api.chat("hi", run)  # The lane is free once the stopped run has been booked.
    spent = (await api.run(run))["usage"]
    assert 300 < spent["completionTokens"] < 1000 and 100_300 < spent["promptTokens"] < 110_000
    total = spent["promptTokens"] + spent["completionTokens"] + 15
    for budget in (await usage(api)).values():
        assert (budget["tokens"], budget["reservedTokens"]) == (total, 0)


async def test_a_reply_that_breaks_off_is_booked_and_a_refused_request_is_not(world, monkeypatch):
    monkeypatch.setattr(router, "RETRY_WAITS", (0,))
    priced = world.model.settings | {"price": {"input": 10, "output": 30}}
    api = await world.start(models={"default": priced})
    world.model.on("refused", Reply("busy", status=503))
    assert (await api.chat("refused"))["status"] == "FAILED"
    assert (await usage(api))["user"]["tokens"] == 0
    world.model.on("go", Reply("word " * 100, cut=True, pace=0.001))
    run = await api.chat("go")
    assert run["status"] == "FAILED" and 0 < run["usage"]["completionTokens"] < 300
    assert (await usage(api))["user"]["cost"] == run["usage"]["cost"] > 0


async def test_the_budget_is_checked_before_a_reply_is_asked_for_again(world):
    api = await world.start(limits={"daily_tokens_per_user": 50_000})
    fields = {"name": "json", "agentType": "generation", "outputSchema": {"type": "object"}}
    agent = (await api.data("POST", "/api/v1/agents", fields))["id"]
    world.model.intercept = lambda request: spending("not JSON", 60_000)
    assert (await api.chat("go", agent=agent))["pauseReason"] == "budget"
    assert len(world.model.requests) == 1


async def test_erasing_takes_only_a_person_and_so_resets_no_tenants_budget(world):
    await world.start()
    boss = await client(world, "boss", "admin", "acme")
    agent = (await boss.data("POST", "/api/v1/agents", {"name": "own"}))["id"]
    await boss.chat("hi", agent=agent)
    refusal = await boss.ask("DELETE", "/api/v1/people/tenant")
    assert (await usage(boss, agent))["tenant"]["tokens"] == 15
    assert refusal["code"] == 400 and "CHANNEL:ID" in refusal["msg"]


async def test_a_reply_that_is_all_reasoning_is_paid_for_as_the_server_counted(world):
    priced = world.model.settings | {"price": {"input": 2, "output": 10}}
    api = await world.start(models={"default": priced})
    counted = {"usage": {"prompt_tokens": 1000, "completion_tokens": 16_000}}
    world.model.intercept = lambda _: Reply(raw=[delta("length") | counted])
    run = await api.chat("go")
    assert (run["status"], run["usage"]["cost"]) == ("FAILED", pytest.approx(2 * 0.162))
