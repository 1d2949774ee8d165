"""Commands act on arrival, and each is answered."""

import asyncio

from sayso.channels.commands import MENU
from tests.fakes.model import Reply, call, texts
from tests.support.api import eventually
from tests.support.commands import running
from tests.support.world import allow, mark


def says(text):
    return lambda post: text in post.text


async def test_every_command_is_answered_in_both_forms(world, im):
    await world.start()
    for name in MENU:
        for give, prefix in ((im.say, "!"), (im.command, "/")):
            before = len(im.messages())
            await give(im.admin, prefix + name)
            await im.until(lambda before=before: len(im.messages()) > before)
    assert all(f"/{name}" in im.messages()[0].text for name in MENU)
    assert not [r for r in world.model.requests if "tools" in r]


async def test_text_that_only_looks_like_a_command_reaches_the_model(world):
    im = await world.platform("telegram")
    await world.start()
    await im.say(im.admin, "/stpo")
    await im.wait_for(says("no command /stpo"))
    for text in ("!important", "/etc/hosts is broken"):
        await im.say(im.admin, text)
        assert await im.wait_for(says(f"echo: {text}"))


async def test_new_forgets_the_talk_once_however_often_it_is_delivered(world, im):
    await world.start()
    await im.say(im.admin, "one")
    await im.wait_for(says("echo: one"))
    await im.say(im.admin, "!NEW", redeliver=True)
    await im.say(im.admin, "two")
    await im.wait_for(says("echo: two"))
    assert texts(world.model.requests[-1], "user") == ["two"] and len(im.messages()) == 3


async def test_stop_ends_a_command_and_its_children_also_after_new(world, im):
    await world.start(guard=[allow("shell")])
    world.model.on("go", call("shell", command="sleep 6001 & sleep 6001"), "done")
    await im.say(im.admin, "go")
    await eventually(lambda: len(running("sleep 6001", world.data)) == 2)
    await im.say(im.admin, "!status")
    await im.wait_for(says("Running"))
    await im.say(im.admin, "!new")
    await im.say(im.admin, "!stop")
    await im.wait_for(says("Stopped by User 1"))
    await eventually(lambda: not running("sleep 6001", world.data))


async def test_only_the_sender_or_an_admin_controls_a_run(world, im):
    await world.start()
    group = im.group()
    world.model.on("go", Reply("slow and steady", midway=asyncio.Event()))
    await im.say(im.member, "go", group=group, mention=True)
    thread = (await im.wait_for(says("slow"))).thread
    await im.say(im.members[1], "!stop", group=group, thread=thread)
    await im.wait_for(says("Only User 2 or an admin"))
    await im.say(im.admin, "!stop", group=group, thread=thread)
    assert await im.wait_for(says("Stopped by User 1"))


async def test_pause_and_resume(world, im):
    await world.start(guard=[allow("shell")])
    world.model.on("go", Reply(calls=mark("m").calls, before=(go := asyncio.Event())), "done")
    await im.say(im.admin, "go")
    await world.model.asked("go")
    await im.say(im.admin, "!pause")
    await im.wait_for(says("Pausing"))
    go.set()
    await im.wait_for(says("Paused."))
    await im.say(im.admin, "aside")
    await im.wait_for(says("echo: aside"))
    assert world.marks("m") == 0
    await im.say(im.admin, "!resume")
    await im.wait_for(says("done"))
    assert world.marks("m") == 1


async def test_a_paused_answer_is_shown_once_and_heeds_a_steer_given_meanwhile(world, im):
    await world.start()
    world.model.on("go", Reply("slow and in English", midway=(go := asyncio.Event())))
    await im.say(im.admin, "go")
    await im.wait_for(says("slow"))
    await im.say(im.admin, "!pause")
    await im.wait_for(says("Pausing"))
    go.set()
    await im.wait_for(says("Paused."))
    for command in ("!steer in Dutch", "!resume"):
        await im.say(im.admin, command)
    await im.wait_for(says("echo: in Dutch"))
    assert sum("slow" in post.text for post in im.messages()) == 1


async def test_steer_reaches_the_running_turn(world, im):
    await world.start()
    world.model.on("go", Reply("in English", before=(go := asyncio.Event())))
    await im.say(im.admin, "go")
    await world.model.asked("go")
    await im.say(im.admin, "!steer in French, please")
    await im.wait_for(says("next step"))
    go.set()
    await im.wait_for(says("echo: in French, please"))
    assert sum("in English" in post.text for post in im.messages()) == 1


async def test_retry_answers_again_without_the_first_answer_in_view(world, im):
    await world.start()
    for text in ("one", "two"):
        await im.say(im.admin, text)
        await im.wait_for(says(f"echo: {text}"))
    world.model.on("two", "better")
    await im.say(im.admin, "!retry")
    await im.wait_for(says("better"))
    assert world.model.requests[2]["messages"] == world.model.requests[1]["messages"]


async def test_a_chats_choice_of_agent_and_model_outlasts_new_and_a_restart(world, im):
    world.channels[im.kind]["agents"] = ["Poet", "sleeper"]
    models = {"default": world.model.settings, "big": world.model.settings | {"name": "huge"}}
    api = await world.start(models=models)
    for fields in (
        {"name": "Poet", "systemPrompt": "Rhyme."},
        {"name": "sleeper", "enabled": False},
        {"name": "spy"},
    ):
        await api.data("POST", "/api/v1/agents", fields)
    for text, answer in [
        ("!agent", "assistant (now)"),
        ("!agent spy", "Choose from: assistant, Poet, sleeper"),
        ("!agent sleeper", "switched off"),
        ("!agent poet", "talking to Poet"),
        ("!model tiny", "Choose from: default, big"),
        ("!model BIG", "huge answers"),
        ("!new", "fresh conversation. The files"),
    ]:
        await im.say(im.admin, text)
        await im.wait_for(lambda post, answer=answer: answer in post.text.replace("**", ""))
    await world.start()
    for user, model, prompt in ((im.admin, "huge", "Rhyme."), (im.member, "fake", "You are")):
        await im.say(user, "hi")
        await im.wait_for(says("echo: hi"), user)
        request = world.model.requests[-1]
        assert request["model"] == model and texts(request, "system")[0].startswith(prompt)


async def test_deleting_a_steer_stops_the_turn_that_would_heed_it(world):
    im = await world.platform("slack")
    await world.start()
    world.model.on("go", Reply("first", before=asyncio.Event()))
    await im.say(im.admin, "go")
    await world.model.asked("go")
    said = await im.say(im.admin, "!steer wipe it")
    await im.wait_for(says("take that in"))
    await im.delete(said)
    await im.wait_for(says("was deleted"))
    assert len(world.model.requests) == 1
