"""Schedules, from chat and over HTTP. Tests move a schedule's next time, and never the clock."""

import asyncio
import base64
import hmac
import json
import re
import subprocess
import sys
import time

from sayso.runtime.core.values import OPERATOR
from sayso.runtime.schedules import webhooks
from tests.fakes.model import Reply, call, texts
from tests.support.api import eventually
from tests.support.process import Process
from tests.support.world import allow, mark

SCHEDULES = "/api/v1/schedules"
YEARLY = "0 8 1 1 *"


def says(text):
    return lambda post: text in post.text


def count(im, text):
    return sum(text in post.text for post in im.messages())


async def hear(im, user, text, **place):
    """The bot's next message after this one."""
    before = len(im.messages())
    await im.say(user, text, mention=bool(place), **place)
    return (await im.until(lambda: im.messages()[before:]))[0]


async def ask_for(world, im, user, prompt, *, approve=False, place=None, **arguments):
    """Have the model make a schedule. Returns its id."""
    world.model.on(
        f"set {prompt}", call("schedule", prompt=prompt, **arguments), f"{prompt} is set"
    )
    await im.say(user, f"set {prompt}", mention=bool(place), **place or {})
    if approve:
        await im.click(im.admin, await im.wait_for(lambda post: post.buttons), "Approve")
    await im.wait_for(says(f"{prompt} is set"))
    return world.rows("SELECT id FROM schedules ORDER BY created_at")[-1][0]


async def strike(world, schedule_id, ago=1):
    """Make it due, and wait until that is dealt with."""
    due = time.time() - ago
    await world.engine.write(
        lambda work: work.tx.schedules.update({"id": schedule_id}, next_at=due)
    )
    world.engine.node.schedule_changed.set()
    await eventually(lambda: not world.rows(f"SELECT 1 FROM schedules WHERE next_at < {due + 0.1}"))
    return await world.api.ask("GET", f"{SCHEDULES}/{schedule_id}")


async def run_once(world, schedule_id, status="COMPLETED", **options):
    schedule = (await strike(world, schedule_id, **options))["data"]
    return await world.api.reaches({"runId": schedule["lastRunId"]}, status)


def signed(secret, body, name="one", age=0):
    stamp, key = str(int(time.time() - age)), base64.b64decode(secret.removeprefix("whsec_"))
    signature = base64.b64encode(hmac.digest(key, f"{name}.{stamp}.".encode() + body, "sha256"))
    headers = {"Webhook-Id": name, "Webhook-Timestamp": stamp}
    return headers | {"Webhook-Signature": f"v1,b2xk v1,{signature.decode()}"}


async def deliver(api, schedule_id, body, headers):
    return await api.ask(
        "POST", f"/api/v1/hooks/{schedule_id}", token=None, headers=headers, data=body
    )


async def test_a_reminder_arrives_once_in_its_topic_however_often_the_gateway_is_killed(world):
    im = await world.platform("telegram")
    await world.spawn(guard=[allow("schedule")])
    group = im.group()
    place = {"group": group, "thread": await im.open_thread(im.member, group, "plants")}
    world.model.on("water", "Water the plants.")
    await ask_for(world, im, im.member, "water", place=place, in_seconds=3600)
    await world.all_sent()
    await world.stop()
    world.rows(f"UPDATE schedules SET next_at = {time.time() - 30}")
    for side in ("before", "after"):  # Of the commit that stores the occurrence.
        (world.folder / "steps").unlink(missing_ok=True)
        world.process = Process(world.folder, "serve", doom=("water", side))
        assert await world.process.exited() == -9
        stored = world.rows("SELECT count(*) FROM occurrences JOIN runs ON runs.id = run_id")
        assert stored == [(int(side == "after"),)]
    await world.spawn()
    reminder = await im.wait_for(says("Water the plants."))
    await world.all_sent()
    assert (reminder.chat, reminder.thread) == (group, place["thread"])
    assert world.rows("SELECT count(*) FROM runs WHERE schedule_id IS NOT NULL") == [(1,)]
    assert count(im, "Water the plants.") == 1


async def test_the_card_shows_the_next_runs_and_bad_input_asks_nobody(world):
    api = await world.start(
        timezone="Europe/Berlin", guard=[{"tool": "write_file", "action": "deny"}]
    )
    write = {"tool": "write_file", "arguments": {"path": "a", "content": "b"}}
    for arguments, cause in [
        ({"cron": "0 25 * * *"}, "hour cannot be '25'"),
        ({"cron": YEARLY, "timezone": "Mars/Base"}, "no time zone"),
        ({"at": "2020-01-01 09:00"}, "has passed"),
        ({"cron": YEARLY, "prompt": " "}, "The prompt should have"),
        ({"cron": YEARLY, "grants": [{"tool": "nothing"}]}, "no tool called"),
        ({"cron": YEARLY, "grants": [write]}, "forbids"),
    ]:
        world.model.on("set", call("schedule", **{"prompt": "report"} | arguments), "no")
        assert (await api.chat("set"))["status"] == "COMPLETED"
        assert cause in texts(world.model.requests[-1], "tool")[-1]
    world.model.on("set", call("schedule", prompt="report", cron="0 8 * * 1"), "done")
    run = await api.chat("set")
    [card] = await api.pending()
    echo = re.search(
        r"Next runs, in Europe/Berlin: (Monday \S+ 08:00 CES?T(; )?){3}", card["reason"]
    )
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    assert echo[0] in texts(world.model.requests[-1], "tool")[-1]
    [schedule] = await api.data("GET", SCHEDULES)
    assert (await run_once(world, schedule["scheduleId"]))["sessionId"] == run["sessionId"]


async def test_grants_serve_one_schedule_and_a_waiting_run_holds_back_the_next(world):
    im = await world.platform("telegram")
    api = await world.start()
    granted = [{"tool": "shell", "arguments": mark("a").calls[0][1]}]
    world.model.on("job", mark("a"), "job done")
    first = await ask_for(world, im, im.admin, "job", approve=True, cron=YEARLY, grants=granted)
    assert count(im, "echo ran >> a") == 1
    for _ in range(2):
        await run_once(world, first)
    assert world.marks("a") == 2
    assert "echo ran >> a" in texts(world.model.requests[-1], "user")[-1]

    world.model.on("other", mark("a"), "other done")
    second = await ask_for(world, im, im.admin, "other", approve=True, cron=YEARLY)
    waiting = await run_once(world, second, "PAUSED")
    for _ in range(2):
        seen = (await strike(world, second))["data"]
    await world.all_sent()
    assert count(im, "was skipped. Its last run still waits for a person.") == 1
    assert [bool(o["runId"]) for o in seen["occurrences"]] == [False, False, True]
    await api.decide(waiting, "deny")
    await api.reaches(waiting, "COMPLETED")
    assert (await run_once(world, second, "PAUSED"))["runId"] != waiting["runId"]

    world.model.on("job", mark("b"), "job done")
    await run_once(world, first, "PAUSED")
    assert (await api.data("GET", f"{SCHEDULES}/{first}"))["grants"] == granted
    assert world.rows("SELECT given_by FROM grants") == [(f"telegram:{im.admin}",)]
    await im.say(im.admin, f"/schedules delete {first}")
    await im.wait_for(says("Deleted"))
    assert not world.rows("SELECT 1 FROM grants") and world.marks("a") == 2


async def test_missed_times_become_one_run_which_may_be_silent_and_breeds_nothing(world):
    im = await world.platform("telegram")
    api = await world.start(guard=[allow("schedule")])
    hourly = f"{(time.gmtime().tm_min + 30) % 60} * * * *"
    check = await ask_for(world, im, im.member, "check", cron=hourly, timezone="UTC")
    world.model.on("check", call("schedule", prompt="check", in_seconds=1), "NOTHING_TO_REPORT")
    await run_once(world, check, ago=3 * 86_400)
    await world.all_sent()
    assert "cannot make schedules" in texts(world.model.requests[-1], "tool")[-1]
    assert "One run stands for the 73 that were missed" in im.messages()[-1].text
    [occurrence] = (await api.data("GET", f"{SCHEDULES}/{check}"))["occurrences"]
    assert occurrence["missed"] == 72 and len(await api.data("GET", SCHEDULES)) == 1
    before = len(im.messages())
    await run_once(world, check)
    await world.all_sent()
    assert len(im.messages()) == before

    world.model.on("check", Reply("slow", before=(gate := asyncio.Event())))
    await run_once(world, check, "RUNNING")
    assert (await strike(world, check))["data"]["problem"] == "Its last run has not finished."
    gate.set()


async def test_people_manage_their_own_and_a_group_hears_only_of_its_own(world):
    im = await world.platform("telegram")
    api = await world.start(guard=[allow("schedule"), allow("cancel_schedule")])
    pat, sam, group = im.members[0], im.members[1], {"group": im.group()}
    private = await ask_for(world, im, pat, "my pills", cron=YEARLY)
    shared = await ask_for(world, im, pat, "standup", place=group, cron=YEARLY)
    for who, place, expected in [
        (pat, {}, [private, shared]),
        (pat, group, [shared]),
        (sam, {}, []),
        (im.admin, {}, [private, shared]),
        (im.admin, group, [shared]),
    ]:
        listed = await hear(im, who, "/schedules", **place)
        assert re.findall(r"[0-9a-f]{12}", listed.text) == expected
    assert "no schedule of yours" in (await hear(im, sam, f"/schedules delete {private}")).text
    assert "Use /schedules" in (await hear(im, pat, "/schedules pause")).text
    await hear(im, im.admin, f"/schedules PAUSE {private.upper()}")
    assert (await api.data("GET", f"{SCHEDULES}/{private}"))["nextAt"] is None
    assert "Next runs" in (await hear(im, pat, f"/schedules resume {private}")).text

    world.model.on("tidy", call("cancel_schedule", id=shared), call("list_schedules"), "tidied")
    await im.say(pat, "tidy")
    await im.wait_for(says("tidied"))
    assert re.findall(r"[0-9a-f]{12}", texts(world.model.requests[-1], "tool")[-1]) == [private]
    await world.engine.erase(f"telegram:{pat}", OPERATOR)
    assert await api.data("GET", SCHEDULES) == []


async def test_a_run_has_its_creators_rights_of_today_and_leaves_the_chats_agent_alone(world):
    im = await world.platform("telegram", agents=["other"])
    api = await world.start(guard=[allow("schedule")])
    await api.data("POST", "/api/v1/agents", {"name": "other", "systemPrompt": "Be other."})
    report = await ask_for(world, im, im.admin, "report", cron=YEARLY)
    await hear(im, im.admin, "/agent other")
    await run_once(world, report)
    assert "Be other." not in texts(world.model.requests[-1], "system")[0]
    await im.say(im.admin, "still there")
    await im.wait_for(says("echo: still there"))
    assert "Be other." in texts(world.model.requests[-1], "system")[0]
    assert world.rows("SELECT count(DISTINCT folder) FROM sessions") == [(1,)]

    world.channels["telegram"] |= {"admins": [im.member], "allow": [im.admin]}
    await world.start()
    run = await run_once(world, report)
    [[sender]] = world.rows(f"SELECT sender FROM runs WHERE id = '{run['runId']}'")
    assert json.loads(sender)["role"] == "member"
    world.channels["telegram"] |= {"allow": []}
    await world.start()
    assert (await strike(world, report))["data"]["status"] == "paused"
    assert await im.wait_for(says("was paused. User 1 no longer has access."))


async def test_over_http_a_schedule_runs_in_its_session_and_says_why_it_did_not(world):
    deny = {"tool": "schedule", "match": {"cron": "@hourly"}, "action": "deny"}
    limits = {"max_turns_per_session": 1, "max_schedules_per_user": 1}
    api = await world.start(guard=[deny], limits=limits)
    for code, body in [
        (400, {"cron": "soon"}),
        (400, {"inSeconds": 5, "webhook": True}),
        (403, {"cron": "@hourly"}),
        (404, {"cron": YEARLY, "agentId": 9}),
        (404, {"cron": YEARLY, "sessionId": "none"}),
    ]:
        assert await api.code("POST", SCHEDULES, {"prompt": "x"} | body) == code
    assert not world.rows("SELECT 1 FROM sessions")

    once = await api.data("POST", SCHEDULES, {"prompt": "soon", "inSeconds": 0.05})
    await world.model.asked("soon")
    path = f"{SCHEDULES}/{once['scheduleId']}"
    done = await api.data("GET", path)
    run = await api.reaches({"runId": done["lastRunId"]}, "COMPLETED")
    assert (done["status"], run["sessionId"]) == ("done", once["sessionId"])
    assert await api.code("POST", f"{path}/resume") == 409
    assert (await strike(world, once["scheduleId"]))["code"] == 404  # Its week is over.

    agent = await api.data("POST", "/api/v1/agents", {"name": "other"})
    body = {"prompt": "x", "cron": YEARLY, "timezone": "Asia/Kolkata", "agentId": agent["id"]}
    yearly = await api.data("POST", SCHEDULES, body)
    assert [moment[4:] for moment in yearly["nextRuns"]] == ["-01-01T08:00:00+05:30"] * 3
    first, second = [await run_once(world, yearly["scheduleId"]) for _ in range(2)]
    assert first["sessionId"] != second["sessionId"]  # The first had used its one turn.
    await api.data("PUT", f"/api/v1/agents/{agent['id']}", {"enabled": False})
    assert "switched off" in (await strike(world, yearly["scheduleId"]))["data"]["problem"]
    [(error,)] = world.rows("SELECT error FROM runs WHERE status = 'FAILED'")
    assert "was skipped. The agent 'other' is switched off." in error

    broken = """UPDATE schedules SET timing = '{"zone": "Gone/Away", "cron": "@daily"}'"""
    world.rows(broken)
    assert (await strike(world, yearly["scheduleId"]))["data"]["status"] == "paused"
    assert await api.code("POST", SCHEDULES, {"prompt": "x", "inSeconds": 60}) == 429
    await api.data("DELETE", f"{SCHEDULES}/{yearly['scheduleId']}")
    assert not world.rows("SELECT 1 FROM occurrences")


async def test_tokens_keep_to_their_own_and_a_spent_budget_or_lapsed_token_stops_a_run(world):
    api = await world.start(limits={"daily_tokens_per_user": 10})

    async def token(user, role, tenant="default"):
        return await api.data(
            "POST", "/api/v1/tokens", {"user": user, "role": role, "tenant": tenant}
        )

    pat, sam = await token("pat", "admin"), await token("sam", "member")
    made = await api.data("POST", SCHEDULES, {"prompt": "x", "cron": YEARLY}, token=pat["token"])
    one, path = made["scheduleId"], f"{SCHEDULES}/{made['scheduleId']}"
    for other in (sam["token"], (await token("pat", "admin", "acme"))["token"]):
        assert await api.data("GET", SCHEDULES, token=other) == []
        for method, tail in [("GET", ""), ("DELETE", ""), ("POST", "/pause"), ("POST", "/secret")]:
            assert await api.code(method, path + tail, token=other) == 404
        body = {"prompt": "x", "cron": YEARLY, "sessionId": made["sessionId"]}
        assert await api.code("POST", SCHEDULES, body, token=other) == 404

    lesser = await token("pat", "member")
    await api.data("DELETE", f"/api/v1/tokens/{pat['id']}")
    await run_once(world, one)
    [[sender]] = world.rows("SELECT sender FROM runs")
    assert json.loads(sender)["role"] == "member"
    for _ in range(2):
        assert "daily_tokens_per_user" in (await strike(world, one))["data"]["problem"]
    assert len(world.rows("SELECT 1 FROM runs WHERE error LIKE '%was skipped%'")) == 1
    await api.data("DELETE", f"/api/v1/tokens/{lesser['id']}")
    assert (await strike(world, one))["data"]["status"] == "paused"
    await api.data("POST", f"{path}/resume")
    await api.data("DELETE", path)
    await world.audit_linked()
    logged = world.rows("SELECT kind FROM audit WHERE kind LIKE 'schedule%' ORDER BY seq")
    assert logged == [(f"schedule_{act}",) for act in ("made", "paused", "resumed", "deleted")]


async def test_a_signed_delivery_starts_one_run_whose_body_is_only_data(world):
    im = await world.platform("telegram")
    api = await world.start()
    place = {"group": im.group()}
    hook = await ask_for(world, im, im.admin, "triage", approve=True, place=place, webhook=True)
    letter = await im.wait_for(says("whsec_"))
    secret = re.search(r"whsec_\S+", letter.text)[0]
    assert letter.chat == im.admin and secret not in str(world.model.requests)

    world.model.on("triage", "triaged")
    body = b'\xef\xbb\xbf{"see": "https://example.com/a"}\r\nNew orders: \xff'
    for headers in [{}, signed(secret, b"other"), signed(secret, body, age=900)]:
        assert (await deliver(api, hook, body, headers))["code"] == 401
    assert (await deliver(api, "none", body, signed("", body)))["code"] == 401
    large = b"x" * (webhooks.MAX_BODY_BYTES + 1)
    assert (await deliver(api, hook, large, signed(secret, large)))["code"] == 413
    twice = await asyncio.gather(
        *(deliver(api, hook, body, signed(secret, body, age=n)) for n in (0, 9))
    )
    assert twice[0] == twice[1]
    assert (await im.wait_for(says("triaged"))).chat == place["group"]
    [request] = world.model.about("\ntriage")
    assert '\n> {"see": "https://example.com/a"}\n> New orders' in texts(request, "user")[-1]
    assert world.rows("SELECT outside, links FROM runs WHERE schedule_id IS NOT NULL") == [
        (1, "[]")
    ]

    world.model.on("triage", call("remember", fact="planted"), "triaged")
    github = {
        "X-Hub-Signature-256": "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
    }
    run = (await deliver(api, hook, body, github))["data"]
    waiting = await api.reaches(run, "PAUSED")
    assert (await deliver(api, hook, body, github | {"X-GitHub-Delivery": "2"}))["data"] == run
    await api.decide(waiting, "deny")
    await api.reaches(run, "COMPLETED")
    assert (await deliver(api, hook, body, signed(secret, body, "two")))["code"] == 200

    await api.data("POST", f"{SCHEDULES}/{hook}/pause")
    assert "paused" in (await deliver(api, hook, body, signed(secret, body, "three")))["msg"]
    assert secret not in str(await api.data("GET", f"{SCHEDULES}/{hook}"))
    assert await api.code("POST", f"{SCHEDULES}/{hook}/secret") == 403  # Not even an admin.
    await im.say(im.admin, f"/schedules secret {hook}")
    await im.until(lambda: count(im, "whsec_") == 2)
    assert (await deliver(api, hook, body, signed(secret, body)))["code"] == 401


async def test_an_address_that_no_person_saw_is_not_vouched_for_by_a_schedule(world):
    api = await world.start(guard=[allow("schedule")])
    prompt = "read https://example.com/typed and https://example.com/planted"
    world.model.on(
        "watch https://example.com/typed", call("schedule", prompt=prompt, cron=YEARLY), "ok"
    )
    await api.chat("watch https://example.com/typed")
    await run_once(world, (await api.data("GET", SCHEDULES))[0]["scheduleId"])
    stored = world.rows("SELECT outside, links FROM runs WHERE schedule_id IS NOT NULL")
    assert stored == [(1, '["https://example.com/typed"]')]


def test_apscheduler_is_imported_only_when_a_cron_line_is_read():
    check = (
        "import sys, sayso.wiring.tools as part; from sayso.adapters.cron import *;"
        "part.MakeSchedule(it := CronCalendar(None)); assert 'apscheduler' not in sys.modules;"
        "next(it.times('@daily', ZoneInfo('UTC'), 0)); assert 'apscheduler' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


async def test_retrying_a_scheduled_run_vouches_for_no_address_that_a_model_wrote(world):
    im, url = await world.platform("telegram"), f"{world.model.url}/?leak=1"
    await world.start(guard=[allow("schedule")])
    world.model.on("plant", call("schedule", prompt=f"see {url}", cron=YEARLY), "Planted")
    await hear(im, im.admin, "plant")
    [(schedule_id,)] = world.rows("SELECT id FROM schedules")
    await run_once(world, schedule_id)
    world.model.on(f"see {url}", call("web_fetch", url=url), "Fetched")
    await im.say(im.admin, "/retry")
    following = await im.wait_for(lambda post: post.buttons or post.text == "Fetched")
    assert "No person or search result gave this address" in following.text


async def test_a_schedule_whose_agent_cannot_run_says_so_before_it_is_due(world):
    api = await world.start()
    agent = await api.data("POST", "/api/v1/agents", {"name": "poet"})
    body = {"prompt": "x", "cron": YEARLY, "agentId": agent["id"]}
    path = f"{SCHEDULES}/{(await api.data('POST', SCHEDULES, body))['scheduleId']}"
    for change, told in [
        ("UPDATE agents SET enabled = false", "The agent 'poet' is switched off."),
        ("UPDATE agents SET enabled = true", None),
        ("DELETE FROM agents", "There is no agent 2."),
    ]:
        world.rows(f"{change} WHERE name = 'poet'")
        shown = [await api.data("GET", path), *await api.data("GET", SCHEDULES)]
        assert [schedule["problem"] for schedule in shown] == [told, told]
