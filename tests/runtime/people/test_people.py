"""Pairing, linking accounts, and removing someone."""

import re

from sayso.runtime.admin import pairing
from tests.fakes.model import Reply, call, texts
from tests.support.team import answer, ask, audited, card, client, says
from tests.support.world import mark


def code_in(text):
    return re.search(r"code is `?(\w{8})", text)[1]


def pairing_card(post):
    return post.buttons == ["Let in", "Refuse"]


async def test_an_admin_lets_a_stranger_in_by_a_button(world, im):
    await world.start()
    code = code_in(await answer(im, im.stranger, "hello"))
    shown = await im.wait_for(pairing_card, im.admin)
    assert code in shown.text and im.stranger in shown.text and not world.model.requests
    assert "Only an admin" in await im.click(im.member, shown, "Let in")
    await im.click(im.admin, shown, "Let in")
    await im.wait_for(says("been let in"), im.stranger)
    await im.wait_for(says("Let in by User 1"), im.admin)
    await world.start()
    assert await answer(im, im.stranger, "hello") == "echo: hello"
    assert "No such pairing code" in await im.click(im.admin, shown, "Refuse")


async def test_codes_are_few_expire_and_are_accepted_or_refused_from_the_terminal(
    world, monkeypatch
):
    monkeypatch.setattr(pairing, "MAX_OPEN", 3)
    im = await world.platform("telegram")
    api = await world.start()
    taken, refused, late, extra = [im.user(number) for number in range(90, 94)]
    codes = [code_in(await answer(im, user, "hello")) for user in (taken, refused, late)]
    assert "Too many are asking" in await answer(im, extra, "hello")
    status, output = await world.command("pair", f" {codes[0].lower()}")
    assert (status, output.strip()) == (0, f"telegram:{taken} is let in.")
    await api.data("POST", f"/api/v1/pairings/{codes[1]}/refuse")
    await world.all_sent()
    world.rows(f"UPDATE pairings SET expires_at = 1 WHERE code = '{codes[2]}'")
    assert await api.code("POST", f"/api/v1/pairings/{codes[2]}/accept") == 404
    await world.start()
    await im.wait_for(says("Expired"), im.admin)
    assert "turned your request down" in await answer(im, refused, "please")
    assert await answer(im, taken, "hi") == "echo: hi"
    assert not any(post.buttons for post in im.messages(im.admin))


async def link(one, one_user, other, other_user):
    offer = await answer(one, one_user, "!link")
    typed = re.search(r"!link \w+", offer)[0]
    assert "Linked with" in await answer(other, other_user, typed)
    await one.wait_for(says("now linked"), one_user)
    return typed


async def test_linked_accounts_share_memory_and_budget_but_not_rights(world):
    telegram, slack = await world.platform("telegram"), await world.platform("slack")
    await world.start(limits={"daily_tokens_per_user": 20_000})
    world.model.on("note", call("remember", fact="Likes oolong"), "noted")
    await answer(telegram, telegram.admin, "note")
    typed = await link(telegram, telegram.admin, slack, slack.member)
    assert "not known" in await answer(slack, slack.members[1], typed)
    world.model.on("costly", Reply("phew", tokens=30_000))
    await answer(slack, slack.member, "costly")
    assert "Likes oolong" in texts(world.model.requests[-1], "user")[-1]
    assert "has used today's budget" in await answer(telegram, telegram.admin, "hi")
    assert "Only an admin" in await answer(slack, slack.member, "!people")


async def test_a_link_code_typed_in_a_group_is_void(world):
    im = await world.platform("telegram")
    await world.start()
    typed = re.search(r"!link \w+", await answer(im, im.admin, "!link"))[0]
    await im.say(im.members[1], typed, group=im.group(), mention=True)
    await im.wait_for(says("void"))
    assert "not known" in await answer(im, im.member, typed)


async def test_linked_accounts_count_once_and_cannot_approve_their_own_request(world):
    api = await world.start(guard=[ask(quorum=2, self_approval=False)])
    asker, alias, one, same, other = [
        await client(world, name, "approver") for name in ("asker", "alias", "one", "same", "other")
    ]
    world.model.on("go", mark("m"), "done")
    run = await asker.chat("go")
    assert await alias.decide(run) == 200
    await api.data("PUT", "/api/v1/people/web:asker/link", {"account": "web:alias"})
    assert (await api.pending())[0]["votes"] == [] and await alias.decide(run) == 403
    code = await one.data("POST", "/api/v1/link")
    await same.data("POST", "/api/v1/link", code)
    assert [await who.decide(run) for who in (one, same)] == [200, 409]
    assert await same.code("DELETE", "/api/v1/people/web:same/link") == 403
    assert world.marks("m") == 0 and await other.decide(run) == 200
    await asker.reaches(run, "COMPLETED")
    assert world.marks("m") == 1


async def test_removal_ends_votes_runs_grants_schedules_and_outranks_the_settings(world):
    im = await world.platform("telegram")
    asker, leaver, second, third = im.members[:4]
    approvers = [f"telegram:{user}" for user in (leaver, second, third)]
    rule = ask(match={"command": "* m"}, approvers=approvers, quorum=2)
    api = await world.start(guard=[rule, {"tool": "schedule", "action": "allow"}])
    world.model.on("go", mark("m"), "done")
    world.model.on("own", mark("own"), "did own")
    world.model.on("more", mark("more"), "did more")
    world.model.on("later", call("schedule", prompt="tick", in_seconds=3600), "scheduled")
    await im.say(leaver, "own")
    await im.click(im.admin, await im.wait_for(card, im.admin), "Always allow")
    await im.wait_for(says("did own"))
    await answer(im, leaver, "more")
    await answer(im, leaver, "later")
    assert world.rows("SELECT 1 FROM schedules")
    await im.say(asker, "go")
    shown = await im.wait_for(says("2 people must agree"), leaver)
    await im.click(leaver, shown, "Approve")
    await im.wait_for(says("So far: User 3"), asker)

    assert "Removed" in await answer(im, im.admin, f"!people remove {leaver}")
    await im.wait_for(says("So far: nobody"), asker)
    assert not world.rows("SELECT 1 FROM schedules UNION SELECT 1 FROM grants")
    [request] = await api.pending()
    assert "no longer have access" in await im.click(leaver, shown, "Approve")
    assert "1 of 2" in await im.click(second, await im.wait_for(card, second), "Approve")
    await world.all_sent()
    await world.start()
    assert "no longer have access" in await answer(im, leaver, "hello")

    await api.data("DELETE", f"/api/v1/people/telegram:{third}/access")
    await api.reaches(request, "COMPLETED")
    assert "2 must approve it, and only 1 may" in texts(world.model.requests[-1], "tool")[-1]
    assert world.marks("m") == world.marks("more") == 0
    await api.data("PUT", f"/api/v1/people/telegram:{leaver}/access")
    assert await answer(im, leaver, "back") == "echo: back"
    assert len(audited(world, "vote_lapsed")) == 1


async def test_an_admin_manages_their_own_channel_and_not_themselves(world):
    telegram, slack = await world.platform("telegram"), await world.platform("slack")
    api = await world.start()
    for whom, told in [
        (f"slack:{slack.member}", "only the people of telegram"),
        (telegram.admin, "cannot remove yourself"),
        ("mail:x", "CHANNEL:ID"),
    ]:
        assert told in await answer(telegram, telegram.admin, f"!people remove {whom}")
    listing = await answer(telegram, telegram.admin, "!people")
    assert f"telegram:{telegram.member} member" in listing and "slack" not in listing
    ada = await client(world, "ada", "admin")
    assert await ada.code("DELETE", "/api/v1/people/web:admin/access") == 409
    await api.data("DELETE", "/api/v1/people/web:ada/access")
    assert await ada.code("GET", "/api/v1/agents") == 401


async def test_an_admin_cannot_split_in_two_to_make_up_a_quorum(world):
    telegram, slack = await world.platform("telegram"), await world.platform("slack")
    own = [f"telegram:{telegram.admin}", f"slack:{slack.member}"]
    api = await world.start(guard=[ask(approvers=[*own, "web:admin"], quorum=2)])
    await link(telegram, telegram.admin, slack, slack.member)
    world.model.on("go", mark("m"), "done")
    await api.chat("go")
    await telegram.click(telegram.admin, await telegram.wait_for(card), "Approve")
    assert "another admin" in await answer(telegram, telegram.admin, f"!people unlink {own[0]}")
    assert "already counted" in await slack.click(
        slack.member, await slack.wait_for(card), "Approve"
    )
    await api.data("DELETE", f"/api/v1/people/{own[0]}/link")


async def test_erasing_a_voter_takes_their_name_off_an_open_card(world):
    im = await world.platform("telegram")
    api = await world.start(guard=[ask(quorum=2)])
    await client(world, "ada", "approver")
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go")
    await im.click(im.admin, await im.wait_for(card, im.admin), "Approve")
    shown = await im.wait_for(says("So far: User 1"), im.member)
    await api.data("DELETE", f"/api/v1/people/telegram:{im.admin}")
    await world.all_sent()
    assert "So far: nobody" in shown.text and "User 1" not in str(
        world.rows("SELECT * FROM outbox")
    )
    assert len(audited(world, "vote_lapsed")) == 1
