"""`ask_user` over HTTP. The chats' side is in `channels/test_asking.py`."""

import pytest

from tests.fakes.model import call, texts
from tests.support.team import client

pytestmark = pytest.mark.both_databases


async def test_a_question_rests_the_run_until_its_asker_answers(world):
    api = await world.start()
    ada = await client(world, "ada")
    world.model.on("paint", call("ask_user", question="Which?", choices=["red", "blue"]), "done")
    run = await ada.chat("paint")
    assert (run["status"], run["pauseReason"]) == ("PAUSED", "question")
    assert (await ada.data("GET", "/api/v1/agents/1/state"))["state"] == "WAITING_USER_INPUT"
    await world.start()
    path = f"/api/v1/approvals/{run['approvalId']}/answer"
    assert await api.code("POST", path, {"answer": "red"}) == 403
    assert await ada.decide(run) == await ada.code("POST", path, {"answer": " "}) == 400
    await ada.data("POST", path, {"answer": "blue"})
    await ada.reaches(run, "COMPLETED")
    assert texts(world.model.requests[-1], "tool") == ["ada answers: blue"]


async def test_the_next_message_in_the_session_answers_it_and_one_elsewhere_does_not(world):
    api = await world.start()
    world.model.on("paint", call("ask_user", question="Which?"), "done")
    run = await api.chat("paint")
    assert (await api.chat("green"))["content"] == "echo: green"
    answered = await api.chat("teal", run, clientMessageId="once")
    assert (answered["runId"], answered["content"]) == (run["runId"], "done")
    assert (await api.chat("teal", run, clientMessageId="once"))["runId"] == run["runId"]
