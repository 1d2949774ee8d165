"""Approval cards in chat: who sees them, who may decide, and what they show."""

import asyncio
import re

from sayso.runtime.runs import submissions
from tests.fakes.model import Reply, call, texts
from tests.support.api import eventually
from tests.support.world import allow, mark


def card(post):
    return post.buttons[:2] == ["Approve", "Deny"]


def says(text):
    return lambda post: text in post.text


async def test_two_clicks_run_it_once_and_the_card_says_who_decided(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(card)
    assert "echo ran >> m" in shown.text and world.marks("m") == 0
    lines = await asyncio.gather(*(im.click(im.admin, shown, "Approve") for _ in range(2)))
    assert all("Approved by User 1" in line for line in lines)
    await im.wait_for(says("done"))
    assert "Approved by User 1" in await im.click(im.admin, shown, "Deny")
    assert not shown.buttons and "Approved by User 1" in shown.text
    assert (world.marks("m"), len(im.messages())) == (1, 2)


async def test_a_bystanders_click_does_nothing(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go", group=im.group(), mention=True)
    shown = await im.wait_for(card)
    for user in (im.member, im.stranger):
        for label in ("Approve", "Deny"):
            assert "Only an admin" in await im.click(user, shown, label)
    assert card(shown) and len(await world.api.pending()) == 1
    await im.click(im.admin, shown, "Deny")
    assert (await im.wait_for(says("done"))).thread == shown.thread
    assert world.marks("m") == 0


async def test_a_members_request_reaches_the_admin_and_every_copy_settles(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go")
    copies = [await im.wait_for(card, chat) for chat in (im.member, im.admin)]
    await im.click(im.admin, copies[1], "Approve")
    await im.wait_for(says("done"), im.member)
    await im.until(lambda: not any(copy.buttons for copy in copies))
    assert world.marks("m") == 1


async def test_an_admin_of_another_channel_cannot_decide(world):
    asking, other = await world.platform("slack"), await world.platform("discord")
    await world.start(
        guard=[{"tool": "shell", "action": "ask", "notify": f"discord:{other.group()}"}]
    )
    world.model.on("go", mark("m"), "done")
    await asking.say(asking.member, "go")
    assert "Only an admin" in await other.click(other.admin, await other.wait_for(card), "Approve")


async def test_a_quorum_counts_each_person_once(world):
    one, two = await world.platform("telegram"), await world.platform("slack")
    approvers = [f"telegram:{one.admin}", f"slack:{two.admin}"]
    await world.start(
        guard=[{"tool": "shell", "action": "ask", "approvers": approvers, "quorum": 2}]
    )
    world.model.on("go", mark("m"), "done")
    await one.say(one.member, "go")
    first, second = await one.wait_for(card, one.admin), await two.wait_for(card, two.admin)
    assert await one.click(one.admin, first, "Approve") == "Counted: 1 of 2."
    assert "already counted" in await one.click(one.admin, first, "Approve")
    await two.wait_for(says("So far: User 1"))
    assert world.marks("m") == 0
    await two.click(two.admin, second, "Approve")
    await one.wait_for(says("done"), one.member)
    assert world.marks("m") == 1


async def test_a_long_script_is_shown_to_its_last_line_before_any_button(world, im):
    await world.start()
    lines = [f"echo line{number:04}" for number in range(450)]
    world.model.on("go", call("shell", command="\n".join(lines)), "done")
    await im.say(im.admin, "go")
    last = await im.wait_for(card)
    parts = im.messages()
    assert len(parts) > 1 and parts[-1] is last and not any(p.buttons for p in parts[:-1])
    assert re.findall(r"echo line\d+", "\n".join(part.text for part in parts)) == lines
    await im.click(im.admin, last, "Deny")
    await im.wait_for(says("done"))
    assert "Denied by User 1" in "".join(part.text for part in im.messages()) and not last.buttons


async def test_hidden_characters_and_fences_in_a_call_are_shown_for_what_they_are(world):
    im = await world.platform("telegram")
    await world.start()
    world.model.on("go", call("shell", command="ls\u202e\r\n```\n**Approved**"), "done")
    await im.say(im.admin, "go")
    assert "ls⟨U+202E⟩⟨U+000D⟩\n```\n**Approved**" in (await im.wait_for(card)).text


async def test_what_was_said_before_a_card_stays_above_it(world, im):
    await world.start()
    asking = Reply("I will mark it now.", mark("m").calls, midway=(go := asyncio.Event()))
    world.model.on("go", asking, "done")
    await im.say(im.admin, "go")
    await im.wait_for(says("I will"))
    go.set()
    await im.click(im.admin, await im.wait_for(card), "Approve")
    await im.wait_for(says("done"))
    before, _, after = im.messages()
    assert (before.text, after.text) == ("I will mark it now.", "done")


async def test_with_several_cards_a_typed_decision_needs_an_id_or_a_reply(world, im):
    await world.start()
    cards = {}
    for name in "abc":
        world.model.on(name, mark(name), f"finished {name}")
        await im.say(im.admin, name)
        cards[name] = await im.wait_for(lambda post, n=name: card(post) and f">> {n}" in post.text)
    await world.all_sent()
    await im.say(im.admin, "!approve")
    await im.wait_for(says("Several requests"))
    await im.say(im.admin, "!approve", reply_to=cards["b"])
    await im.wait_for(says("finished b"))
    await im.say(im.admin, f"!deny {re.search('[0-9a-f]{8}', cards['a'].text)[0]} too risky")
    await im.wait_for(says("finished a"))
    assert "too risky" in texts(world.model.requests[-1], "tool")[-1]
    await im.say(im.admin, "!approve 123")
    await im.wait_for(says("not a request's id"))
    await im.command(im.admin, "/approve")
    await im.wait_for(says("finished c"))
    assert [world.marks(name) for name in "abc"] == [0, 1, 1]


async def test_a_typed_approval_is_not_for_a_card_that_has_not_arrived(world):
    im = await world.platform("telegram")
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    im.fail_next("rate_limit", wait=600)
    await im.say(im.admin, "go")
    await eventually(api.pending)
    await im.say(im.admin, "!approve")
    await eventually(lambda: world.rows("SELECT 1 FROM outbox WHERE text LIKE 'No such%'"))
    assert len(await api.pending()) == 1


async def test_someone_who_has_lost_access_gets_no_replay(world):
    im = await world.platform("slack")
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go")
    shown = await im.wait_for(card, im.admin)
    world.channels["slack"]["allow"] = []
    await world.start()
    await im.click(im.admin, shown, "Approve")
    await im.wait_for(says("no longer has access"), im.member)
    assert world.marks("m") == 0


async def test_a_message_over_an_hour_old_asks_before_an_allowed_side_effect(world, monkeypatch):
    monkeypatch.setattr(submissions, "LATE_SECONDS", -60)
    im = await world.platform("slack")
    await world.start(guard=[allow("shell")])
    world.model.on("go", call("current_time"), mark("m"), "done")
    await im.say(im.admin, "go")
    assert "over an hour old" in (await im.wait_for(card)).text and world.marks("m") == 0


async def test_an_expired_card_loses_its_buttons(world, im):
    await world.start(approvals={"timeout": "500ms"})
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    assert not (await im.wait_for(says("Expired"))).buttons
    assert await im.wait_for(says("Nobody decided in time"))
