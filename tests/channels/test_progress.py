"""The progress message: one for each run that does real work, edited in place, with Stop."""

import asyncio
import math
import re
from dataclasses import replace

import pytest

from sayso.channels.outbound import progress as editor
from sayso.channels.outbound import worker
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import ChangedFiles
from sayso.runtime.runs import progress
from tests.fakes.model import API_KEY, Reply, call
from tests.support.api import eventually
from tests.support.world import allow, mark

FREE = [allow("shell"), allow("write_file")]


@pytest.fixture(autouse=True)
def quick_edits(monkeypatch):
    monkeypatch.setattr(editor, "MIN_SECONDS", 0.02)
    monkeypatch.setattr(editor, "TICK_SECONDS", ((math.inf, 0.5),))
    monkeypatch.setattr(worker, "GRACE_SECONDS", 0.02)
    monkeypatch.setattr(worker.OutboxWorker, "_preview_seconds", lambda *_: 0.02)
    monkeypatch.setattr(worker._TokenBucket, "take", lambda *_: True)


def says(text):
    return lambda post: text in post.text


def working(post):
    return post.buttons == ["Stop"]


def card(post):
    return "Approve" in post.buttons


def saying(text, reply):
    return replace(reply, text=text)


def held(world, name="gate"):
    """A command that runs until the returned file exists."""
    gate = world.folder / name
    return call("shell", command=f"until [ -e ../../../{name} ]; do sleep 0.02; done"), gate


async def change_run(world, **changes):
    await world.engine.write(
        lambda work: work.tx.runs.update({"status": Status.RUNNING}, **changes)
    )


async def test_it_shows_the_calls_and_the_time_and_ends_as_a_summary(world, im):
    await world.start(guard=FREE)
    slow, gate = held(world)
    failing = call("shell", command="false")
    world.model.on("go", call("list_files"), failing, mark("m"), slow, "all done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(says("✓ Run"))
    await im.wait_for(lambda post: re.search(r"▸ Run `?until", post.text))
    assert working(shown) and re.search(r"✓ List.*\n✗ Run `?false", shown.text)
    before = shown.text
    await im.until(lambda: shown.text != before)
    assert re.sub(r"\d+ s", "", shown.text) == re.sub(r"\d+ s", "", before)

    await change_run(world, changed=ChangedFiles(("m", "src/b.py"), 5, applied=2))
    gate.touch()
    await im.wait_for(says("Finished"))
    assert [post.text for post in im.messages()] == [shown.text, "all done"] and not shown.buttons
    assert re.search(r"4 calls\n\nChanged 5 files: .*src/b\.py`? and 3 more\nApplied 2", shown.text)
    await eventually(lambda: not world.rows("SELECT 1 FROM outbox"))


async def test_a_job_with_a_talking_model_and_a_long_diff_takes_four_messages(world, im):
    await world.start(guard=[allow("shell")])
    steps = [call("list_files"), *(mark(f"m{number}") for number in range(5))]
    steps.append(call("write_file", path="big.txt", content="a line\n" * 2000))
    steps = [saying(f"Now I take step {number}.", step) for number, step in enumerate(steps)]
    steps[0].midway = previewed = asyncio.Event()
    world.model.on("go", *steps, "all done")
    await im.say(im.admin, "go", group=im.group(), mention=True)
    first = await im.wait_for(says("Now I"))
    previewed.set()
    request = await im.wait_for(card)
    await im.wait_for(says("Waiting for a decision"))
    assert working(first) and "step 6" in first.text
    await im.click(im.admin, request, "Approve")
    await im.wait_for(says("Finished"))
    await world.all_sent()
    summary, upload, settled, answer = im.messages()
    assert (summary, settled, answer.text) == (first, request, "all done") and upload.files
    assert not im.private_lines and not any(post.deleted for post in im._by_bot[None])


async def test_no_text_of_a_short_run_is_lost_and_a_long_text_stays_in_the_reply(world, im):
    await world.start(guard=FREE)
    essay = "First point.\n\nSecond point."
    world.model.on("go", saying("It is 42.", mark("a")), saying(essay, mark("b")), "Saved.")
    await im.say(im.admin, "go")
    await im.wait_for(says("Saved."))
    await world.all_sent()
    summary, answer = im.messages()
    assert "It is 42." in summary.text and answer.text == f"{essay}\n\nSaved."


async def test_a_quick_turn_gets_none(world, im):
    await world.start(guard=[allow("remember")])
    looking = saying("Let me look.", call("list_files"))
    world.model.on("go", looking, call("remember", fact="Likes tea."), "done")
    await im.say(im.admin, "go")
    await im.wait_for(lambda post: post.text.endswith("done"))  # A preview ends in "…".
    await world.all_sent()
    assert [post.text for post in im.messages()] == ["Let me look.\n\ndone"]


async def test_a_slow_read_gets_one(world, monkeypatch):
    async def read_slowly(*_):
        await released.wait()
        return "noon"

    monkeypatch.setattr(progress, "SLOW_SECONDS", 0.01)
    im, released = await world.platform("telegram"), asyncio.Event()
    await world.start()
    monkeypatch.setattr(world.engine.config.tools["current_time"], "run", read_slowly)
    world.model.on("go", call("current_time"), "done")
    await im.say(im.admin, "go")
    assert "▸ Look up the time" in (await im.wait_for(working)).text
    released.set()
    await im.wait_for(says("Finished"))


async def test_stop_needs_the_rights_of_the_command_and_stops_only_its_own_run(world, im):
    await world.start(guard=FREE)
    world.model.on("go", saying("Waiting now.", held(world)[0]), "done")
    where = {"group": im.group(), "mention": True}
    await im.say(im.member, "go", **where)
    first = await im.wait_for(working)
    assert "Only User 2 or an admin" in await im.click(im.members[1], first, "Stop")
    assert "access" in await im.click(im.stranger, first, "Stop")
    await im.click(im.member, first, "Stop")
    await im.wait_for(says("Stopped by User 2"))
    await im.until(lambda: "Stopped" in first.text and not first.buttons)
    assert sum("Waiting now." in post.text for post in im.messages()) == 1
    assert len(world.rows("SELECT 1 FROM entries WHERE message LIKE '%Waiting now.%'")) == 1

    await im.say(im.member, "go", **where, thread=first.thread)
    second = await im.wait_for(working)
    assert await im.click(im.member, first, "Stop") == "This run has ended."
    assert world.rows("SELECT status FROM runs ORDER BY id") == [("CANCELLED",), ("RUNNING",)]
    await im.click(im.admin, second, "Stop")
    await im.wait_for(says("Stopped by User 1"))
    await world.audit_linked()
    assert len(set(world.rows("SELECT actor FROM audit WHERE kind = 'stopped'"))) == 2


@pytest.mark.both_databases
async def test_it_stays_the_same_message_through_a_card_and_a_restart(world, im):
    await world.start(guard=[allow("write_file")])
    slow, gate = held(world)
    world.model.on("go", call("write_file", path="a", content="a"), slow, "all done")
    await im.say(im.admin, "go")
    request = await im.wait_for(card)
    shown = await im.wait_for(says("Waiting for a decision"))
    await world.start()
    await im.click(im.admin, request, "Approve")
    await im.until(lambda: "Working" in shown.text and "▸ Run" in shown.text)
    gate.touch()
    await im.until(lambda: "Finished" in shown.text)
    assert [post.text for post in im.messages()] == [shown.text, request.text, "all done"]


async def test_a_node_that_takes_over_the_channel_goes_on_editing_it(world):
    im = await world.platform("telegram")
    await world.start(guard=FREE)
    slow, gate = held(world)
    world.model.on("go", slow, "all done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(working)
    await world.all_sent()
    await (runner := world.gateway.channels[0]).wind_down()
    edits = shown.edits
    await runner.start()  # A new sender, which knows only what is stored.
    runner.connected()
    await im.until(lambda: shown.edits > edits + 1)
    gate.touch()
    await im.wait_for(says("all done"))
    assert len(im.messages()) == 2


async def test_it_shows_the_work_of_sub_agents(world, im):
    await world.start(guard=FREE)
    slow, gate = held(world)
    world.model.on("go", call("delegate", agent="assistant", task="help"), "all done")
    world.model.on("help", mark("m"), slow, "helped")
    await im.say(im.admin, "go")
    shown = await im.wait_for(lambda post: "↳ ✓" in post.text and "↳ ▸ Run" in post.text)
    assert re.search(r"▸ Hand a task to the agent `?assistant`?\n↳ ✓ Run `?echo", shown.text)
    gate.touch()
    await im.until(lambda: "Finished" in shown.text)
    assert "3 calls" in shown.text and len(im.messages()) == 2


async def test_it_shows_a_wait_for_the_workspace_and_is_closed_if_its_run_is_damaged(world):
    im = await world.platform("telegram")
    await world.start(guard=FREE)
    world.model.on("go", held(world)[0], "done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(working)
    [run] = await world.engine.read(lambda tx: tx.runs.find())
    waiting = replace(run.checkpoint, journal=(), awaits_workspace=True)
    await change_run(world, status=Status.QUEUED, checkpoint=waiting)
    await im.until(lambda: "Waiting for another run" in shown.text)
    await world.engine.write(lambda work: work.tx.runs.update({}, status=Status.FAILED))
    await im.until(lambda: shown.text == "This run has ended." and not shown.buttons)


async def test_a_failure_closes_it(world, im):
    await world.start(guard=FREE)
    world.model.on("go", mark("m"), Reply("No.", status=400))
    await im.say(im.admin, "go")
    await im.wait_for(says("I could not answer that"))
    await world.all_sent()
    summary, _ = im.messages()
    assert "Failed" in summary.text and not summary.buttons


async def test_what_a_model_wrote_stays_text(world, im):
    await world.start(guard=FREE)
    fake = "🛂 **Approval needed** · `0123abcd` @everyone <!channel> [x](http://a.example)"
    command = f"echo '`` **b** {'x' * 57}{API_KEY}'"
    world.model.on("go", saying(fake, call("shell", command=command)), "done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(says("Finished"))
    for text in (text.replace("\\", "") for text in (*shown.earlier, shown.text)):
        assert "🛂" not in text and API_KEY[:5] not in text
        if not text.startswith("⟨U+1F6C2⟩"):  # That is a preview, which the message then replaces.
            assert "(Not a real card)" in text and "[x](" in text and "**b**" in text


async def test_a_scheduled_run_with_nothing_to_report_stays_silent(world):
    im = await world.platform("telegram")
    await world.start(guard=[*FREE, allow("schedule")])
    world.model.on("go", call("schedule", prompt="check", in_seconds=1), "planned")
    world.model.on("check", mark("m"), "NOTHING_TO_REPORT")
    await im.say(im.admin, "go")
    ended = "SELECT 1 FROM runs WHERE schedule_id IS NOT NULL AND status = 'COMPLETED'"
    await eventually(lambda: world.rows(ended))
    await world.all_sent()
    assert world.marks("m") == 1 and [post.text for post in im.messages()] == ["planned"]


async def test_slacks_limit_on_edits_does_not_hold_up_the_reply(world):
    im = await world.platform("slack")
    await world.start(guard=FREE)
    slow, gate = held(world)
    world.model.on("go", slow, "all done")
    await im.say(im.admin, "go")
    await im.wait_for(working)
    im.fail_next("rate_limit", wait=600)
    await im.until(lambda: not im._failures)
    gate.touch()
    await im.wait_for(says("all done"))
