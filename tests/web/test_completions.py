"""OpenAI's own SDK, talking to an agent."""

import asyncio
import base64
import json

import openai
import pytest

from tests.fakes.model import Reply, call, delta, texts
from tests.support.api import at, eventually
from tests.support.documents import picture
from tests.support.team import audited, client
from tests.support.world import allow, mark


def user(content):
    return {"role": "user", "content": content}


def data_url(kind, data):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


class Chat:
    """A client that keeps the messages and nothing else."""

    def __init__(self, sdk, stream=False, *messages):
        self.sdk, self.stream, self.messages = sdk, stream, list(messages)

    async def say(self, content, **options):
        messages = [*self.messages, user(content)]
        got = await self.sdk.chat.completions.create(
            model="assistant", messages=messages, stream=self.stream, **options
        )
        if self.stream:
            self.chunks = [chunk async for chunk in got]
            choices = [(chunk, choice) for chunk in self.chunks for choice in chunk.choices]
            text = "".join(choice.delta.content or "" for _, choice in choices)
            got, last = choices[-1]
        else:
            [last] = got.choices
            text = last.message.content
        assert last.finish_reason == "stop"
        self.last, self.run = got, got.sayso
        self.messages = [*messages, {"role": "assistant", "content": text}]
        return text

    def back(self, turns=1):
        del self.messages[-2 * turns :]
        return self


@pytest.fixture
async def sdk(world):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    options = {"base_url": f"{world.api.url}/v1", "api_key": world.api.token, "max_retries": 0}
    async with openai.AsyncOpenAI(**options, http_client=http) as made:
        yield made


@pytest.fixture(params=["whole", "stream"])
def chat(request, sdk):
    return Chat(sdk, request.param == "stream")


async def test_a_conversation_stays_in_its_session_and_branches_when_edited(world, chat):
    await world.start()
    world.model.on("time?", call("current_time"), "It is late.")
    assert await chat.say("time?") == "It is late."
    session = chat.run["sessionId"]
    await world.start()
    assert await chat.say("two") == "echo: two"
    assert len(texts(world.model.requests[-1], "tool")) == 1  # Which the client never had.
    second = list(chat.messages)
    assert await chat.back().say("other") == "echo: other"
    assert texts(world.model.requests[-1], "user") == ["time?", "other"]
    assert chat.run["sessionId"] == session
    chat.messages = second  # Back to the branch that the session has left.
    await chat.say("three")
    assert texts(world.model.requests[-1], "user") == ["time?", "two", "three"]
    assert chat.run["sessionId"] != session


async def test_a_stream_has_words_thoughts_and_usage(world, sdk):
    await world.start()
    looking = Reply("Let me look.", calls=[("current_time", {})])
    late = [delta(reasoning_content="Hm."), delta(content="It is"), delta("stop", content=" late.")]
    world.model.on("time?", looking, Reply(raw=late))
    chat = Chat(sdk, True)
    said = await chat.say("time?", stream_options={"include_usage": True})
    assert said == "Let me look.\n\nIt is late."
    deltas = [chunk.choices[0].delta for chunk in chat.chunks[:-1]]
    assert deltas[0].role == "assistant" and len(deltas) > 4
    assert "".join(getattr(one, "reasoning_content", "") for one in deltas) == "Hm."
    assert chat.chunks[-1].usage.prompt_tokens == chat.run["usage"]["promptTokens"] > 0
    async with sdk.chat.completions.stream(model="assistant", messages=[user("hi")]) as helper:
        assert (await helper.get_final_completion()).choices[0].message.content == "echo: hi"


async def test_foreign_history_and_system_messages_reach_the_model_once(world, sdk):
    await world.start()
    tool_call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = Chat(
        sdk,
        False,
        {"role": "system", "content": "Speak French."},
        user("one"),
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "1", "content": "found-it"},
        {"role": "assistant", "content": [{"type": "text", "text": "un"}]},
    )
    await chat.say("two")
    session = chat.run["sessionId"]
    await chat.say("three")
    users = texts(world.model.requests[-1], "user")
    assert [users[0], users[-1]] == ["one", "three"] and "found-it" in users[1]
    assert ["Speak French." in text for text in users] == [False, False, True, False]
    assert "French" not in texts(world.model.requests[-1], "system")[0]
    chat.messages[0]["content"] = "Speak German."
    await chat.say("four", response_format={"type": "json_object"})
    latest = texts(world.model.requests[-1], "user")[-1]
    assert "Speak German." in latest and "JSON" in latest and chat.run["sessionId"] == session


async def test_pictures_and_files(world, sdk):
    await world.start(models={"default": world.model.settings | {"vision": True}})
    world.model.intercept = lambda request: Reply("Seen.")
    notes = {"filename": "notes.txt", "file_data": data_url("text/plain", b"the-notes")}
    parts = [
        {"type": "text", "text": "look"},
        {"type": "image_url", "image_url": {"url": data_url("image/png", picture())}},
        {"type": "file", "file": notes},
    ]
    chat = Chat(sdk)
    await chat.say(parts)
    await chat.say("again")
    chat.messages[-1]["content"] = "Edited, so that no session has this history."
    await chat.say("and again")
    for request in map(json.dumps, world.model.requests):
        assert (request.count("data:image/"), request.count("the-notes")) == (1, 1)
    link = {"type": "image_url", "image_url": {"url": f"{world.model.url}/a.png"}}
    with pytest.raises(openai.BadRequestError, match="data URL"):
        await chat.say([link])
    broken = {"type": "file", "file": {"filename": "a.pdf", "file_data": "JVBERi0xLjQK"}}
    assert "a.pdf" in await chat.say([broken])


async def test_an_approver_decides_the_card_above_by_typing(world, chat):
    api = await world.start()
    world.model.on("go", mark("a"), mark("b"), mark("c"), "All done.")
    card = await chat.say("go")
    assert "echo ran >> a" in card and "`!approve`" in card and world.marks("a") == 0
    assert (chat.run["status"], chat.run["pauseReason"]) == ("PAUSED", "approval")
    assert await chat.back().say("go") == card and len(await api.pending()) == 1
    assert "echo ran >> b" in await chat.say("!approve")
    # Sent again, it must not approve the next call, which its sender has not seen.
    again = await chat.back().say("!approve")
    assert "decided nothing" in again and "echo ran >> b" in again
    assert "echo ran >> c" in await chat.say("/deny Not that one")
    assert await chat.say("!approve") == "Approved by admin.\n\nAll done."
    assert [world.marks(name) for name in "abc"] == [1, 0, 1]
    assert [facts["choice"] for _, facts in audited(world, "vote")] == [
        "approve",
        "deny",
        "approve",
    ]
    assert await chat.say("thanks") == "echo: thanks"


async def test_a_member_waits_and_gets_the_result_later(world, chat):
    api = await world.start()
    chat.sdk = chat.sdk.with_options(api_key=(await client(world, "ada")).token)
    world.model.on("go", mark("a"), "All done.")
    assert "waits for an approver" in await chat.say("go")
    run = chat.run
    assert "Only an admin can decide" in await chat.say("!approve")
    assert await chat.say("meanwhile") == "echo: meanwhile"
    assert "echo ran >> a" in await chat.say("!status")
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    assert await chat.say("well?") == "About “go”: All done.\n\n---\n\necho: well?"
    assert await chat.say("next") == "echo: next"
    assert "Nothing waits" in await chat.say("!status")
    await chat.say("last")
    assert chat.run["sessionId"] == run["sessionId"] and world.marks("a") == 1

    chat.messages = []
    await chat.say("go")
    await api.decide(chat.run)
    assert await chat.say("!status") == "All done."
    await chat.say("go")
    assert await chat.say("!stop") == "Stopped by ada." and await api.pending() == []


async def test_a_question_is_answered_only_once_it_was_seen(world, sdk):
    api = await world.start()
    world.model.on("go", mark("a"), call("ask_user", question="Which one?"), "That one, then.")
    chat = Chat(sdk)
    await chat.say("go")
    await api.decide(run := chat.run)
    await eventually(lambda: world.rows("SELECT 1 FROM decisions WHERE kind = 'question'"))
    assert await chat.say("done yet?") == "echo: done yet?"
    assert "Which one?" in await chat.say("!status")
    assert await chat.say("the blue") == "That one, then."
    assert chat.run["runId"] == run["runId"]
    assert "the blue" in texts(world.model.requests[-1], "tool")[-1]


async def test_a_spent_budget_stops_a_run_and_refuses_the_next(world, sdk):
    await world.start(limits={"daily_tokens_per_user": 50_000})
    world.model.on("go", Reply(calls=[("current_time", {})], tokens=60_000), "Done.")
    chat = Chat(sdk)
    assert "`!approve` (Extend)" in await chat.say("go") and chat.run["pauseReason"] == "budget"
    with pytest.raises(openai.RateLimitError, match="daily_tokens_per_user"):
        await Chat(sdk).say("more")
    assert (await chat.say("!approve")).endswith("Done.")


async def test_a_blocked_run_goes_on_by_its_own_words(world, sdk):
    api = await world.start()
    world.model.on("go", mark("a"), "Done.")
    await (chat := Chat(sdk)).say("go")
    await api.data("PUT", "/api/v1/agents/1", {"systemPrompt": "Changed."})
    assert "`!continue` or `!abandon`" in await chat.say("!approve")
    assert "The choices here are" in await chat.say("!approve") and world.marks("a") == 0
    assert (await chat.say("!continue")).endswith("Done.") and world.marks("a") == 1


async def test_a_retry_repeats_no_side_effect(world, sdk):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("a"), Reply("Done.", before=(gate := asyncio.Event())))
    first = asyncio.create_task(Chat(sdk).say("go"))
    await world.model.asked("go", 2)
    first.cancel()
    await eventually(lambda: not world.engine.node.hub.mailboxes)
    second = asyncio.create_task(Chat(sdk).say("go"))
    await eventually(lambda: world.engine.node.hub.mailboxes)
    await world.start()
    with pytest.raises(openai.InternalServerError, match="is stopping"):
        await second
    gate.set()
    await api.reaches({"runId": world.rows("SELECT id FROM runs")[0][0]}, "COMPLETED")
    assert await Chat(sdk).say("go") == "Done." and world.marks("a") == 1
    await Chat(sdk).say("go", extra_headers={"X-Stainless-Retry-Count": "1"})
    assert world.marks("a") == 1
    await Chat(sdk).say("go")  # It was answered, so this is meant.
    assert world.marks("a") == 2
    for key in "xxy":
        await Chat(sdk).say("go", extra_headers={"Idempotency-Key": key})
    assert world.marks("a") == 4


async def test_a_failed_run_is_an_error_that_no_client_retries_after_a_tool_ran(world, chat):
    await world.start(guard=[allow("shell")])
    chat.sdk = chat.sdk.with_options(max_retries=2)
    world.model.on("early", Reply("No way.", status=400))
    world.model.on("late", mark("a"), Reply("No way.", status=400))
    for said, status in (("early", 502), ("late", 424)):
        with pytest.raises(openai.APIError, match="No way") as caught:
            await chat.say(said)
        assert caught.value.code == "run_failed"
        assert chat.stream or caught.value.status_code == status
    assert world.marks("a") == 1 and len(world.rows("SELECT 1 FROM runs")) == 2


async def test_models_tenants_and_refusals(world, sdk):
    api = await world.start()
    for fields in ({"name": "a/b"}, {"name": "off", "enabled": False}):
        await api.data("POST", "/api/v1/agents", fields)
    assert [model.id async for model in sdk.models.list()] == ["assistant", "a/b"]
    assert (await sdk.models.retrieve("a/b")).id == "a/b"
    foreign = sdk.with_options(api_key=(await client(world, "bo", tenant="acme")).token)
    with pytest.raises(openai.NotFoundError) as caught:
        await foreign.chat.completions.create(model="a/b", messages=[user("hi")])
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError, match="not valid"):
        await sdk.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match=r"no /v1/responses\. .*chat completions"):
        await sdk.responses.create(model="assistant", input="hi")
    rootless = sdk.with_options(base_url=str(sdk.base_url).removesuffix("v1/"))
    with pytest.raises(openai.NotFoundError, match=r"base URL http://\S+/v1") as caught:
        await rootless.chat.completions.create(model="assistant", messages=[user("hi")])
    assert caught.value.type == "invalid_request_error"

    mine, ada = Chat(sdk), await client(world, "ada")
    await mine.say("hi")
    hers = Chat(sdk.with_options(api_key=ada.token), False, *mine.messages)
    await hers.say("more")
    assert await ada.code("GET", at(mine.run, "messages")) == 404
    assert [text for _, text in await ada.history(hers.run)][:3] == ["hi", "echo: hi", "more"]

    tools = [{"type": "function", "function": {"name": "theirs"}}]
    asked = {"model": "assistant", "messages": [user("hi")], "tools": tools, "temperature": 0}
    raw = await sdk.chat.completions.with_raw_response.create(**asked)
    assert set(raw.headers["X-Sayso-Ignored"].split(", ")) == {"tools", "temperature"}
    assert "theirs" not in json.dumps(world.model.requests[-1]["tools"])
    for bad, cause in (
        ({"tool_choice": "required"}, "only its own tools"),
        ({"n": 2}, "n: "),
        ({"messages": [user(" ")]}, "empty"),
        ({"messages": mine.messages}, "must be the user's"),
        ({"messages": [user([{"type": "video"}])]}, "video"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            await sdk.chat.completions.create(**asked | bad)
