"""Changing a schedule, running it at once, and delivering to a named chat."""

import pytest

from tests.fakes.model import call
from tests.runtime.schedules.test_schedules import SCHEDULES, YEARLY, ask_for, hear, says, strike
from tests.support.world import allow


async def test_a_schedule_is_changed_and_run_over_http(world):
    rule = {"tool": "schedule", "match": {"cron": "1 1 *"}, "action": "deny"}
    api = await world.start(guard=[rule])
    made = await api.data("POST", SCHEDULES, {"prompt": "old", "cron": YEARLY, "timezone": "UTC"})
    path = f"{SCHEDULES}/{made['scheduleId']}"
    for bad in (
        {},
        {"prompt": " "},
        {"prompt": "lost", "cron": "x"},
        {"groupBy": "a"},
        {"chat": "slack:C1"},
    ):
        assert await api.code("PUT", path, bad) == 400
    assert await api.code("PUT", path, {"cron": "1 1 * * *"}) == 403
    assert (await api.data("GET", path))["prompt"] == "old"

    changed = await api.data("PUT", path, {"prompt": "new", "timezone": "Asia/Tokyo"})
    assert changed["cron"] == YEARLY and changed["nextRuns"][0].endswith("T08:00:00+09:00")
    world.model.on("new", "Done anew.")
    run = await api.reaches(await api.data("POST", f"{path}/run"), "COMPLETED")
    assert run["scheduleId"] == made["scheduleId"] and world.model.about("\nnew")
    assert (await api.data("GET", path))["nextAt"] == changed["nextAt"]
    await api.data("POST", f"{path}/pause")
    assert (await api.data("PUT", path, {"inSeconds": 60}))["nextAt"] is None


async def test_a_space_does_not_take_a_chat_past_a_rule(world):
    chat = f"telegram:{(await world.platform('telegram')).group()}"
    api = await world.start(guard=[{"tool": "schedule", "match": {"chat": chat}, "action": "deny"}])
    body = {"prompt": "Report", "cron": YEARLY}
    path = f"{SCHEDULES}/{(await api.data('POST', SCHEDULES, body))['scheduleId']}"
    for typed, code in ((chat, 403), (f"{chat} ", 400)):
        assert await api.code("POST", SCHEDULES, body | {"chat": typed}) == code
        assert await api.code("PUT", path, {"chat": typed}) == code


async def test_a_change_ends_the_grants_and_only_the_creator_may_make_it(world):
    im = await world.platform("telegram")
    await world.start()
    grants = [{"tool": "shell", "arguments": {"command": "git pull"}}]
    made = await ask_for(world, im, im.member, "pull", approve=True, cron=YEARLY, grants=grants)

    async def answer(user, text):
        await world.all_sent()
        return (await hear(im, user, text)).text

    assert "only their approver" in await answer(im.member, f"/schedules run {made}")
    assert "only they can" in await answer(im.admin, f"/schedules edit {made} prompt Mine")
    assert "FIELD is" in await answer(im.member, f"/schedules edit {made} colour red")
    assert "grants have ended" in await answer(im.member, f"/schedules edit {made} prompt Say Hi")
    assert world.rows("SELECT 1 FROM grants") == []
    world.model.on("Say Hi", "Hi there.")
    await im.say(im.member, f"/schedules run {made}")
    await im.wait_for(says("Hi there."))


async def test_a_rule_for_one_chat_judges_a_change_that_is_typed_there(world):
    im = await world.platform("telegram")
    group = im.group()
    rule = {"tool": "schedule", "match": {"cron": "1 1 *"}, "action": "deny"}
    await world.start(guard=[rule | {"chat": f"telegram:{group}"}, allow("schedule")])
    made = await ask_for(world, im, im.member, "report", cron=YEARLY, place={"group": group})
    change = f"/schedules edit {made} cron 1 1 * * *"
    await world.all_sent()
    assert "rule 1 forbids" in (await hear(im, im.member, change, group=group)).text
    await world.all_sent()
    assert "Changed." in (await hear(im, im.member, change)).text


async def test_the_agent_changes_and_runs_a_schedule(world):
    im = await world.platform("telegram")
    await world.start(guard=[allow("schedule")])
    made = await ask_for(world, im, im.member, "report", cron=YEARLY, timezone="Asia/Tokyo")
    world.model.on("the sales", "Sales are up.")
    change = call("schedule", id=made, prompt="the sales", cron="0 9 1 1 *", at="")
    world.model.on("try it", change, call("schedule", id=made), "Started.")
    await im.say(im.member, "try it")
    await im.wait_for(says("Sales are up."))
    stored = await world.api.data("GET", f"{SCHEDULES}/{made}")
    assert stored["nextRuns"][0].endswith("T09:00:00+09:00")


@pytest.mark.parametrize("kind", ["slack", "telegram"])
async def test_a_member_delivers_only_to_a_chat_in_which_they_have_written(world, kind):
    im = await world.platform(kind)
    await world.start(guard=[allow("schedule")])
    group = im.group()
    world.model.on("my secret", "Noted.")
    await hear(im, im.member, "my secret")
    made = await ask_for(world, im, im.member, "report", cron=YEARLY)
    await hear(im, im.members[1], "hello", group=group)
    command = f"/schedules edit {made} chat {kind}:{group}"
    assert "has not written" in (await hear(im, im.member, command)).text
    await hear(im, im.member, "hello", group=group)
    assert "Changed" in (await hear(im, im.member, command)).text

    world.model.on("report", "The report.")
    await strike(world, made)
    post = await im.wait_for(says("The report."))
    assert (post.chat, post.thread) == (group, None)
    assert "my secret" not in str(world.model.requests[-1])
    folders = world.rows("SELECT folder FROM sessions WHERE owner IS NULL AND turns > 0")
    [(own_folder,)] = world.rows("SELECT folder FROM schedules")
    assert folders.count((own_folder,)) == 1  # The group's own conversations keep their files.

    assert "Changed" in (await hear(im, im.member, f"/schedules edit {made} chat none")).text
    stored = await world.api.data("GET", f"{SCHEDULES}/{made}")
    assert stored["namedChat"] == f"{kind}:{im.member}"


async def test_a_member_cannot_deliver_to_a_chat_that_takes_no_posts(world):
    im = await world.platform("telegram")
    group = im.group()
    world.channels["telegram"]["chats"] = {group: {"posts_from": "nobody"}}
    await world.start(guard=[allow("schedule")])
    for user, answer in ((im.member, "allow no posts"), (im.admin, "Changed")):
        made = await ask_for(world, im, user, f"report {user}", cron=YEARLY)
        await hear(im, user, "hello", group=group)
        command = f"/schedules edit {made} chat telegram:{group}"
        assert answer in (await hear(im, user, command)).text
