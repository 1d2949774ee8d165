"""Telegram's webhook and Slack's HTTP events, on the gateway's own port."""

import json
import time

import pytest

import sayso
from sayso import config
from sayso.channels import webhook
from tests.fakes.webhooks import SIGNING_SECRET, PostingSlack, PostingTelegram
from tests.support import world as worlds
from tests.support.api import eventually
from tests.support.world import mark


def only(kind):
    return pytest.mark.parametrize("im", [kind], indirect=True)


def says(text):
    return lambda post: text in post.text


def switch(world, im, *, on):
    world.channels[im.kind]["webhook"] = on
    if im.kind == "slack":  # Its address is set on the app's page.
        world.channels["slack"]["signing_secret"] = SIGNING_SECRET
        im.hook = world.api.url + "/api/v1/channels/slack/events" if on else ""


@pytest.fixture(params=["telegram", "slack"])
async def im(request, world, monkeypatch):
    monkeypatch.setattr(worlds, "PLATFORMS", {"telegram": PostingTelegram, "slack": PostingSlack})
    fake = await world.platform(request.param)
    switch(world, fake, on=True)
    world.configure(server={"public_url": world.api.url + "/"})
    return fake


def stored(world):
    return [content for (content,) in world.rows("SELECT content FROM runs ORDER BY created_at")]


async def health(world, im):
    return (await world.api.ask("GET", "/readyz"))["data"]["channels"][im.kind]


async def test_messages_clicks_and_commands_arrive_once_and_in_order(world, im):
    world.channels[im.kind].pop("app_token", None)
    world.model.on("deploy", mark("deployed"), "Deployed.")
    await world.start()

    for number in range(5):
        await im.say(im.admin, f"n{number} é", redeliver=True)
    await im.say(im.admin, "deploy")
    card = await im.wait_for(lambda post: post.buttons)
    assert await im.click(im.admin, card, "Approve") is not None
    await im.wait_for(says("Deployed."))
    await im.command(im.admin, "/whoami")
    await im.wait_for(says(f"{im.kind}:{im.admin}"))

    assert stored(world) == [*(f"n{number} é" for number in range(5)), "deploy"]
    assert (world.marks("deployed"), set(im.statuses)) == (1, {200})
    assert not {"getUpdates", "apps.connections.open"} & {call.method for call in im.calls}


async def test_only_the_platform_is_believed(world, im):
    await world.start()
    address, im.hook = im.hook, ""
    await im.say(im.admin, "forged")
    event = im._updates.pop() if im.kind == "telegram" else im._pending.popitem()[1]["payload"]
    im.hook, body = address, json.dumps(event)
    good = im.signed(body)
    proof = list(good)[-1]
    wrong = [{}, good | {proof: good[proof][:-1]}, good | {proof: "é"}]
    if im.kind == "slack":
        wrong += [im.signed(body, time.time() - 400), im.signed(body + " ")]

    assert {(await im.post(body, headers))[0] for headers in wrong} == {401}
    for odd in ("", "{", "[]", '{"message": 1, "type": "event_callback", "event": 1}'):
        assert (await im.post(odd, im.signed(odd)))[0] in (200, 400)
    deep = '{"a":' + "[" * 100_000
    assert (await im.post(deep, im.signed(deep)))[0] == 400
    assert (await im.post("x" * 3 * 2**20, good))[0] == 413
    assert (stored(world), await health(world, im)) == ([], "ok")
    assert (await im.post(body, good))[0] == 200
    assert stored(world) == ["forged"]


@only("slack")
async def test_slack_can_verify_the_address(world, im):
    await world.start()
    body = json.dumps({"type": "url_verification", "challenge": "abc"})

    status, text = await im.post(body, im.signed(body))

    assert (status, json.loads(text)) == (200, {"challenge": "abc"})


@pytest.mark.database("sqlite")
async def test_a_full_disk_is_not_acknowledged(world, im):
    api = await world.spawn()
    world.process.limit_file_size(4096)

    await im.say(im.admin, "meanwhile")
    await im.until(lambda: len(im.statuses) > 1)

    assert (set(im.statuses), im.unacknowledged, await api.is_ready()) == ({503}, 1, False)
    world.process.limit_file_size(None)
    await im.wait_for(says("echo: meanwhile"))
    assert stored(world) == ["meanwhile"]


async def test_switching_either_way_loses_nothing(world, im):
    said = []
    for turn, on in enumerate((False, True, False)):
        switch(world, im, on=on)
        await world.start()
        said += [f"live {turn}", f"while down {turn}"]
        await im.say(im.admin, said[-2])
        await im.wait_for(says(f"echo: {said[-2]}"))
        await world.stop()
        await im.say(im.admin, said[-1])
        im.expire()

    assert sorted(stored(world)) == sorted(said[:-1])
    assert 200 in im.statuses and not im.hook


@only("telegram")
async def test_health_says_when_telegram_cannot_reach_us(world, im, monkeypatch):
    monkeypatch.setattr(webhook, "CHECK_SECONDS", 0.02)
    api = await world.start()
    im.reachable = False
    await im.say(im.admin, "stuck")

    async def told():
        return "Wrong response from the webhook: 502 (1 waiting)" in await health(world, im)

    await eventually(told)
    im.reachable = True
    await im.wait_for(says("echo: stuck"))
    assert await api.is_ready()

    ours, im.hook = im.hook, ""  # Another program removes it.
    await im.until(lambda: im.hook == ours)


@only("slack")
async def test_health_says_when_slack_revokes_the_token(world, im, monkeypatch):
    monkeypatch.setattr(webhook, "CHECK_SECONDS", 0.02)
    await world.start()

    monkeypatch.setattr("tests.fakes.slack.BOT_TOKEN", "another")

    async def told():
        return "`bot_token`" in await health(world, im)

    await eventually(told)


async def test_the_checks_find_no_fault_with_a_webhook(world, im):
    world.channels[im.kind].pop("app_token", None)
    await world.start()
    channel = world.gateway.channels[0].channel

    assert {finding.status async for finding in channel.check(alone=False)} == {"ok"}


@only("slack")
async def test_a_webhook_needs_the_port(world, im):
    with pytest.raises(sayso.CannotStart, match="pass http=True"):
        async with sayso.start(world.config):
            pass


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ({"type": "telegram", "token": "t", "webhook": True}, "public_url to the https address"),
        ({"type": "slack", "bot_token": "t", "webhook": True}, "slack needs signing_secret"),
        ({"type": "slack", "bot_token": "t", "signing_secret": "s"}, "or webhook = true"),
        ({"type": "discord", "token": "t", "webhook": True}, "webhook is not a key of discord"),
    ],
)
async def test_incomplete_settings_are_explained(world, table, told):
    world.configure(channels={"bot": table}, server={"public_url": "http://bot.example"})

    with pytest.raises(config.SettingsError, match=told):
        config.load(world.config, {})


@only("telegram")
async def test_an_unreadable_update_is_acknowledged_and_set_aside(world, im):
    await world.start()
    im.push(callback_query={"id": "1"})
    await im.say(im.admin, "next")
    await im.wait_for(says("echo: next"))
    assert set(im.statuses) == {200} and world.rows("SELECT 1 FROM outbox WHERE status = 'dead'")


@only("slack")
async def test_events_that_slack_gave_up_on_are_found_while_sayso_runs(world, im, monkeypatch):
    monkeypatch.setattr("sayso.channels.inbound.catchup.WATCH_SECONDS", 0.2)
    await world.start()
    im.reachable = False
    await im.say(im.admin, "lost")
    im.expire()
    im.reachable = True
    await im.say(im.admin, "later")
    for text in ("lost", "later"):
        await im.wait_for(says(f"echo: {text}"))
    assert sorted(stored(world)) == ["later", "lost"]
