"""An unforeseen error stays with the event or the message that met it, and is seen."""

import asyncio
import importlib

import pytest

from sayso.channels import commands
from sayso.channels.event_order import EventRelay
from sayso.channels.inbound.catchup import CatchUp
from sayso.channels.outbound.worker import OutboxWorker
from sayso.runtime.approvals import notices
from sayso.runtime.runs import decisions
from tests.fakes.platform import Upload
from tests.support.api import eventually
from tests.support.world import mark

just_one = pytest.mark.parametrize("im", ["telegram"], indirect=True)
reads_back = pytest.mark.parametrize("im", ["slack", "discord"], indirect=True)


def says(text):
    return lambda post: text in post.text


def fault(*_, **__):
    raise ZeroDivisionError("private words")


async def still_works(im):
    await im.say(im.admin, "still there?")
    await im.wait_for(says("echo: still there?"))


async def is_reported(world):
    [(error,)] = await eventually(
        lambda: world.rows("SELECT error FROM outbox WHERE status='dead'")
    )
    health = (await world.api.ask("GET", "/readyz"))["data"]
    assert "Error" in error and "private words" not in f"{error}{health}"
    assert "a message on" in str(health["faults"])


def break_reading_files(im, monkeypatch):
    body = importlib.import_module(f"sayso.channels.{im.kind}.body")
    read = body.read
    monkeypatch.setattr(body, "read", lambda one: fault() if read(one)[1] else read(one))


@pytest.mark.both_databases
async def test_a_message_whose_handling_fails_is_set_aside_once(world, im, monkeypatch):
    monkeypatch.setitem(commands._HANDLERS, "status", fault)
    await world.start()
    await im.say(im.admin, "!status", redeliver=True)
    await still_works(im)
    await is_reported(world)
    assert len([post for post in im.messages() if "Please send it again" in post.text]) == 1
    await im.until(lambda: not getattr(im, "unacknowledged", 0))


@pytest.mark.parametrize("while_down", [False, True])
async def test_a_message_that_cannot_be_read_is_set_aside(world, im, monkeypatch, while_down):
    break_reading_files(im, monkeypatch)
    await world.start()
    if while_down:
        await world.stop()
    await im.say(im.admin, "look", files=[Upload("a.txt")])
    await im.say(im.admin, "the next")
    if while_down:
        im.expire()
        await world.start()
    await im.wait_for(says("echo: the next"))
    assert "Please send it again" in im.messages()[0].text and not world.model.about("look")
    await is_reported(world)


@just_one
async def test_updates_of_any_shape_are_acknowledged(world, im):
    await world.start()
    good = {"message_id": 900, "date": 1, "chat": {"id": 5, "type": "private"}, "text": "x"}
    good["from"] = im._user(im.admin)
    for odd in ("text", [], None, *(good | {key: [[]]} for key in [*good, "rich_message"])):
        for kind in ("message", "edited_message", "callback_query"):
            im.push(**{kind: odd})
    await still_works(im)
    await im.until(lambda: not im.unacknowledged)


@pytest.mark.parametrize("im", ["slack"], indirect=True)
async def test_a_slack_event_of_another_shape_is_acknowledged(world, im):
    await world.start()
    await im.push({"type": "message", "subtype": "message_changed", "channel": "C1", "ts": "1.1"})
    await still_works(im)
    await im.until(lambda: not im.unacknowledged)
    await is_reported(world)


async def test_a_click_that_fails_says_so_and_can_be_repeated(world, im, monkeypatch):
    world.model.on("go", mark("m"), "done")
    await world.start()
    await im.say(im.admin, "go")
    card = await im.wait_for(lambda post: post.buttons)
    with monkeypatch.context() as broken:
        broken.setattr(decisions, "decide_by_button", fault)
        assert "try again" in await im.click(im.admin, card, "Approve")
    await is_reported(world)
    await im.click(im.admin, card, "Approve")
    await im.wait_for(says("done"))


@just_one
async def test_a_sender_that_fails_shows_in_health_and_recovers(world, im, monkeypatch):
    await world.start()
    with monkeypatch.context() as broken:
        broken.setattr(OutboxWorker, "_deliver_next", fault)
        await im.say(im.admin, "first")
        await eventually(lambda: "ZeroDivisionError" in (world.gateway.channels[0].problem or ""))
        assert not await world.api.is_ready()
    await still_works(im)
    assert im.messages()[0].text == "echo: first"
    await eventually(world.api.is_ready)


@just_one
@pytest.mark.parametrize("telling_fails", [False, True])
async def test_an_answer_that_cannot_be_sent_is_set_aside(world, im, monkeypatch, telling_fails):
    await world.start()
    render = (channel := world.gateway.channels[0].channel).render
    monkeypatch.setattr(channel, "render", lambda text: fault() if "odd" in text else render(text))
    if telling_fails:
        monkeypatch.setattr(notices, "report_undelivered", fault)
    await im.say(im.admin, "odd")
    await still_works(im)
    if not telling_fails:
        await im.wait_for(says("kept me from sending"))
        await is_reported(world)


@reads_back
async def test_a_chat_that_cannot_be_read_back_holds_up_no_other(world, im, monkeypatch):
    await world.start()
    for user in (im.admin, im.member):
        await im.say(user, "before")
        await im.wait_for(says("before"), user)
    history = (kind := type(world.gateway.channels[0].channel)).history
    monkeypatch.setattr(
        kind, "history", lambda *a: fault() if a[1].chat == im.member else history(*a)
    )
    await world.start()
    await still_works(im)
    await im.wait_for(says("could not read back"), im.member)
    await is_reported(world)


@pytest.mark.parametrize("im", ["slack"], indirect=True)
@pytest.mark.parametrize("task", ["listen", "prepare", "read_all", "_keep_discovering"])
async def test_a_connection_whose_task_fails_shows_in_health_and_comes_back(
    world, im, monkeypatch, task
):
    await world.start()
    [link] = world.gateway.channels

    async def failing(*_):
        fault()

    with monkeypatch.context() as broken:
        broken.setattr(link.channel if task == "listen" else CatchUp, task, failing)
        await im.hang_up()
        await eventually(lambda: "ZeroDivisionError" in (link.problem or ""))
    await still_works(im)


async def test_a_burst_is_handed_on_in_a_few_passes_of_the_loop():
    """A pass is slow while runs are at work, and Slack waits only three seconds."""
    received, first_name = [], asyncio.Event()

    class Receiver:
        async def message(self, incoming):
            received.append(incoming)

    async def translate(number):
        if number == 0:
            await first_name.wait()
        return number

    relay = EventRelay(Receiver())
    burst = asyncio.gather(*(relay.message(lambda n=n: translate(n)) for n in range(500)))
    await asyncio.sleep(0)
    first_name.set()
    for _ in range(5):
        await asyncio.sleep(0)
    assert received == list(range(500))
    await burst
