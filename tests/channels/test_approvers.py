"""Reaching approvers: mentions, copies of a card, groups, reminders and escalation."""

import asyncio

import pytest

from sayso.channels.inbound import group_lookup
from tests.fakes.model import Reply, call
from tests.support.api import eventually
from tests.support.team import client
from tests.support.world import mark


def card(post):
    return post.buttons[:2] == ["Approve", "Deny"]


def says(text):
    return lambda post: text in post.text


def ask(**keys):
    return [{"tool": "shell", "action": "ask", **keys}]


async def request(world, im, user=None, text="go", **where):
    world.model.on(text, mark("m"), f"{text} is done")
    said = await im.say(user or im.member, text, **where)
    return await im.wait_for(lambda post: card(post) and post in im.answers(said))


def make_due(world, column):
    world.rows(f"UPDATE decisions SET {column} = 1 WHERE {column} IS NOT NULL")


@pytest.fixture(params=["slack", "discord"])
async def team(request, world):
    """A platform with a group of two people who may not chat. `name` is the group in settings."""
    im = await world.platform(request.param)
    im.id, im.name = ("S01", "S01") if im.kind == "slack" else ("77", "role:77")
    im.first, im.second = im.user(50), im.user(51)
    im.groups[im.id] = {im.first, im.second}
    im.approver = f"{im.kind}:{im.name}"
    im.group()
    return im


async def test_a_card_in_a_group_mentions_its_approvers(world, im):
    approver, group = im.user(50), im.group()
    await world.start(guard=ask(approvers=[f"{im.kind}:{approver}", "web:admin"]))
    shown = await request(world, im, group=group, mention=True)
    assert shown.notified == [approver] and "web:admin" in shown.text
    assert "The request:" not in shown.text
    await im.click(approver, shown, "Approve")
    await im.wait_for(says("go is done"))
    assert "Approvers" not in shown.text and not im.messages(approver)


async def test_admins_are_mentioned_unless_one_of_them_asks(world, im):
    first, second = im.group(1), im.group(2)
    await world.start()
    assert (await request(world, im, group=first, mention=True)).notified == [im.admin]
    assert not (await request(world, im, im.admin, "own", group=second, mention=True)).notified


async def test_a_copy_shows_the_request_the_reason_and_a_link(world, im):
    here, there, approver = im.group(1), im.group(2), im.user(50)
    await world.start(guard=ask(approvers=[f"{im.kind}:{approver}"], notify=f"{im.kind}:{there}"))
    reason = "The disk is full. ⟨0⟩ <!channel> [x](https://evil.test)"
    world.model.on("tidy up", Reply(reason, calls=mark("m").calls), "done")
    await im.say(im.member, "tidy up", group=here, mention=True)
    copy = await im.wait_for(card, there)
    assert "tidy up" in copy.text and "The disk is full." in copy.text
    assert copy.notified == [approver] and "Open the conversation" in copy.text
    link = {"slack": f"archives/{here}/p", "discord": "discord.com/channels/900/"}
    assert link.get(im.kind, "https://t.me/c/2000000001/") in str(copy.wire)


async def test_a_long_card_still_mentions_and_explains(world, im):
    here, there, approver = im.group(1), im.group(2), im.user(50)
    await world.start(guard=ask(approvers=[f"{im.kind}:{approver}"], notify=f"{im.kind}:{there}"))
    world.model.on("tidy up", call("shell", command="echo " + "word " * 4000), "done")
    await im.say(im.member, "tidy up", group=here, mention=True)
    copy = await im.wait_for(card, there)
    assert copy.notified == [approver] and "tidy up" in copy.text and "excerpt" in copy.text


async def test_membership_is_looked_up_when_the_button_is_pressed(world, team):
    await world.start(guard=ask(approvers=[team.approver]))
    shown = await request(world, team, group=team.group(), mention=True)
    assert shown.notified == [team.id]
    team.groups[team.id] = {team.stranger}
    assert f"Only {team.approver}" in await team.click(team.first, shown, "Approve")
    await team.click(team.stranger, shown, "Approve")
    await team.wait_for(says("go is done"))
    assert world.marks("m") == 1


async def test_a_failed_lookup_gives_nobody_a_right(world, team, monkeypatch):
    monkeypatch.setattr(group_lookup, "LOOKUP_SECONDS", 0.5)
    await world.start(guard=ask(approvers=[team.approver], quorum=2))
    shown = await request(world, team, group=team.group(), mention=True)
    assert "1 of 2" in await team.click(team.first, shown, "Approve")
    team.groups_fail = True
    assert "could not be looked up" in await team.click(team.second, shown, "Approve")
    assert team.approver in (await world.api.data("GET", "/readyz"))["groups"]
    team.groups_fail = False
    await team.click(team.second, shown, "Approve")
    await team.wait_for(says("go is done"))
    assert "groups" not in await world.api.data("GET", "/readyz")


async def test_the_vote_of_someone_who_left_the_group_lapses(world, team):
    await world.start(guard=ask(approvers=[team.approver], quorum=2))
    shown = await request(world, team, group=team.group(), mention=True)
    await team.click(team.first, shown, "Approve")
    team.groups[team.id].remove(team.first)
    assert "1 of 2" in await team.click(team.second, shown, "Approve")


async def test_a_grant_ends_when_its_giver_leaves_the_group(world, team, monkeypatch):
    monkeypatch.setattr(group_lookup, "REFRESH_SECONDS", 0.1)
    monkeypatch.setattr(group_lookup, "PAUSE_SECONDS", 0)
    await world.start(guard=ask(approvers=[team.approver]))
    await team.click(team.first, await request(world, team), "Always allow")
    await team.wait_for(says("go is done"))
    await world.start()
    world.model.on("again", mark("m"), "ran again")
    await team.say(team.member, "again")
    await team.wait_for(says("ran again"))
    team.groups[team.id].remove(team.first)
    await eventually(lambda: not world.rows("SELECT 1 FROM grants"))


async def test_a_group_can_be_admins_or_be_allowed(world, team):
    other = "S02" if team.kind == "slack" else "78"
    team.groups[other] = {team.stranger}
    allowed = team.approver.replace(team.id, other)
    world.channels[team.kind] |= {"admins": [team.name], "allow": ["group:staff"]}
    await world.start(groups={"staff": [allowed]})
    assert world.gateway.channels[0].inbound.access_gate.claim_code is None
    shown = await request(world, team, team.stranger, group=team.group(), mention=True)
    assert shown.notified == [team.id]
    assert "Only an admin" in await team.click(team.stranger, shown, "Approve")
    await team.click(team.first, shown, "Approve")
    await team.wait_for(says("go is done"))
    await team.say(team.member, "hello")
    await team.wait_for(says("pairing code"), team.member)


async def test_an_unknown_group_shows_in_health_and_in_the_doctor(world, team):
    unknown = team.approver + "9"
    await world.start(guard=ask(approvers=[unknown, team.approver]))

    async def problems():
        return (await world.api.data("GET", "/readyz")).get("groups")

    assert list(await eventually(problems)) == [unknown]
    channel = team.channel("check")
    findings = [await channel.check_group(name) for name in (team.name, team.name + "9")]
    await channel.close()
    assert [finding.status for finding in findings] == ["ok", "problem"]


async def test_a_group_from_the_settings_counts_as_it_is_at_the_vote(world):
    im = await world.platform("telegram")
    first = im.user(50)
    await world.start(groups={"ops": [f"telegram:{first}"]}, guard=ask(approvers=["group:ops"]))
    ada = await client(world, "ada", "member")
    await request(world, im)
    copy = await im.wait_for(card, first)
    assert await ada.pending() == []
    await world.start(groups={"ops": ["web:ada"]})
    assert "Only group:ops" in await im.click(first, copy, "Approve")
    [waiting] = await ada.pending()
    async with ada.request("GET", "/console/approvals") as page:
        assert ">Approve<" in await page.text()
    assert await ada.decide(waiting) == 200
    await im.wait_for(says("go is done"))


async def test_a_compound_command_needs_someone_in_both_groups(world):
    im = await world.platform("telegram")
    one, both, other = (f"telegram:{im.user(number)}" for number in (50, 51, 52))
    rules = ask(match={"command": "echo*"}, approvers=["group:a"])
    rules += ask(match={"command": "true*"}, approvers=["group:b"])
    await world.start(groups={"a": [one, both], "b": [both, other]}, guard=rules)
    world.model.on("go", mark("m", "; true"), "done")
    await im.say(im.member, "go", group=im.group(), mention=True)
    shown = await im.wait_for(card)
    assert shown.notified == [im.user(51)]
    for number in (50, 52):
        assert "Only" in await im.click(im.user(number), shown, "Approve")
    await im.click(im.user(51), shown, "Approve")
    await im.wait_for(says("done"))


async def test_only_the_asker_confirms(world):
    im = await world.platform("slack")
    await world.start(guard=ask(approvers=["asker"]))
    shown = await request(world, im, group=im.group(), mention=True)
    for user in (im.admin, im.members[1]):
        assert f"Only slack:{im.member}" in await im.click(user, shown, "Approve")
    await im.click(im.member, shown, "Approve")
    await im.wait_for(says("go is done"))


async def test_a_request_reminds_and_then_escalates_once_across_restarts(world, im):
    first, second, group = im.user(50), im.user(51), im.group()
    later = {"after": "30m", "to": [f"{im.kind}:{second}"]}
    await world.start(guard=ask(approvers=[f"{im.kind}:{first}"], remind="10m", escalate=later))
    shown = await request(world, im, group=group, mention=True)
    waits = "SELECT remind_at - created_at, escalate_at - created_at FROM decisions"
    assert world.rows(waits) == [pytest.approx((600, 1800))]
    assert "Only" in await im.click(second, shown, "Approve")
    await world.stop()
    make_due(world, "remind_at")
    await world.start()
    assert (await im.wait_for(says("Reminder"))).notified == [first]
    await world.stop()
    make_due(world, "escalate_at")
    await world.start()
    assert (await im.wait_for(says("may now decide"))).notified == [second]
    copy = await im.wait_for(card, second)
    await world.start()
    assert (await world.api.pending())[0]["escalation"]["happened"]
    await im.click(second, copy, "Approve")
    await im.wait_for(says("go is done"))
    assert world.marks("m") == 1
    assert sum("may now decide" in post.text for post in im.messages()) == 1


async def test_a_request_that_only_its_escalation_can_approve_waits_for_it(world):
    im = await world.platform("telegram")
    later = {"after": "1s", "to": [f"telegram:{im.user(51)}"]}
    own = [f"telegram:{im.member}"]
    await world.start(guard=ask(approvers=own, self_approval=False, escalate=later))
    await request(world, im)
    await im.click(im.user(51), await im.wait_for(card, im.user(51)), "Approve")
    await im.wait_for(says("go is done"))


async def test_the_agent_mentions_only_people_who_take_part(world, im):
    group, absent = im.group(), im.members[1]
    await world.start()
    others = f"@User 3 <@{absent}> @everyone <!channel> <@&77> <!subteam^S01> @User 21"
    world.model.on("one", f"First: {others} `@User 2`")
    world.model.on("two", f"Second: @User 2, your turn. {others}")
    world.model.on("three", f"Third: <@{im.member}>")
    for text, start, notified in (
        ("one", "First", []),
        ("two", "Second", [im.member]),
        ("three", "Third", [im.member]),
    ):
        await im.say(im.member, text, group=group, mention=True)
        assert (await im.wait_for(says(start))).notified == notified


async def test_a_previewed_answer_with_a_mention_is_sent_anew(world, im):
    await world.start()
    midway = asyncio.Event()
    world.model.on("go", Reply("Here is what I found out so far. Over to @User 2.", midway=midway))
    await im.say(im.member, "go", group=im.group(), mention=True)
    preview = await im.wait_for(says("Here is"))
    midway.set()
    assert (await im.wait_for(says("Over to"))).notified == [im.member]
    assert preview.deleted
