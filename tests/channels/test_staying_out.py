"""The messages that the bot stays out of, and how an admin finds out why."""

import re

import pytest

from sayso.channels import addressing
from sayso.runtime.chats import unanswered
from tests.fakes.model import call, texts
from tests.support.api import eventually
from tests.support.chatting import answer, conversation


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@bob can you look?", True),
        ("Hey @bob and @eve, look at this", True),
        ("cc @bob", True),
        ("That is odd. @bob is it yours?", True),
        ("Is it yours, @bob?", True),
        ("what do you think @bob?", True),
        ("@bob 你看一下", True),
        ("assign the ticket to @bob", False),
        ("can you page @bob?", False),
        ("invite @ann, @bob", False),
        ("@bob's deploy failed, why?", False),
        ("Summarise this. @bob needs it.", False),
        ("restart it, cc @bob", False),
        ("no names here", False),
    ],
)
def test_speaking_to_someone_differs_from_speaking_of_them(text, expected):
    assert addressing.speaks_to_others(text, re.compile(r"@\w+")) is expected


def test_only_bare_thanks_count_as_thanks():
    for text in ("thanks", "Thank you so much!", "ok, thx :+1:", "🙏", "好的，谢谢你！"):
        assert addressing.is_mere_thanks(text), text
    for text in (
        "ok",
        "👍",
        "yes thanks",
        "no thanks",
        "thanks, now restart it",
        "thanks?",
        "pretty",
    ):
        assert not addressing.is_mere_thanks(text), text


async def reasons(api, count, query=""):
    async def listed():
        rows = await api.data("GET", f"/api/v1/unanswered{query}")
        return len(rows) == count and [row["reason"] for row in reversed(rows)]

    return await eventually(listed)


async def say_to(im, user, colleague, text, **where):
    """Slack's fake escapes what a person types, so the mention is put in afterwards."""
    if im.kind != "slack":
        return await im.say(user, f"<@{colleague}> {text}", **where)
    post = im._add(im._post(where["group"], where["thread"], user, text))
    post.wire["text"] = f"<@{colleague}> {text}"
    await im._announce(post)
    return post


@pytest.mark.parametrize("kind", ["slack", "discord"])
@pytest.mark.parametrize("restart", [False, True])
async def test_in_its_own_thread_it_stays_out_but_keeps_up(world, kind, restart):
    im = await world.platform(kind)
    group, (ann, bob) = im.group(), im.members[:2]
    api = await world.start()
    here = await conversation(im, ann, group)
    await im.say(ann, "Thanks!", **here)
    await say_to(im, ann, bob, "which host is it?", **here)
    await im.say(im.stranger, "let me in", **here)
    assert await reasons(api, 3) == ["thanks", "for_others", "no_access"]
    if restart:
        await world.start()
    await answer(im, bob, "check db-3", "echo", **here)
    assert len(world.model.requests) == 2
    assert "which host is it?" in texts(world.model.requests[-1], "user")[-1]
    await answer(im, ann, "thanks", "echo", mention=True, **here)
    assert "Quoted" not in texts(world.model.requests[-1], "user")[-1]


async def test_a_discord_reply_to_a_colleague_is_theirs(world):
    im = await world.platform("discord")
    group, (ann, bob) = im.group(), im.members[:2]
    api = await world.start()
    here = await conversation(im, ann, group)
    await im.say(bob, "are you sure?", reply_to=await im.say(ann, "thanks", **here))
    assert await reasons(api, 2) == ["thanks", "for_others"]


async def test_a_telegram_reply_that_thanks_or_calls_a_colleague_is_not_answered(world):
    im = await world.platform("telegram")
    api = await world.start()
    await conversation(im, im.member, im.group())
    [post] = im.messages(im.group())
    await im.say(im.member, "thank you", reply_to=post)
    await im.say(im.member, "@bobby look at this", reply_to=post)
    assert sorted(await reasons(api, 2)) == ["for_others", "thanks"]
    await answer(im, im.member, "and then?", "echo", reply_to=post)
    await answer(im, im.member, "thanks", "echo")


async def test_mentions_only_still_takes_commands_and_answers_to_a_question(world, im):
    group = im.group()
    world.channels[im.kind]["chats"] = {group: {"mentions_only": True}}
    api = await world.start()
    here = await conversation(im, im.member, group)
    await im.say(im.member, "it is db-3", reply_to=im.messages(group)[-1])
    assert await reasons(api, 1) == ["mentions_only"]
    await answer(im, im.member, "!status", "Nothing is running", **here)
    world.model.on("go", call("ask_user", question="Which one?"), "got it")
    await answer(im, im.member, "go", "Which one?", mention=True, **here)
    await world.all_sent()
    assert ("it is db-3" in texts(world.model.requests[-1], "user")[-1]) == im.opens_threads
    await answer(im, im.member, "the first", "got it", **here)


async def test_why_tells_an_admin_and_nobody_else(world, im):
    group, other = im.group(1), im.group(2)
    api = await world.start()
    await im.say(im.member, "a secret plan", group=group, redeliver=True)
    await im.say(im.members[1], "lunch?", group=other)
    await answer(im, im.stranger, "hello")
    await reasons(api, 3)
    assert await reasons(api, 1, f"?person={im.kind}:{im.stranger}") == ["no_access"]
    assert await reasons(api, 1, f"?chat={im.kind}:{other}") == ["not_addressed"]
    assert "secret" not in str(world.rows("SELECT * FROM unanswered"))

    assert "Only an admin" in await answer(im, im.member, "!why")
    here = await answer(im, im.admin, "!why", group=group, mention=True)
    assert here.count("did not mention the bot") == 1 and im.stranger not in here
    everywhere = await answer(im, im.admin, "!why")
    assert everywhere.count("did not mention") == 2 and "has no access" in everywhere
    assert "did not mention" not in await answer(im, im.admin, f"!why {im.stranger}")
    await api.data("DELETE", f"/api/v1/people/{im.kind}:{im.member}")
    assert len(await reasons(api, 2)) == 2


async def test_the_list_is_bounded_and_talk_does_not_push_out_the_rest(world, monkeypatch):
    monkeypatch.setattr(unanswered, "ROWS", 3)
    im = await world.platform("telegram")
    await world.start()
    await answer(im, im.stranger, "hello")
    for _ in range(2):
        said = [await im.say(im.member, "talk", group=im.group()) for _ in range(4)]
        await answer(im, im.member, "hi", "echo")
        await world.start()
    kept = world.rows("SELECT message_id FROM unanswered WHERE reason = 'not_addressed'")
    assert {row[0] for row in kept} == {post.id for post in said[1:]}
    assert world.rows("SELECT count(*) FROM unanswered") == [(4,)]
    world.rows("UPDATE unanswered SET created_at = created_at - 8 * 86400")
    await world.start()
    await eventually(lambda: not world.rows("SELECT 1 FROM unanswered"))
