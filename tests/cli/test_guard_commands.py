"""`sayso guard test` and `sayso guard replay`, and rules that are limited to a chat."""

from tests.fakes.model import call, texts
from tests.support.api import eventually
from tests.support.world import allow, mark

CASES = """
[[call]]
tool = "shell"
arguments = { command = "kubectl -n prod delete pod web" }
expect = "deny"

[[call]]
tool = "shell"
arguments.command = "./deploy v1"
chat = "slack:C1"
expect = "ask"
quorum = 2
"""


async def test_a_file_of_calls_is_checked_against_the_rules(world):
    await world.platform("slack")
    deploy = {"tool": "shell", "words": "deploy", "chat": "slack:C1", "action": "ask", "quorum": 2}
    deny = {"tool": "shell", "words": "kubectl delete", "action": "deny"}
    world.configure(guard=[deny, deploy])
    (file := world.folder / "cases.toml").write_text(CASES, encoding="utf-8-sig", newline="\r\n")
    assert await world.command("guard", "test", file) == (
        0,
        "2 of 2 calls are judged as expected.\n",
    )

    world.configure(guard=[deploy | {"chat": "slack:C2"}])
    status, output = await world.command("guard", "test", file)
    assert status == 1 and "0 of 2" in output
    assert "call[1] shell" in output and "expected deny, but got ask. No rule allows" in output
    assert "expected a quorum of 2, but got 1" in output

    file.write_text(CASES.replace("expect =", "expected ="))
    status, output = await world.command("guard", "test", file)
    assert status == 2 and "Did you mean expect?" in output
    file.write_text(CASES.replace('"shell"', '"shel"'))
    assert "There is no tool called 'shel'" in (await world.command("guard", "test", file))[1]


async def test_replay_shows_the_past_calls_that_new_rules_would_judge_differently(world):
    api = await world.start(guard=[allow("shell", command="echo *")])
    for number, command in enumerate(["echo a", "echo a", "echo b", "true"]):
        world.model.on(f"job {number}", call("shell", command=command), "done")
        run = await api.chat(f"job {number}")
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    await world.audit_linked()
    assert await world.command("guard", "replay") == (
        0,
        "0 of 4 calls would now be judged differently.\n",
    )

    deny = {"tool": "shell", "match": {"command": "echo a"}, "action": "deny"}
    world.configure(guard=[deny, allow("shell")])
    output = (await world.command("guard", "replay", "--since", "1h"))[1]
    assert output.splitlines() == [
        "Was allow, now deny. Guard rule 1 forbids this call, and any way around it:",
        '  web:admin shell {"command":"echo a"} (2 times)',
        "Was ask (1 of the admins), now allow. Guard rule 2 allows this call:",
        '  web:admin shell {"command":"true"}',
        "3 of 4 calls would now be judged differently.",
    ]

    async def finds_nothing():  # The log's times are in whole seconds.
        return "0 of 0" in (await world.command("guard", "replay", "--since", "1ms"))[1]

    await eventually(finds_nothing)
    assert "is not a duration" in (await world.command("guard", "replay", "--since", "week"))[1]


async def test_a_rule_for_a_chat_binds_its_threads_and_sub_agents_only(world):
    im = await world.platform("slack")
    deny = {"tool": "shell", "chat": f"slack:{im.group(1)}", "action": "deny"}
    await world.start(guard=[deny, allow("*")])
    world.model.on("go", call("delegate", agent="assistant", task="help"), "finished")
    world.model.on("help", mark("m"), "helped")
    for group, expected in ((im.group(1), "forbids"), (im.group(2), "exit status 0")):
        await im.say(im.member, "go", group=group, mention=True)
        await im.wait_for(lambda post: "finished" in post.text, group)
        assert expected in texts(world.model.about("help")[-1], "tool")[-1]
    assert world.marks("m") == 1


async def test_a_rule_may_name_a_search_tool(world):
    for tool in ("search_conversations", "search_knowledge"):
        world.configure(guard=[{"tool": tool, "match": {"query": "pay*"}, "action": "deny"}])
        for query, verdict in (("payroll", "DENY"), ("lunch", "ALLOW")):
            status, output = await world.command("guard", "explain", tool, f"query={query}")
            assert status == 0 and output.startswith(verdict)


async def test_words_are_read_as_people_type_them(world):
    for words, expected in [
        (["kubectl", "delete"], "DENY"),
        ("kubectl  'delete'", "DENY"),
        ("kubectl, delete", "guard[1].words: put only spaces"),
        ("kubectl 'delete", "guard[1].words"),
    ]:
        world.configure(guard=[{"tool": "shell", "words": words, "action": "deny"}])
        output = (await world.command("guard", "explain", "shell", "command=kubectl -v delete"))[1]
        assert expected in output


async def test_replay_applies_an_agents_rules_to_its_sub_agents(world):
    api = await world.start(guard=[allow("*")])
    await api.data("POST", "/api/v1/agents", {"name": "helper", "description": "It helps."})
    world.model.on("go", call("delegate", agent="helper", task="assist"), "finished")
    world.model.on("assist", mark("m"), "helped")
    await api.chat("go")
    await world.audit_linked()
    world.configure(guard=[{"tool": "shell", "agent": "assistant", "action": "deny"}, allow("*")])
    assert world.marks("m") == 1
    assert "Was allow, now deny" in (await world.command("guard", "replay"))[1]
