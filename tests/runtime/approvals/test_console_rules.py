"""Rules from the console can tighten the rules of the settings file, and never loosen them."""

import itertools
import random
from dataclasses import replace

import pytest

from sayso.adapters.tools.shell import Shell
from sayso.runtime.approvals.guard import Asker, Guard, Rule, strictest
from sayso.runtime.core.records import Escalation, Policy
from sayso.runtime.core.values import ASKER, OPERATOR, Address
from sayso.runtime.ports.snapshots import APPLY_TOOL
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolSpec

SHELL = Shell(None, env={})
ANN, BOB, EVE = "web:ann", "web:bob", "web:eve"


def on(command, action, **policy):
    return Rule("shell", action, {"command": command}, Policy(**policy))


def guard(file, console):
    return Guard([*file, *(replace(rule, source="console") for rule in console)], {"shell": SHELL})


@pytest.fixture
def judge(tmp_path):
    def judge(file, console, command, asker=None):
        info = SHELL.describe_call({"command": command}, ToolContext("s", 1, OPERATOR, tmp_path))
        return guard(file, console).judge(SHELL.spec, info, asker)

    return judge


@pytest.mark.parametrize("command", ["rm x", "ls; rm x", "sudo rm x", "ls $(rm x)", "rm 'x"])
@pytest.mark.parametrize("action", ["ask", "deny"])
def test_no_allow_gets_past_a_rule_of_the_file(judge, command, action):
    console = [on(command, "allow"), on("*", "allow"), Rule("*", "allow")]
    verdict = judge([on("rm *", action)], console, command)
    assert (verdict.action, verdict.rule) == (action, 1)


def test_the_console_allows_what_the_file_says_nothing_about(judge):
    file, console = [on("ls*", "allow")], [on("pwd", "allow")]
    actions = [judge(file, console, c).action for c in ("pwd", "ls; pwd", "ls", "id")]
    assert actions == ["allow", "allow", "allow", "ask"]


@pytest.mark.parametrize("action", ["ask", "deny"])
def test_the_console_tightens_an_earlier_allow_of_the_file(judge, action):
    file, console = (
        [on("git *", "allow")],
        [on("git push --dry*", "allow"), on("git push*", action)],
    )
    verdict = judge(file, console, "git push")
    assert (verdict.action, verdict.rule) == (action, 3)
    assert judge(file, console, "git push --dry-run").action == "allow"


@pytest.mark.parametrize("command", ["rm x", "ls; rm x"])
def test_where_the_file_leaves_it_to_the_admins_the_console_names_nobody_else(judge, command):
    later, chat = Escalation(60, (EVE,)), Address("telegram", "-1")
    console = [on("*", "ask", approvers=(EVE, BOB), quorum=2, escalation=later, notify=chat)]
    assert judge([on("rm *", "ask")], console, command).policy == Policy(quorum=2)
    assert judge([on("rm *", "ask")], console, "ls").policy == console[0].policy


def test_where_both_name_approvers_a_voter_must_be_in_both_lists(judge):
    file = [on("rm *", "ask", approvers=(ANN, BOB))]
    assert judge(file, [on("*", "ask", approvers=(BOB, EVE))], "rm x").policy.lists == ((BOB,),)
    assert judge(file, [on("*", "ask", approvers=(EVE,))], "rm x").action == "deny"


def test_a_rule_for_a_sub_agent_does_not_take_over_from_the_files_rule_for_its_parent(judge):
    file = [replace(on("*", "ask"), scope=(frozenset({"agent 1"}),))]
    console = [replace(on("*", "ask", approvers=(EVE,)), scope=(frozenset({"agent 2"}),))]
    verdicts = [judge(file, console, "ls", Asker(OPERATOR, agent, "")) for agent in (2, 1)]
    assert verdicts[0].policy.approvers == (EVE,)
    assert strictest(verdicts).policy == Policy()


def test_a_rule_for_applying_changes_does_not_take_over_from_the_files_rule_for_a_path():
    file = [Rule("write_file", "ask", {"path": "ci/*"})]
    rules = guard(file, [Rule(APPLY_TOOL, "ask", policy=Policy((EVE,)))])
    spec = ToolSpec(APPLY_TOOL, "", {})
    assert rules.judge(spec, CallInfo({}, applies=("a", "ci/run"))).policy == Policy()
    assert rules.judge(spec, CallInfo({}, applies=("a",))).policy == Policy((EVE,))


def test_a_path_may_be_read_only_if_neither_source_objects():
    file = [Rule("read_file", "deny", {"path": "a"}), Rule("read_file", "allow")]
    rules = guard(file, [Rule("read_file", "deny", {"path": "b"}), Rule("read_file", "allow")])
    askers = [Asker(OPERATOR, 1, "")]
    assert [rules.may_read(askers, path) for path in "abc"] == [False, False, True]


def voters(policy):
    """Who may decide in the end. The admins may stand in for an asker who would only confirm."""
    found = set.intersection(*map(set, policy.lists)) if policy.lists else {"admins"}
    if policy.escalation:
        found |= set.intersection(*map(set, policy.escalation.lists))
    return found | ({"admins"} if ASKER in found else set())


def test_no_random_set_of_rules_is_looser_than_the_file_alone(judge):
    chance = random.Random(1)
    patterns = ["*", "ls*", "rm *", "git *", "git push*", "ls; rm x", "* && *"]
    commands = ["ls", "rm x", "git push", "ls; rm x", "git log && ls", "ls > x", "sudo rm x", "'"]
    lists = [(), (), (ANN,), (ANN, BOB), (EVE, BOB), (ASKER,), (ASKER, ANN)]

    def rule():
        action = chance.choice(["allow", "ask", "ask", "ask", "deny"])
        policy = {
            "approvers": chance.choice(lists),
            "quorum": chance.choice([1, 1, 1, 2]),
            "self_approval": chance.random() < 0.8,
            "escalation": chance.choice([None, None, Escalation(60, (chance.choice([BOB, EVE]),))]),
        }
        return on(chance.choice(patterns), action, **policy if action == "ask" else {})

    asked = 0
    sets = [([rule(), rule()], [rule(), rule()]) for _ in range(400)]
    for (file, console), command in itertools.product(sets, commands):
        alone, both = judge(file, [], command), judge(file, console, command)
        if alone.action == "deny":
            assert both.action == "deny"
        elif alone.is_explicit and both.action != "deny":
            asked += 1
            assert both.action == "ask" and both.is_explicit
            assert both.policy.quorum >= alone.policy.quorum
            assert both.policy.self_approval <= alone.policy.self_approval
            assert voters(both.policy) <= voters(alone.policy), (file, console, command)
    assert asked > 500
