"""Editing a request's call over HTTP: who may, what the new request must meet, and what runs."""

import json

import pytest

from sayso.runtime.core.values import OPERATOR
from tests.fakes.model import API_KEY, Reply, call, texts
from tests.support.api import at, eventually
from tests.support.team import ask, audited, client
from tests.support.world import allow, mark

TEAM = ["web:ann", "web:bob", "web:cat"]


def edit(api, request, arguments=None, **body):
    body = body or {"arguments": arguments or {"command": "echo ran >> new"}}
    return api.ask("POST", f"/api/v1/approvals/{request['approvalId']}/edit", body)


async def edited(api, request, arguments=None, **body):
    answer = await edit(api, request, arguments, **body)
    assert answer["code"] == 200, answer
    return answer["data"]


async def waiting(world, reply=None, api=None):
    world.model.on("go", reply or mark("old"), "done")
    return await (api or world.api).chat("go")


async def team(world, role="approver"):
    return [await client(world, name, role) for name in ("ann", "bob", "cat")]


async def pending_ids(world):
    return [request["approvalId"] for request in await world.api.pending()]


async def test_the_edited_call_runs_after_a_restart_and_the_model_and_the_audit_log_know(world):
    api = await world.start()
    run = await waiting(world)
    new = await edited(await client(world, "ann", "approver"), run)
    assert (new["replaces"], new["editedBy"]) == (run["approvalId"], ["web:ann"])
    assert (await api.run(run))["approvalId"] == new["approvalId"]
    old, _ = await api.data("GET", "/api/v1/approvals")
    assert (old["status"], old["replacedBy"]) == ("void", new["approvalId"])
    assert await api.decide(run) == (await edit(api, run))["code"] == 409

    await world.start()
    assert await api.decide(new) == 200
    await api.reaches(run, "COMPLETED")
    assert (world.marks("old"), world.marks("new")) == (0, 1)
    told = texts(world.model.requests[-1], "tool")[-1]
    assert "edited this call" in told and '{"command":"echo ran >> new"}' in told
    [(editor, facts)] = audited(world, "edit")
    assert (editor, facts["request"]) == ("web:ann", run["approvalId"])
    assert facts["replacedBy"] == new["approvalId"]
    await world.audit_linked()
    rows = world.rows("SELECT text FROM audit WHERE kind IN ('request', 'execution') ORDER BY seq")
    assert [json.loads(text)["command"][-3:] for [text] in rows] == ["old", "new", "new"]


@pytest.mark.parametrize(
    ("body", "code", "says"),
    [
        ({"arguments": {"no_such": 1}}, 400, "command: Field required"),
        ({"arguments": {"command": "ls", "timeout": -1}}, 400, "timeout"),
        ({"arguments": {"command": "echo ran >> old"}}, 400, "changes nothing"),
        ({"arguments": {"command": "echo [secret]"}}, 400, "holds a secret"),
        ({"arguments": {"command": f"echo {API_KEY}"}}, 400, "holds a secret"),
        ({"arguments": {"command": json.loads("[" * 40 + "]" * 40)}}, 400, "nested"),
        ({"arguments": {"command": "ls; rm x"}}, 403, "Guard rule 1"),
        ({"arguments": {"command": "reboot"}}, 403, "denied for ann"),
        ({"arguments": ["ls"]}, 400, "arguments"),
        ({"fields": None}, 400, "either"),
        ({"fields": {"comand": "ls"}}, 400, "The arguments are: command"),
        ({"fields": {"timeout": "[1"}}, 400, "timeout is not valid JSON"),
    ],
)
async def test_a_refused_edit_says_why_and_leaves_the_request_as_it_was(world, body, code, says):
    deny = {"tool": "shell", "action": "deny"}
    rules = [deny | {"match": {"command": "rm *"}}]
    rules.append(deny | {"match": {"command": "reboot"}, "person": "web:ann"})
    api = await world.start(guard=rules)
    run = await waiting(world)
    before = await api.pending()
    answer = await edit(await client(world, "ann", "approver"), run, **body)
    assert answer["code"] == code and says in answer["msg"] and API_KEY not in answer["msg"]
    assert await api.pending() == before
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    assert world.marks("old") == 1


async def test_only_someone_who_may_decide_can_edit(world):
    await world.start(guard=[ask(approvers=["web:ann"])])
    asker = await client(world, "max")
    run = await waiting(world, api=asker)
    others = [asker, await client(world, "bob", "approver"), await client(world, "eve")]
    others.append(await client(world, "ann", "admin", tenant="other"))
    assert [(await edit(api, run))["code"] for api in others] == [403, 403, 404, 404]
    assert len(audited(world, "vote_refused")) == 4


async def test_an_edit_voids_votes_and_keeps_the_quorum_though_a_rule_allows_the_new_call(world):
    rules = [allow("shell", command="echo ran >> new"), ask(approvers=TEAM, quorum=2)]
    api = await world.start(guard=rules)
    ann, bob, _ = await team(world)
    run = await waiting(world)
    await ann.decide(run)
    new = await edited(bob, run)
    assert (new["votes"], new["quorum"], new["approvers"], new["offers"]) == ([], 2, TEAM, [])
    await bob.decide(new)
    assert await pending_ids(world) == [new["approvalId"]]
    await ann.decide(new)
    await api.reaches(run, "COMPLETED")
    assert (world.marks("old"), world.marks("new")) == (0, 1)


async def test_the_new_call_meets_its_own_stricter_rule(world):
    await world.start(guard=[ask(match={"command": "*new"}, approvers=TEAM[:2], quorum=2)])
    *_, cat = await team(world)
    new = await edited(cat, await waiting(world))
    assert (new["quorum"], new["approvers"]) == (2, TEAM[:2])
    assert "Guard rule 1" in new["reason"] and await cat.decide(new) == 403


async def test_a_named_approver_cannot_edit_their_way_to_a_call_that_needs_an_admin(world):
    await world.start(guard=[ask(match={"command": "*old"}, approvers=TEAM)])
    ann, *_ = await team(world, "member")
    run = await waiting(world)
    answer = await edit(ann, run)
    assert answer["code"] == 400 and "other approvers" in answer["msg"]
    assert (await edited(ann, run, {"command": "cat old"}))["approvers"] == TEAM


async def test_a_named_approver_cannot_add_a_command_that_is_not_theirs(world):
    rules = [allow("shell", command="head *"), ask(match={"command": "echo *"}, approvers=TEAM)]
    rules += [ask(match={"command": "mail *"}, approvers=["asker"]), ask(match={"command": "rm *"})]
    await world.start(guard=rules)
    ann = await client(world, "ann")
    run = await waiting(world, call("shell", command="echo a | sort"))
    for command in (
        "echo a; touch x",
        "touch x; echo a",
        "echo a; rm x",
        "echo $(touch x)",
        "echo a > x",
        "PATH=. echo a",
        "./x/echo a",
        "mail eve",
        "echo a; mail eve",
    ):
        answer = await edit(ann, run, {"command": command})
        assert answer["code"] == 400 and "other approvers" in answer["msg"], command
    new = await edited(ann, run, {"command": "echo b | sort | head -1"})
    assert new["approvers"] == TEAM

    run = await waiting(world, call("shell", command="echo a > x"))
    assert (await edit(ann, run, {"command": "echo $(touch y) > x"}))["code"] == 400
    assert (await edited(ann, run, {"command": "echo b > x"}))["approvers"] == TEAM


async def test_an_added_command_keeps_the_quorum_or_the_denial_that_it_has_by_itself(world):
    rules = [ask(match={"command": "echo *"}), ask(match={"command": "cat *"}, quorum=2)]
    await world.start(guard=[*rules, ask(action="deny")])
    ann, *_ = await team(world)
    run = await waiting(world, call("shell", command="echo a"))
    assert (await edit(ann, run, {"command": "echo a; touch x"}))["code"] == 403
    assert (await edited(ann, run, {"command": "echo a; cat x"}))["quorum"] == 2


async def test_an_approver_of_schedules_cannot_make_one_grant_a_command_of_their_own(world):
    rules = [ask(tool="schedule", approvers=TEAM), ask(match={"command": "echo *"}, approvers=TEAM)]
    await world.start(guard=rules)
    ann, plain = await client(world, "ann"), {"prompt": "Check.", "cron": "0 9 * * *"}
    run = await waiting(world, call("schedule", **plain))
    for command, code in (("echo a; touch x", 400), ("echo a", 200)):
        grants = [{"tool": "shell", "arguments": {"command": command}}]
        assert (await edit(ann, run, plain | {"grants": grants}))["code"] == code


async def test_an_escalation_does_not_follow_an_edit_to_a_call_that_needs_an_admin(world):
    later = {"after": "1s", "to": ["web:ann"]}
    api = await world.start(guard=[ask(match={"command": "echo *"}, escalate=later)])
    ann = await client(world, "ann")
    run = await waiting(world, call("shell", command="echo a"))
    await eventually(ann.pending)
    same_rule = await edited(ann, run, {"command": "echo b"})
    other = await edited(ann, same_rule, {"command": "touch x"})
    assert await ann.decide(other) in (403, 404)
    assert await api.decide(other) == 200


async def test_the_asker_confirms_their_own_edit_only_under_the_same_rule(world):
    await world.start(guard=[ask(match={"command": "echo *"}, approvers=["asker"])])
    asker = await client(world, "max")
    run = await waiting(world, call("shell", command="echo a"), asker)
    new = await edited(asker, run, {"command": "echo b"})
    assert new["approvers"] == ["asker"]
    assert await asker.decide(await edited(asker, new, {"command": "touch x"})) == 403


async def test_every_editor_counts_as_an_asker(world):
    api = await world.start(guard=[ask(approvers=TEAM, self_approval=False)])
    ann, bob, cat = await team(world)
    run = await waiting(world)
    last = await edited(bob, await edited(ann, run, {"command": "echo first"}))
    assert last["editedBy"] == TEAM[:2]
    assert [await ann.decide(last), await bob.decide(last)] == [403, 403]
    refused = await edit(cat, last, {"command": "echo third"})
    assert refused["code"] == 400 and "too few approvers" in refused["msg"]
    await cat.decide(last)
    await api.reaches(run, "COMPLETED")
    assert world.marks("new") == 1


async def test_a_grant_is_for_the_edited_call_and_never_stands_in_for_an_edits_card(world):
    api = await world.start()
    run = await waiting(world)
    await api.decide(await edited(api, run), grant="always")
    await api.reaches(run, "COMPLETED")
    [grant] = await api.data("GET", "/api/v1/grants")
    assert grant["arguments"] == {"command": "echo ran >> new"}
    again = await edited(api, await waiting(world))
    assert await pending_ids(world) == [again["approvalId"]] and world.marks("new") == 1


async def test_the_new_card_has_its_own_diff_and_asks_again_if_its_file_changes(world):
    api = await world.start(guard=[allow("write_file", path="b.txt"), ask(tool="write_file")])
    run = await waiting(world, call("write_file", path="a.txt", content="one\r\n"))
    new = await edited(api, run, fields={"path": "b.txt", "content": "two"})
    assert new["arguments"] == {"path": "b.txt", "content": "two\r\n"}
    assert "+two" in new["diff"] and "b.txt" in new["summary"]
    [[folder]] = world.rows("SELECT folder FROM sessions")
    (file := world.data / "workspaces" / folder / "b.txt").parent.mkdir(exist_ok=True)
    file.write_text("changed meanwhile\n")
    await api.decide(new)
    [again] = await eventually(api.pending)
    assert "changed since" in again["reason"] and again["editedBy"] == ["web:admin"]
    await api.decide(again)
    await api.reaches(run, "COMPLETED")
    assert file.read_bytes() == b"two\r\n"


async def test_a_sub_agents_call_is_edited_from_the_persons_own_session(world):
    api = await world.start()
    await api.data("POST", "/api/v1/agents", {"name": "helper"})
    world.model.on("subtask", mark("old"), "child done")
    run = await waiting(world, call("delegate", agent="helper", task="subtask"))
    new = await edited(api, run)
    assert (new["runId"], (await api.run(run))["approvalId"]) == (run["runId"], new["approvalId"])
    await api.decide(new)
    await api.reaches(run, "COMPLETED")
    assert (world.marks("old"), world.marks("new")) == (0, 1)


async def test_the_calls_that_an_edited_schedule_would_grant_are_judged_and_granted(world):
    api = await world.start(guard=[ask(match={"command": "rm *"}, action="deny")])

    def granting(command):
        grants = [{"tool": "shell", "arguments": {"command": command}}]
        return {"prompt": "Check.", "cron": "0 9 * * *", "grants": grants}

    run = await waiting(world, call("schedule", **granting("ls")))
    assert (await edit(api, run, granting("rm x")))["code"] == 403
    await api.decide(await edited(api, run, granting("pwd")))
    await api.reaches(run, "COMPLETED")
    [grant] = await api.data("GET", "/api/v1/grants")
    assert grant["arguments"] == {"command": "pwd"}


async def test_a_failed_run_lists_the_edited_call_as_the_one_that_ran(world):
    api = await world.start()
    world.model.on("go", mark("old"), Reply("Bad request.", status=400))
    run = await api.chat("go")
    await api.decide(await edited(api, run))
    assert "shell(echo ran >> new)" in (await api.reaches(run, "FAILED"))["error"]


async def test_a_question_cannot_be_edited(world):
    api = await world.start()
    run = await waiting(world, call("ask_user", question="Which?"))
    answer = await edit(api, run, {"question": "What?"})
    assert answer["code"] == 400 and "Only a tool call" in answer["msg"]


async def test_a_denied_edit_tells_the_model_which_call_was_denied(world):
    api = await world.start()
    run = await waiting(world)
    await api.decide(await edited(api, run), "deny")
    await api.reaches(run, "COMPLETED")
    told = texts(world.model.requests[-1], "tool")[-1]
    assert "echo ran >> new" in told and "was denied" in told


async def test_a_stream_shows_the_old_request_end_before_the_new_one_begins(world):
    api = await world.start()
    run = await waiting(world)
    new = await edited(api, run)
    async with api.watch(at(run, "sse/connect"), after=0) as stream:
        await stream.until("approval_resolved")
        *_, resolved, required = await stream.until("approval_required")
    assert resolved.data["replacedBy"] == required.data["approvalId"] == new["approvalId"]


async def test_erasing_an_editor_removes_their_name(world):
    im = await world.platform("telegram")
    api = await world.start()
    world.model.on("go", mark("old"), "done")
    await im.say(im.member, "go")
    [request] = await eventually(api.pending)
    await im.say(im.admin, f"/edit {request['approvalId']} pwd")
    await im.wait_for(lambda post: "Edited by User 1" in post.text)
    await world.engine.erase(f"telegram:{im.admin}", OPERATOR)
    stored = str(world.rows("SELECT edit FROM decisions UNION SELECT checkpoint FROM runs"))
    assert "someone erased" in stored and "User 1" not in stored


async def test_a_call_whose_path_has_two_spellings_can_be_edited(world):
    await world.start(guard=[ask(tool="write_file", match={"path": "*.txt"}, approvers=TEAM)])
    run = await waiting(world, call("write_file", path="a.txt", content="one"))
    [[folder]] = world.rows("SELECT folder FROM sessions")
    (workspace := world.data / "workspaces" / folder).mkdir(parents=True, exist_ok=True)
    (workspace / "b.txt").write_text("old")
    (workspace / "link.txt").symlink_to("b.txt")
    new = await edited(await client(world, "ann"), run, fields={"path": "link.txt"})
    assert new["approvers"] == TEAM
