"""Old turns give way to a summary in requests, and stay whole in the ledger."""

import itertools
import json

from sayso.runtime.history import ledger
from sayso.runtime.models import compaction
from tests.fakes.model import Reply, call, texts
from tests.support.world import mark


def summarises(request):
    return texts(request, "system") == [compaction.SYSTEM]


def summarise_as(world, *replies):
    left = itertools.chain(replies, itertools.repeat(replies[-1]))
    world.model.intercept = lambda request: next(left) if summarises(request) else None


async def test_a_crowded_window_is_summarised_and_every_request_fits(world):
    api = await world.start(models={"default": world.model.settings | {"context_tokens": 8000}})
    summarise_as(world, *(Reply(f"gist {number}") for number in range(30)))
    run = "new"
    for number in range(30):
        run = await api.chat(f"turn {number} " + "word " * 150, run)
    summaries = [request for request in world.model.requests if summarises(request)]
    assert 2 <= len(summaries) <= 6 and "gist 0" in str(summaries[1])
    assert all(len(json.dumps(request)) < 8000 * 3 for request in world.model.requests)
    first, *kept = texts(world.model.requests[-1], "user")
    assert first.endswith(f"gist {len(summaries) - 1}")
    # Each turn is in a summary's request or still in view: none fell between the two.
    heard = {text.split()[1] for text in kept + [t for s in summaries for t in texts(s, "user")]}
    assert heard >= set(map(str, range(30))) and len(await api.history(run)) == 60
    changes = sum(
        later["messages"][: len(earlier["messages"])] != earlier["messages"]
        for earlier, later in itertools.pairwise(
            r for r in world.model.requests if not summarises(r)
        )
    )
    assert changes == len(summaries)


async def test_many_short_turns_are_summarised_before_they_leave_the_window(world, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_ENTRIES", 20)
    monkeypatch.setattr(ledger, "PAGE", 4)
    api, run = await world.start(), "new"
    summarise_as(world, Reply("gist"))
    for number in range(25):
        run = await api.chat(f"turn {number}", run)
    summarised = [text for r in world.model.requests if summarises(r) for text in texts(r, "user")]
    assert {*summarised, *texts(world.model.requests[-1], "user")} >= {
        f"turn {n}" for n in range(25)
    }
    assert len(world.model.requests[-1]["messages"]) < 20


async def test_without_a_summary_the_oldest_turns_are_left_out(world):
    api = await world.start(models={"default": world.model.settings | {"context_tokens": 4000}})
    summarise_as(world, Reply(""), Reply(status=400))
    run = "new"
    for number in range(12):
        run = await api.chat(f"turn {number} " + "word " * 150, run)
        assert run["status"] == "COMPLETED"
    assert world.rows("SELECT 1 FROM entries WHERE kind = 'compaction'") == []
    assert all(len(json.dumps(request)) < 4000 * 3 for request in world.model.requests)


async def test_compact_in_chat_keeps_a_waiting_call_whole(world):
    im = await world.platform("slack")
    await world.start()
    summarise_as(world, Reply("gist"))
    world.model.on("go", mark("m"), call("current_time"), "done")
    for text, answer in [
        ("!compact", "nothing new"),
        ("old", "echo: old"),
        ("go", "Approval"),
        ("!compact", "summarised"),
        ("new", "echo: new"),
    ]:
        await im.say(im.admin, text)
        await im.wait_for(lambda post, answer=answer: answer in post.text)
    assert "gist" in str(world.model.requests[-1]) and "echo: old" not in str(
        world.model.requests[-1]
    )
    await world.all_sent()
    await im.say(im.admin, "!approve")
    await im.wait_for(lambda post: post.text == "done")
    await im.say(im.admin, "after")
    await im.wait_for(lambda post: post.text == "echo: after")
    for request in world.model.requests[-2:]:
        assert "go" in texts(request, "user") and len(texts(request, "tool")) == 2


async def test_a_branch_from_before_a_compaction_has_its_turns_back(world):
    api = await world.start()
    summarise_as(world, Reply("gist"))
    second = await api.chat("two", await api.chat("one"))
    await api.chat("Summarise.", second, command="compact")
    await api.chat("2", second, replacesTurnId=second["turnId"])
    assert texts(world.model.requests[-1], "user") == ["one", "2"]


async def test_after_a_move_to_a_small_window_it_summarises_in_rounds_that_fit(world):
    api, run = await world.start(), "new"
    summarise_as(world, Reply("gist"))
    for number in range(70):
        run = await api.chat(f"turn {number} " + "word " * 40, run)
    world.model.requests.clear()
    await world.start(models={"default": world.model.settings | {"context_tokens": 4000}})
    await api.chat("now", run)
    assert all(len(json.dumps(request)) < 4000 * 3 for request in world.model.requests)
    heard = {text[:7].strip() for r in world.model.requests for text in texts(r, "user")}
    assert heard >= {f"turn {number}" for number in range(70)}
