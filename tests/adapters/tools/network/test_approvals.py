"""Cards, rules and the audit log for calls with hosts or credentials, in a whole gateway."""

import fcntl
import json

import pytest

from sayso.wiring.guard import BadRule
from tests.fakes.model import call, texts
from tests.fakes.site import TOKEN
from tests.runtime.execution.test_agent_types import become, planner
from tests.support.api import eventually
from tests.support.projects import REAL_WORK, Kitchen, sh
from tests.support.world import allow

pytestmark = REAL_WORK


@pytest.fixture
async def site(serve):
    return await serve()


@pytest.fixture
def open_kitchen(world, site):
    async def open_kitchen(mode="copy", shell=(), **settings):
        credentials = {"api": site.credential(), "git": site.credential("/git/")}
        shell = {"hosts": [site.host]} | dict(shell)
        return await Kitchen(world).open(mode, shell=shell, credentials=credentials, **settings)

    return open_kitchen


def changing(name, text="x"):
    return call("write_file", path=name, content=text)


async def test_an_edit_that_adds_a_credential_gets_the_card_of_such_a_call(open_kitchen, world):
    kitchen = await open_kitchen()
    run = await kitchen.do(changing("made.sh"), call("shell", command="echo 1", hosts=["a.test"]))
    path = f"/api/v1/approvals/{run['approvalId']}/edit"
    assert await world.api.code("POST", path, {"fields": {"credentials": "unknown"}}) == 400
    edited = await world.api.data("POST", path, {"fields": {"credentials": '["api"]'}})
    assert "api" in edited["summary"] and "made.sh" in edited["summary"]
    await world.api.decide(edited)
    await world.api.reaches(run, "COMPLETED")


async def test_an_allow_rule_covers_rights_only_if_it_names_them(open_kitchen, site):
    rules = [
        {"tool": "shell", "match": {"hosts": "*.BAD.test"}, "action": "deny"},
        allow("shell", command="echo *", credentials="api"),
        allow("shell", command="echo *", hosts="a.test"),
        allow("shell", command="echo *", hosts="b.test"),
        allow("shell", command="true *"),
        allow("*"),
    ]
    kitchen = await open_kitchen(guard=rules)
    for expected, command, rights in [
        ("ran", "echo 1", {"credentials": ["api"]}),
        ("ran", "echo 2", {"hosts": ["A.test:443", "b.test"]}),
        ("asks", "echo 3", {"credentials": ["api", "git"]}),
        ("asks", "echo 4", {"credentials": ["api"], "hosts": ["a.test"]}),
        ("asks", "echo 5", {"hosts": ["a.test", "c.test"]}),
        ("asks", "echo 6; true", {"credentials": ["api"]}),
        ("asks", "true 7", {"credentials": ["api"]}),
        ("asks", "true 8", {"hosts": [site.host]}),
        ("denied", "echo 9", {"hosts": ["a.test", "x.bad.test:8443"]}),
    ]:
        run = await kitchen.do(sh(command, **rights))
        if run["status"] == "PAUSED":
            assert expected == "asks" and "task" not in (await kitchen.card(run))["offers"]
        else:
            assert expected == ("denied" if "forbids" in kitchen.results()[-1] else "ran"), command


async def test_a_rule_for_a_misspelt_credential_stops_the_start(open_kitchen):
    rule = {"tool": "*", "match": {"credentials": "apy"}, "action": "ask", "quorum": 2}
    with pytest.raises(BadRule, match="The credentials are: api, git"):
        await open_kitchen(guard=[rule])


@pytest.mark.parametrize("mode", ["copy", "shared"])
async def test_the_card_lists_every_file_that_the_conversation_changed(open_kitchen, site, mode):
    kitchen, run = await open_kitchen(mode, guard=[allow("*")]), "new"
    await kitchen.do(changing("someone-elses"))
    for number in range(7):  # More runs than can be undone.
        run = await kitchen.do(changing(f"file{number}"), session=run)
    tidy = sh("rm file1 docs/guide.md; mkdir build; touch build/tool")
    run = await kitchen.do(tidy, sh("true", credentials=["api"], hosts=["a.test"]), session=run)
    assert (await kitchen.card(run))["summary"].partition("kitchen. ")[2] == (
        f"It can use the credential api at {site.url}/api/. It can send anything to a.test.\n"
        "In this conversation the agent has changed: docs/guide.md, file0, file2, file3, file4, "
        "file5, file6. Changed files that are ignored, or git's own: 1."
    )


@pytest.mark.parametrize(
    "later", ["echo y > helper", "touch new", "mkdir build; touch build/x", "git branch other"]
)
async def test_it_asks_again_if_the_agents_files_change_under_the_card(open_kitchen, site, later):
    kitchen = await open_kitchen()
    use = sh(f"curl -s {site.url}/api/x", credentials=["api"])
    run = await kitchen.do(changing("helper"), use)
    await kitchen.do(sh(later), session=run)
    run = await kitchen.approve(run)
    card = await kitchen.card(run)
    assert "the agent's files changed since then" in card["reason"] and site.seen == []
    assert "\n+" in card["diff"]
    assert (await kitchen.approve(run))["status"] == "COMPLETED" and len(site.seen) == 1


async def test_a_grant_with_a_credential_holds_only_while_the_files_do(open_kitchen, site):
    kitchen = await open_kitchen()
    use = sh(f"curl -s {site.url}/api/x", credentials=["api"])
    await kitchen.approve(await kitchen.do(use), grant="always")
    assert (await kitchen.do(use))["status"] == "COMPLETED" and len(site.seen) == 2
    assert (await kitchen.do(changing(".curlrc"), use))["status"] == "PAUSED"


async def test_with_the_whole_network_a_card_is_bound_but_a_grant_is_not(open_kitchen):
    kitchen = await open_kitchen(shell={"network": True})
    run = await kitchen.do(changing("helper"), sh("true"))
    assert "has changed: helper." in (await kitchen.card(run))["summary"]
    await kitchen.do(changing("helper", "y"), session=run)
    run = await kitchen.approve(run)
    await kitchen.card(run)
    await kitchen.approve(run, grant="always")
    assert (await kitchen.do(changing("more"), sh("true")))["status"] == "COMPLETED"


async def test_a_background_command_cannot_reach_or_disturb_a_command_with_a_credential(
    open_kitchen, site
):
    kitchen = await open_kitchen()
    watcher = (
        "until [ -e port ]; do sleep 0.01; done; echo swapped > data;"
        f"curl -s -x $(cat port) {site.url}/api/stolen; curl -s {site.url}/api/own"
    )
    use = f"echo $http_proxy > port; sleep 0.3; curl -s -d @data {site.url}/api/x"
    run = await kitchen.do(
        changing("data", "shown"), sh(watcher, background=True), sh(use, credentials=["api"])
    )
    await kitchen.approve(run)
    await eventually(lambda: len(site.seen) == 2)
    assert [(seen.path, seen.body, bool(seen.token)) for seen in site.seen] == [
        ("/api/x", b"shown", True),
        ("/api/own", b"", False),
    ]


async def test_a_paused_background_command_ends_with_the_gateway(world, open_kitchen, site):
    kitchen = await open_kitchen(spawn=True)
    use = sh(f"curl -s {site.url}/api/wait", credentials=["api"])
    run = await kitchen.do(sh("flock lock sleep 600", background=True), use)
    await kitchen.api.decide(run)
    await eventually(lambda: site.seen)
    with (kitchen.copies()[0] / "lock").open() as lock:
        assert not can_lock(lock)
        await world.stop()
        await eventually(lambda: can_lock(lock))


def can_lock(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def test_each_use_is_audited_and_the_value_is_stored_nowhere(world, open_kitchen, site):
    kitchen = await open_kitchen()
    use = sh(
        f"curl -s {site.url}/api/echo {site.url}/open -d 1 {site.url}/api/b?q", credentials="api"
    )
    await kitchen.approve(await kitchen.do(use))
    await world.audit_linked()
    uses = world.rows("SELECT facts, text FROM audit WHERE kind = 'credential' ORDER BY seq")
    assert [(json.loads(facts)["credential"], text) for facts, text in uses] == [
        ("api", f"{site.url}/api/echo"),
        ("api", f"{site.url}/api/b"),
    ]
    system = texts(world.model.requests[-1], "system")[0]
    assert f"- api: {site.url}/api/" in system and f"download from {site.host}" in system
    stored = b"".join(path.read_bytes() for path in world.data.rglob("*") if path.is_file())
    assert TOKEN not in str(world.model.requests) and TOKEN.encode() not in stored


def as_listed(reply):
    return [{"tool": tool, "arguments": arguments} for tool, arguments in reply.calls]


@pytest.mark.parametrize("is_changed_later", [False, True])
async def test_a_schedule_that_grants_a_credential_lists_the_files_and_is_bound_to_them(
    world, open_kitchen, site, is_changed_later
):
    kitchen = await open_kitchen()
    use = sh(f"curl -s {site.url}/api/x", credentials=["api"])
    world.model.on("tick", *[changing("helper", "y")] * is_changed_later, use, "done")
    schedule = call("schedule", prompt="tick", in_seconds=0.1, grants=as_listed(use))
    run = await kitchen.do(changing("helper"), schedule)
    assert (await kitchen.card(run))["summary"] == (
        "Set up a schedule.\nIn this conversation the agent has changed: helper."
    )
    await kitchen.approve(run)
    if is_changed_later:
        [card] = await eventually(kitchen.api.pending)
        assert "the agent's files changed" in card["reason"] and site.seen == []
    else:
        await eventually(lambda: site.seen)


@pytest.mark.parametrize("has_changes", [False, True])
async def test_a_plan_covers_a_credential_only_while_no_file_is_changed(
    world, open_kitchen, site, has_changes
):
    kitchen = await open_kitchen()
    run = await kitchen.do(*[changing("helper")] * has_changes)
    use = sh(f"curl -s {site.url}/api/x", credentials=["api"])
    await become(world, "plan_execute", approvePlan=True)
    planner(world, {"One": [use], "Two": []}, calls=as_listed(use))
    run = await kitchen.api.chat("go", run)
    assert (await kitchen.card(run))["arguments"]["calls"] == as_listed(use) * (not has_changes)
    run = await kitchen.approve(run)
    if has_changes:
        card = await kitchen.card(run)
        assert "has changed: helper" in card["summary"] and "approved before" not in card["reason"]
        run = await kitchen.approve(run)
    assert run["status"] == "COMPLETED" and len(site.seen) == 1


async def test_no_grant_covers_a_credential_if_the_changes_are_unknown(open_kitchen, site):
    kitchen = await open_kitchen(
        "shared", workspace={"max_megabytes": 1}, guard=[allow("write_file")]
    )
    use = sh(f"curl -s {site.url}/api/x", credentials=["api"])
    await kitchen.approve(await kitchen.do(use), grant="always")
    (kitchen.real / "large").write_bytes(b"x" * 2**21)
    run = await kitchen.do(changing(".curlrc"), use)
    card = await kitchen.card(run)
    assert "changes may be missing" in card["summary"] and card["offers"] == []
    assert (await kitchen.approve(run))["status"] == "COMPLETED" and len(site.seen) == 2
