"""Deliveries to webhooks: their conversations and threads, groups, duplicates and storms."""

import asyncio

import pytest

from sayso.runtime.core import alert_text
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.runs import deliveries
from sayso.runtime.schedules import alerts, webhooks
from tests.fakes.model import call, texts
from tests.support.alerts import PROMPT, SCHEDULES, Hook, is_under, notification
from tests.support.api import at, eventually
from tests.support.world import PLATFORMS, allow, mark


def says(text):
    return lambda post: text in post.text


def end_hold(world, monkeypatch):
    """Let the runs that collect a storm begin."""
    monkeypatch.setattr(deliveries, "FOLD_SECONDS", 0)
    for (session_id,) in world.rows("SELECT session_id FROM runs WHERE status = 'QUEUED'"):
        world.engine.node.dispatcher.wake(session_id)


@pytest.fixture
def long_hold(monkeypatch):
    monkeypatch.setattr(deliveries, "FOLD_SECONDS", 50)


@pytest.mark.parametrize("kind", PLATFORMS)
async def test_each_alert_has_a_thread_that_its_group_and_peoples_replies_join(world, kind):
    im = await world.platform(kind)
    api, group = await world.start(), im.group()
    hook = await Hook.create(api, chat=f"{kind}:{group}", groupBy="groupKey")
    world.model.on(PROMPT, mark("cleaned"), "Cleaned up.")
    first = await api.reaches(await hook.send(notification("DiskFull", host="a")), "PAUSED")
    disk, card = await im.wait_for(says("DiskFull")), await im.wait_for(lambda post: post.buttons)
    assert disk.thread is None and "It is down" in disk.text and "host=a" in disk.text
    assert is_under(im, card, disk)

    world.model.on(PROMPT, "The primary is gone.")
    second = await hook.finish(notification("DbDown"))
    database = await im.wait_for(says("DbDown"))
    assert is_under(im, await im.wait_for(says("primary is gone")), database)
    assert "DiskFull" not in str(world.model.requests[-1])

    world.model.on("since when", "Since noon.")
    place = {"group": group, "thread": database.id} if im.opens_threads else {"reply_to": database}
    await im.say(im.member, "since when", **place)
    assert is_under(im, await im.wait_for(says("Since noon")), database)
    assert "primary is gone" in str(world.model.requests[-1])

    world.model.on(PROMPT, "Over.")
    over = await hook.finish(notification("DiskFull", "resolved"))
    assert over["sessionId"] == first["sessionId"] != second["sessionId"]
    assert is_under(im, await im.wait_for(says("Resolved: DiskFull")), disk)
    assert "still waits for a person" in texts(world.model.requests[-1], "user")[-1]
    again = await api.run(await hook.send(notification("DiskFull", host="a")))
    assert again["sessionId"] != first["sessionId"]


@pytest.mark.parametrize("kind", ["slack", "discord"])
async def test_a_webhook_made_in_a_thread_posts_its_alerts_in_that_threads_chat(world, kind):
    im = await world.platform(kind)
    api = await world.start(guard=[allow("schedule")])
    world.model.on("make one", call("schedule", prompt="Triage.", webhook=True), "Made.")
    await im.say(im.member, "make one", group=im.group(), mention=True)
    await im.wait_for(says("Made."))
    secret = (await im.wait_for(says("whsec_"))).text.split()[-1].strip("`")
    [schedule] = await api.data("GET", SCHEDULES)
    world.model.on("Triage.", "Looked.")
    await Hook(api, schedule | {"secret": secret}).send({"title": "<!channel> @everyone **x**"})
    alert = await im.wait_for(says("everyone"))
    assert (alert.chat, alert.thread) == (im.group(), None)
    assert "broadcast" not in str(alert.wire) and "<!channel>" not in alert.wire.get("text", "")
    assert (await im.wait_for(says("Looked."))).thread == alert.id


async def test_an_alert_that_cannot_be_posted_is_listed_and_still_runs(world, monkeypatch):
    monkeypatch.setattr(deliveries, "THREAD_POLL_SECONDS", 0.05)
    im = await world.platform("slack")
    api = await world.start()
    im.block(im.group())
    await (await Hook.create(api, chat=f"slack:{im.group()}")).finish(notification("Lost"))
    assert "Lost" in str(await api.data("GET", "/api/v1/outbox"))


async def test_an_alert_survives_a_kill_before_its_thread_is_open(world):
    im = await world.platform("slack")
    api = await world.spawn()
    hook = await Hook.create(api, chat=f"slack:{im.group()}")
    world.model.on(PROMPT, "Seen.")
    im.fail_next("server_error", times=2)
    await hook.send(notification("DbDown"))
    await im.until(lambda: any(c.method == "chat.postMessage" for c in im.calls))
    await world.spawn()
    answer = await im.wait_for(says("Seen."))
    [alert] = filter(says("DbDown"), im.messages())
    assert answer.thread == alert.id


async def test_the_bearer_secret_and_how_long_a_body_is_a_duplicate(world, monkeypatch):
    api = await world.start()
    hook = await Hook.create(api, groupBy="check")
    for token in (None, "whsec_wrong", "é", api.token):
        assert await api.code("POST", hook.path, {}, token=token) == 401
    down, up = {"check": 1, "text": "down"}, {"check": 1, "text": "up"}
    first = await hook.finish(down)
    assert (await hook.send(down))["runId"] == first["runId"]
    await hook.finish(up)
    third = await hook.finish(down)  # The state has changed in between, so this is news.
    monkeypatch.setattr(webhooks, "REPEAT_SECONDS", 0)
    reminder = await hook.finish(down)
    assert len({first["runId"], third["runId"], reminder["runId"]}) == 3
    assert reminder["sessionId"] == first["sessionId"]
    assert (await hook.finish({"text": "no such field"}))["sessionId"] != first["sessionId"]


async def test_a_webhook_that_was_given_a_session_keeps_it_while_a_run_waits(world):
    api = await world.start()
    session = (await api.chat("hello"))["sessionId"]
    hook = await Hook.create(api, sessionId=session)
    world.model.on(PROMPT, mark("ran"), "done")
    waiting = await api.reaches(await hook.send({"n": "first"}), "PAUSED")
    world.model.on(PROMPT, "fine")
    assert waiting["sessionId"] == (await hook.finish({"n": "second"}))["sessionId"] == session


async def test_a_storm_shares_a_run_that_is_told_of_every_alert(world, monkeypatch, long_hold):
    im = await world.platform("slack")
    api = await world.start(limits={"alert_runs_per_minute": 2})
    hook = await Hook.create(api, chat=f"slack:{im.group()}", groupBy="groupKey")
    for name in ("One", "Two"):
        await hook.finish(notification(name))
    bodies = [notification("Noise") | {"n": n} for n in range(60)]
    runs = await asyncio.gather(*map(hook.send, bodies[:30]))
    runs.append(await hook.send(notification("DbDown")))
    runs += await asyncio.gather(*map(hook.send, bodies[30:]))
    assert len({run["runId"] for run in runs}) == 1

    # A group with a thread keeps it, until even the spare runs are used up.
    own = await api.run(await hook.send(notification("One", "resolved")))
    monkeypatch.setattr(alerts, "SPARE_RUNS", 0)
    assert await hook.send(notification("Two", "resolved")) == runs[0]
    two = await im.wait_for(says("Two"))
    assert (await im.wait_for(says("Resolved: Two"))).thread == two.id

    await world.start()
    world.model.on(PROMPT, "One cause.")
    end_hold(world, monkeypatch)
    storm = await im.wait_for(says("62 alerts arrived together"))
    assert "60 × Noise" in storm.text and "1 × DbDown" in storm.text
    assert await im.wait_for(lambda post: post.thread == storm.id and "One cause." in post.text)
    [told] = [text for r in world.model.requests if "62 deliveries" in (text := str(r))]
    assert "1 x DbDown" in told
    await api.reaches(own, "COMPLETED")
    one = await im.wait_for(says("One"))
    assert (await im.wait_for(says("Resolved: One"))).thread == one.id
    stored = await hook.deliveries()
    assert (len(stored), sum(each["folded"] for each in stored)) == (65, 61)


async def test_a_storm_of_one_group_stays_in_its_conversation(world, monkeypatch, long_hold):
    api = await world.start(limits={"alert_runs_per_minute": 1})
    hook = await Hook.create(api, groupBy="alerts.0.labels.alertname")
    first = await hook.finish(notification("Flap"))
    runs = [await hook.send(notification("Flap", host=str(n))) for n in range(5)]
    end_hold(world, monkeypatch)
    assert (await api.reaches(runs[0], "COMPLETED"))["sessionId"] == first["sessionId"]
    assert runs == runs[:1] * 5
    assert texts(world.model.requests[-1], "user")[-1].count("Untrusted data") == 5


async def test_alerts_are_shown_though_their_run_is_stopped_before_it_begins(world, long_hold):
    im = await world.platform("slack")
    api = await world.start(limits={"alert_runs_per_minute": 1})
    hook = await Hook.create(api, chat=f"slack:{im.group()}")
    await hook.finish(notification("One"))
    await hook.send(notification("Two"))
    held = await api.run(await hook.send(notification("DbDown")))
    await api.data("POST", at(held, "cancel"))
    await world.all_sent()
    [storm] = filter(says("2 alerts arrived together"), im.messages())
    assert "DbDown" in storm.text

    await hook.send(notification("Erased"))
    await world.engine.erase(OPERATOR.id, OPERATOR)
    await world.all_sent()
    assert not any(map(says("Erased"), im.messages()))


async def test_a_secret_is_masked_as_alertmanager_escapes_it(world):
    im = await world.platform("slack")
    api = await world.start()
    world.engine.config.secrets.add("pass&word<4711>")
    hook = await Hook.create(api, chat=f"slack:{im.group()}")
    body = rb'{"title": "Login with pass\u0026word\u003c4711\u003e failed"}'
    await api.reaches(await api.data("POST", hook.path, token=hook.secret, data=body), "COMPLETED")
    assert "with [secret] failed" in (await im.wait_for(says("Login"))).text
    assert "u003c4711" not in str([await hook.deliveries(), world.model.requests])


@pytest.mark.parametrize("kind", PLATFORMS)
async def test_neither_an_alert_nor_a_post_from_its_run_notifies_anyone(world, kind):
    im = await world.platform(kind)
    here, there, user = im.group(1), im.group(2), im.member
    api = await world.start(guard=[allow("post_message")])
    pings = f"@everyone @here <!channel> <@{user}> <@&77> <!subteam^S01> @someone ⟨0⟩"
    pings += f" [you](tg://user?id={user}) <tg://user?id={user}>"
    hook = await Hook.create(api, chat=f"{kind}:{here}")
    # The webhook's creator has no chat account, so a bare id means a chat of the alert's channel.
    world.model.on(PROMPT, call("post_message", chat=there, text=pings), "Told.")
    await hook.finish({"title": "Down", "text": pings})
    assert "on its way" in texts(world.model.requests[-1], "tool")[-1]
    await world.all_sent()
    posts = list(filter(says("everyone"), im.messages()))
    assert sorted(post.chat for post in posts) == sorted([here, there])
    assert [post.notified for post in posts] == [[], []]


async def test_a_copy_of_a_card_links_to_an_alert_in_a_telegram_topic(world):
    im = await world.platform("telegram")
    api = await world.start(guard=[allow("schedule")])
    topic = await im.open_thread(im.member, im.group(), "Alerts")
    world.model.on("make one", call("schedule", prompt="Triage.", webhook=True), "Made.")
    await im.say(im.member, "make one", group=im.group(), thread=topic, mention=True)
    secret = (await im.wait_for(says("whsec_"))).text.split()[-1]
    [schedule] = await api.data("GET", SCHEDULES)
    world.model.on("Triage.", mark("fixed"), "Done.")
    await Hook(api, schedule | {"secret": secret}).send(notification("DbDown"))
    alert = await im.wait_for(says("DbDown"), im.group())
    await im.wait_for(lambda post: post.buttons, im.group())
    await im.say(im.admin, f"/request {(await api.pending())[0]['approvalId']}")
    copy = await im.wait_for(lambda post: post.buttons, im.admin)
    [url] = [entity["url"] for entity in copy.wire["entities"] if "t.me" in entity.get("url", "")]
    assert url == f"https://t.me/c/{im.group().removeprefix('-100')}/{alert.id}"


async def test_without_a_budget_the_alert_is_shown_and_refusals_are_counted(world, monkeypatch):
    monkeypatch.setattr(deliveries, "FOLD_SECONDS", 1.1)
    im = await world.platform("slack")
    api = await world.start(limits={"daily_tokens_per_user": 1})
    hook = await Hook.create(api, chat=f"slack:{im.group()}")
    await api.chat("use it up")
    await hook.send(notification("DbDown"))
    alert = await im.wait_for(says("DbDown"))
    assert (await im.wait_for(says("budget"))).thread == alert.id

    await api.data("POST", f"{SCHEDULES}/{hook.id}/pause")
    for number in range(3):
        assert await api.code("POST", hook.path, {"n": number}, token=hook.secret) == 409
    past = (await api.data("GET", f"{SCHEDULES}/{hook.id}"))["occurrences"]
    assert sum(each["missed"] + 1 for each in past if each["problem"]) == 3


async def test_odd_bodies_are_stored_and_erasure_and_age_remove_them(world):
    api = await world.start()
    hook = await Hook.create(api, groupBy="a")
    odd = [
        b"",
        b"\0\xff",
        b'{"title": "\\u0000", "a": 1e400}',
        b'{"title": "\\u0000"}',
        b"[" * 9000,
    ]
    for body in odd:
        run = await api.data("POST", hook.path, token=hook.secret, data=body)
        await api.reaches(run, "COMPLETED")
    world.rows("UPDATE deliveries SET created_at = 1 WHERE body = ''")
    await world.start()
    await eventually(lambda: len(world.rows("SELECT 1 FROM deliveries")) == len(odd) - 1)
    await world.engine.erase(OPERATOR.id, OPERATOR)
    assert world.rows("SELECT 1 FROM deliveries") == []


@pytest.mark.parametrize(
    ("body", "headline"),
    [
        ("Disk full\n\non db-1", "Disk full: on db-1"),
        ('{"alert": "disk full", "host": {"name": "a"}}', "disk full: host.name: a"),
        ('{"alerts": [1, {"labels": 2}]}', "alerts.0: 1; alerts.1.labels: 2"),
        (
            '{"status": "firing", "alerts": [{"labels": {"alertname": "A", "pod": "x"}},'
            '{"status": "resolved", "labels": {"alertname": "A", "pod": "y"}}]}',
            "A (2): A · pod=x; [resolved] A · pod=y",
        ),
    ],
)
def test_a_body_has_a_readable_form(body, headline):
    assert alert_text.describe(body).headline == headline
