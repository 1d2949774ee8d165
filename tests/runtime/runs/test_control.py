"""Pause, resume, cancel, steer and branch, over HTTP."""

import asyncio

import pytest

from tests.fakes.model import Reply, call, texts
from tests.support.api import at, eventually
from tests.support.commands import running
from tests.support.world import allow, mark

pytestmark = pytest.mark.both_databases


async def held(world, said="go", reply=None, session="new", **more):
    """A run that waits at the model, and the event that lets it go on."""
    go = asyncio.Event()
    world.model.on(
        said, Reply(calls=reply.calls, before=go) if reply else Reply("done", before=go), "done"
    )
    run = await world.api.submit(said, session, **more)
    await world.model.asked(said)
    return run, go


async def test_a_pause_waits_for_the_checkpoint_and_no_call_starts_after_it(world):
    api = await world.start(guard=[allow("shell")])
    run, go = await held(world, reply=mark("m"))
    assert (await api.data("POST", at(run, "pause")))["status"] == "PAUSE_REQUESTED"
    go.set()
    assert (await api.reaches(run, "PAUSED"))["pauseReason"] == "user"
    await world.start()
    assert world.marks("m") == 0
    await api.data("POST", at(run, "resume"))
    await api.reaches(run, "COMPLETED")
    assert (world.marks("m"), len(world.model.requests)) == (1, 2)


async def test_a_run_that_resumes_after_other_turns_answers_its_own_message(world):
    api = await world.start()
    run, go = await held(world, "first")
    await api.data("POST", at(run, "pause"))
    await world.start()  # The model's reply is lost, so it will be asked again.
    await api.reaches(run, "PAUSED")
    await api.chat("second", run)
    go.set()
    await api.data("POST", at(run, "resume"))
    assert (await api.reaches(run, "COMPLETED"))["content"] == "done"
    await api.chat("third", run)
    resumed, following = (request["messages"] for request in world.model.requests[-2:])
    assert following[: len(resumed)] == resumed


async def test_a_pause_during_the_last_reply_keeps_the_answer_for_the_resume(world):
    api = await world.start()
    run, go = await held(world)
    await api.data("POST", at(run, "pause"))
    go.set()
    await api.reaches(run, "PAUSED")
    await api.data("POST", at(run, "resume"))
    assert (await api.reaches(run, "COMPLETED"))["content"] == "done"
    assert len(world.model.requests) == 1


async def test_resume_takes_back_a_pause_that_has_not_happened_yet(world):
    api = await world.start()
    run, go = await held(world)
    await api.data("POST", at(run, "pause"))
    assert (await api.data("POST", at(run, "resume")))["status"] == "RUNNING"
    go.set()
    await api.reaches(run, "COMPLETED")


async def test_resume_lifts_only_a_persons_pause(world):
    api = await world.start()
    run, go = await held(world, reply=mark("m"))
    assert await api.code("POST", at(run, "resume")) == 409
    go.set()
    await api.reaches(run, "PAUSED")
    assert await api.code("POST", at(run, "resume")) == 409
    assert world.marks("m") == 0
    await api.data("POST", at(run, "cancel"))
    for action in ("resume", "pause", "cancel"):
        assert await api.code("POST", at(run, action)) == 409


async def test_a_queued_message_is_controlled_by_its_id(world):
    api = await world.start()
    run, go = await held(world)
    dropped, paused, last = [await api.submit(n, run, clientMessageId=n) for n in "abc"]
    await api.data("POST", at(run, "cancel"), {"clientMessageId": "a"})
    await api.data("POST", at(run, "pause"), {"clientMessageId": "b"})
    assert await api.code("POST", at(run, "cancel"), {"clientMessageId": "z"}) == 404
    go.set()
    await api.reaches(last, "COMPLETED")
    await api.data("POST", at(run, "resume"), {"clientMessageId": "b"})
    await api.reaches(paused, "COMPLETED")
    assert (await api.run(dropped))["status"] == "CANCELLED"
    assert texts(world.model.requests[-1], "user") == ["go", "c", "b"]


async def test_cancel_kills_the_command_and_the_session_goes_on(world):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", call("shell", command="trap '' TERM; sleep 6002; true"), "done")
    run = await api.submit("go")
    behind = await api.submit("hello", run)
    await eventually(lambda: running("sleep 6002", world.data))
    assert (await api.data("POST", at(run, "cancel")))["runId"] == run["runId"]
    await eventually(lambda: not running("sleep 6002", world.data))
    await api.reaches(behind, "COMPLETED")
    assert "outcome is unknown" in texts(world.model.requests[-1], "tool")[0]


async def test_a_steer_waits_until_the_open_calls_have_their_results(world):
    api = await world.start()
    run, go = await held(world, reply=call("current_time"))
    await api.data("POST", at(run, "steer"), {"content": "be brief"})
    go.set()
    assert (await api.reaches(run, "COMPLETED"))["content"] == "echo: be brief"
    roles = [message["role"] for message in world.model.requests[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "user"]


async def test_an_edit_starts_a_branch_and_the_ledger_keeps_the_old_one(world):
    api = await world.start()
    world.model.on("three", mark("m"), "done")
    first = await api.chat("one")
    second, waiting = await api.chat("two", first), await api.chat("three", first)
    await api.chat("2", first, replacesTurnId=second["turnId"])
    assert texts(world.model.requests[-1], "user") == ["one", "2"]
    assert [text for _, text in await api.history(first)] == ["one", "echo: one", "2", "echo: 2"]
    assert ((await api.run(waiting))["status"], await api.pending()) == ("CANCELLED", [])
    kept = await world.engine.read(lambda tx: tx.entries.find())
    assert "echo: two" in [entry.message.content for entry in kept]

    await api.chat("3", first, replacesTurnId=waiting["turnId"])  # Back onto the old branch.
    assert texts(world.model.requests[-1], "user") == ["one", "two", "3"]
    assert (
        await api.code("POST", at(first, "chat"), {"content": "x", "replacesTurnId": "no"}) == 404
    )


async def test_beyond_the_workers_and_the_waiting_room_a_run_fails_visibly(world):
    api = await world.start(limits={"max_concurrent_runs": 1, "max_waiting_sessions": 1})
    _, go = await held(world)
    waiting = await api.submit("second")
    await eventually(lambda: world.engine.node.dispatcher.waiting)
    refused = await api.chat("third")
    assert refused["status"] == "FAILED" and "busy" in refused["error"]
    assert (await api.run(waiting))["status"] == "QUEUED"
    go.set()
    await api.reaches(waiting, "COMPLETED")


async def test_a_worker_that_never_hears_of_a_cancel_runs_nothing(world, monkeypatch, caplog):
    api = await world.start(guard=[allow("shell")])
    monkeypatch.setattr(world.engine.node.dispatcher, "interrupt", lambda *_: None)
    run, go = await held(world, reply=mark("m"))
    await api.data("POST", at(run, "cancel"))
    history = await api.history(run)
    world.model.on("next", "Next.")
    go.set()
    assert (await api.chat("next", run))["content"] == "Next."  # So the lane is free again.
    assert world.marks("m") == 0 and (await api.history(run))[:-2] == history
    assert (await api.run(run))["status"] == "CANCELLED" and "ERROR" not in caplog.text


async def test_a_node_that_was_frozen_after_storing_its_intent_starts_no_call(world, monkeypatch):
    api = await world.start(guard=[allow("shell")])
    run, go = await held(world, reply=mark("m"))
    monkeypatch.setattr(type(world.engine.node), "may_act", False)
    go.set()
    await eventually(lambda: world.rows("SELECT 1 FROM events WHERE type = 'tool_call_start'"))
    await eventually(lambda: not world.engine.node.hub.drafts)
    assert world.marks("m") == 0 and (await api.run(run))["status"] != "COMPLETED"


async def test_a_stale_worker_changes_nothing(world):
    api = await world.start(guard=[allow("shell")])
    run, go = await held(world, reply=mark("m"))

    def take_over(work):
        work.lock_session(run["sessionId"]).run_version += 1

    await world.engine.write(take_over)
    go.set()
    await eventually(lambda: not world.engine.node.hub.drafts)
    assert world.marks("m") == 0 and await api.history(run) == [("user", "go")]
    assert (await api.run(run))["usage"]["promptTokens"] == 0
