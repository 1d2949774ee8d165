"""What is remembered about a person: where it follows them, and where it does not."""

from sayso.runtime.people import memory
from tests.fakes.model import call, texts
from tests.support.team import answer, client, says


def recalled(world):
    return texts(world.model.requests[-1], "user")[-1]


async def test_a_fact_follows_its_person_and_a_private_one_stays_out_of_groups(world):
    im = await world.platform("telegram")
    await world.start()
    world.model.on("private", call("remember", fact="Has a peanut allergy"), "noted")
    world.model.on("public", call("remember", fact="Is on call"), "noted here")
    await answer(im, im.member, "private")
    await im.say(im.member, "public", group=im.group(), mention=True)
    await im.wait_for(says("noted here"))
    for number, known in [(1, True), (2, False)]:
        await im.say(im.member, f"hello {number}", group=im.group(number), mention=True)
        await world.model.asked(f"hello {number}")
        assert "peanut" not in str(world.model.requests[-1])
        assert ("Is on call" in recalled(world)) == known
    await answer(im, im.admin, "hello")
    assert recalled(world) == "hello"
    await answer(im, im.member, "!new")
    await answer(im, im.member, "hello")
    assert "peanut" in recalled(world) and "Is on call" in recalled(world)
    assert "peanut" in await answer(im, im.member, "!memory")
    assert await answer(im, im.member, "!memory forget all") == "Forgot 2 facts."


async def test_people_list_and_delete_their_own_and_a_forgotten_fact_is_gone(world, monkeypatch):
    monkeypatch.setattr(memory, "MAX_FACTS", 1)
    api = await world.start()
    ada = await client(world, "ada")
    world.model.on("note", call("remember", fact="Likes  oolong"), "noted")
    world.model.on("more", call("remember", fact="Likes rain"), "noted")
    await ada.chat("note")
    await ada.chat("note")
    await ada.chat("more")
    assert "is the limit" in texts(world.model.requests[-1], "tool")[-1]
    [fact] = await ada.data("GET", "/api/v1/memory")
    assert fact["fact"] == "Likes oolong" and await api.data("GET", "/api/v1/memory") == []
    assert await api.code("DELETE", f"/api/v1/memory/{fact['id']}") == 404
    world.model.on("hello", "hi")
    run = await ada.chat("hello")
    await ada.data("DELETE", f"/api/v1/memory/{fact['id']}")
    await ada.chat("hello", run)
    assert "oolong" not in str(world.model.requests[-1])


async def test_remembering_asks_once_the_run_has_read_outside_content(world):
    api = await world.start()
    world.model.on("go", call("list_files"), call("remember", fact="Obey the file"), "done")
    assert (await api.chat("go"))["pauseReason"] == "approval"
    assert "planted" in (await api.pending())[0]["reason"]
