"""Who must agree: quorums across platforms, scopes, reminders, and approvers out of reach."""

import pytest

from sayso.config import SettingsError
from tests.fakes.model import call, texts
from tests.support.api import eventually
from tests.support.team import answer, ask, audited, card, client, says
from tests.support.world import PLATFORMS, allow, mark


async def test_asked_in_telegram_and_approved_in_slack_and_discord_across_a_kill(world):
    telegram, slack, discord = [await world.platform(kind) for kind in PLATFORMS]
    approvers = [f"slack:{slack.admin}", f"discord:{discord.admin}"]
    await world.spawn(guard=[ask(approvers=approvers, quorum=2, self_approval=False)])
    world.model.on("deploy", mark("m"), "deployed")
    await telegram.say(telegram.member, "deploy")
    copies = [await im.wait_for(card) for im in (telegram, slack, discord)]
    assert all(copy.buttons == ["Approve", "Deny", "Edit"] for copy in copies)  # No grants.
    assert "1 of 2" in await slack.click(slack.admin, copies[1], "Approve")
    for im in (telegram, slack, discord):
        await im.wait_for(says("So far: User 1"))
    await world.all_sent()
    await world.spawn()
    assert world.marks("m") == 0
    await discord.click(discord.admin, copies[2], "Approve")
    await telegram.wait_for(says("deployed"))
    await eventually(lambda: not any(copy.buttons for copy in copies))
    assert world.marks("m") == 1
    kinds = [entry["kind"] for entry in world.audit_entries()]
    assert kinds == ["policy", "request", "vote", "vote", "settled", "execution", "result"]
    assert [actor for actor, _ in audited(world, "vote")] == approvers
    [(_, request)], [(_, execution)] = audited(world, "request"), audited(world, "execution")
    assert execution["basis"] == f"request:{request['request']}"
    status, output = await world.command("audit", "show")
    assert status == 0 and "echo ran >> m" in output and all(who in output for who in approvers)


async def test_an_approver_elsewhere_gets_a_card_that_was_asked_in_a_group(world):
    telegram, slack = await world.platform("telegram"), await world.platform("slack")
    await world.start(guard=[ask(approvers=[f"slack:{slack.stranger}"])])
    world.model.on("go", mark("m"), "done")
    await telegram.say(telegram.member, "go", group=telegram.group(), mention=True)
    await slack.wait_for(card, slack.stranger)
    await world.all_sent()
    # They may not chat, and can still decide in words.
    assert "Denied" in await answer(slack, slack.stranger, "!deny not on a Friday")
    await telegram.wait_for(says("done"))
    assert "Reason: not on a Friday" in texts(world.model.requests[-1], "tool")[-1]
    assert "pairing code" in await answer(slack, slack.stranger, "hello")


async def test_an_approver_who_cannot_be_reached_is_reported_and_can_fetch_the_card(world, im):
    await world.start(guard=[ask(approvers=[f"{im.kind}:{im.admin}", "web:nobody"])])
    im.blocked.add(im.admin)
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go")
    assert "web:nobody cannot be reached" in (await im.wait_for(card, im.member)).text
    await im.wait_for(says(f"{im.admin} cannot be reached"), im.member)
    [request] = await world.api.pending()
    assert len(request["warnings"]) == 2
    im.blocked.clear()
    fetch = f"!request {request['approvalId'][:8]}"
    assert "Only someone who can decide" in await answer(im, im.members[1], fetch)
    await im.say(im.admin, fetch)
    await im.click(im.admin, await im.wait_for(card, im.admin), "Approve")
    await im.wait_for(says("done"), im.member)


async def test_those_who_have_not_voted_get_one_reminder(world):
    im = await world.platform("telegram")
    first, second = im.members[1:3]
    rule = ask(approvers=[f"telegram:{first}", f"telegram:{second}"], quorum=2)
    await world.start(guard=[rule])
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go")
    await im.click(first, await im.wait_for(card, first), "Approve")
    [[share]] = world.rows(
        "SELECT (remind_at - created_at) / (expires_at - created_at) FROM decisions"
    )
    assert share == pytest.approx(0.75)
    world.rows("UPDATE decisions SET remind_at = 1")
    await world.start()
    await im.wait_for(says("Reminder"), second)
    await world.all_sent()
    await world.start()
    await answer(im, second, "!whoami")
    assert [post.chat for post in im.messages() if "Reminder" in post.text] == [second]


async def test_rules_hold_for_the_person_agent_channel_or_tenant_that_they_name(world):
    rules = [
        allow("shell") | {"person": "web:ada", "agent": ["Ops"]},
        {"tool": "shell", "action": "deny", "tenant": "acme"},
        {"tool": "shell", "action": "deny", "agent": "intern"},
        allow("shell") | {"channel": "web", "person": ["web:bo"]},
    ]
    api = await world.start(guard=rules)
    ops, intern = [
        (await api.data("POST", "/api/v1/agents", {"name": name}))["id"]
        for name in ("ops", "intern")
    ]
    ada, bo = await client(world, "ada"), await client(world, "bo")
    world.model.on("go", mark("m"), "done")
    world.model.on("pass", call("delegate", agent="assistant", task="go"), "passed")
    for who, agent, message, status, marks in [
        (ada, ops, "go", "COMPLETED", 1),
        (ada, 1, "go", "PAUSED", 1),
        (api, ops, "go", "PAUSED", 1),
        (bo, 1, "go", "COMPLETED", 2),
        (bo, intern, "go", "COMPLETED", 2),
        (bo, intern, "pass", "COMPLETED", 2),  # Delegating does not shed the intern's rule.
    ]:
        run = await who.chat(message, agent=agent)
        assert (run["status"], world.marks("m")) == (status, marks)
    assert len(audited(world, "refusal")) == 2


@pytest.mark.parametrize(
    ("rule", "told"),
    [
        (ask(channel="slak"), "guard[1].channel: there is no channel 'slak'"),
        (ask(person="ada"), "guard[1].person: 'ada' should be CHANNEL:ID"),
        (ask(agent=[]), "guard[1].agent"),
        (ask(approvers=["web:a"], quorum=2), "more than its approvers"),
    ],
)
async def test_a_rule_that_cannot_work_stops_the_start(world, rule, told):
    with pytest.raises(SettingsError) as error:
        await world.start(guard=[rule])
    assert told in str(error.value)


async def test_forged_replayed_and_foreign_presses_change_nothing_and_are_recorded(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go", group=im.group(), mention=True)
    shown = await im.wait_for(card)
    assert "Only an admin" in await im.click(im.stranger, shown, "Always allow")
    real = shown.data["Deny"]
    shown.data["Deny"] = "approve:" + "0" * 24
    assert "no such request" in await im.click(im.admin, shown, "Deny")
    shown.data["Deny"] = real
    await im.click(im.admin, shown, "Deny")
    assert "Already settled" in await im.click(im.admin, shown, "Approve")
    await im.wait_for(says("done"))
    refused = [(actor.partition(":")[2], f["why"]) for actor, f in audited(world, "vote_refused")]
    assert refused == [(im.stranger, "forbidden"), (im.admin, "notfound"), (im.admin, "conflict")]
    assert world.marks("m") == 0 and not world.rows("SELECT 1 FROM grants")


async def test_guard_explain_names_the_rule_and_why_others_did_not_decide(world):
    rules = [
        allow("shell", command="git *"),
        allow("shell") | {"person": "web:ada"},
        ask(match={"command": "kubectl *"}, approvers=["web:a", "web:b"], quorum=2),
    ]
    world.configure(guard=rules)
    status, output = await world.command("guard", "explain", "shell", "command=git log; kubectl x")
    assert status == 0 and output.startswith("ASK")
    for line in ("2 must approve, out of: web:a, web:b", '"git *"}): matches only a part'):
        assert line in output
    assert "only for person web:ada" in output and '"kubectl *"}): DECIDES' in output
    status, output = await world.command("guard", "explain", "shell", "command=git log > notes")
    assert output.startswith("ASK") and "cannot allow a command that writes a file" in output
    status, output = await world.command("guard", "explain", "shel")
    assert status == 1 and "no tool called 'shel'" in output


async def test_a_rule_for_an_agent_that_does_not_exist_is_named_at_the_start(world, caplog):
    await world.start(guard=[ask(agent=["Assistant", 1]), ask(agent=["assistant", "intren"])])
    [warning] = [line for line in caplog.messages if line.startswith("guard[")]
    assert warning.startswith("guard[2].agent: there is no agent 'intren'")
