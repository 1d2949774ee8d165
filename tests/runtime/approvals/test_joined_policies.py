"""Policies with groups, the asker and escalations: joining them, comparing them and naming them."""

import itertools

import pytest

from sayso.config import SettingsError, load
from sayso.runtime.approvals.guard import Guard, Rule
from sayso.runtime.approvals.joined_policies import join
from sayso.runtime.core.records import Escalation, Policy
from sayso.runtime.ports.tool import CallInfo, ToolSpec

ASKER = Policy(("asker",))
IN_GROUPS = {"a": {"group:x"}, "b": {"group:x", "group:y"}, "c": {"group:y"}, "d": set()}
POLICIES = [
    Policy(approvers, escalation=to and Escalation(60, to))
    for approvers in (("a", "b"), ("b", "c"), ("group:x",), ("group:y", "d"))
    for to in (None, ("c",), ("group:x",))
]


def voters(policy, *, escalated):
    ways = [policy.lists, *([policy.escalation.lists] if escalated and policy.escalation else [])]
    return {
        person
        for person, groups in IN_GROUPS.items()
        if any(all({person, *groups} & set(names) for names in lists) for lists in ways)
    }


def test_a_joined_policy_lets_in_exactly_those_whom_every_part_lets_in():
    for parts in itertools.product(POLICIES, repeat=3):
        first = join(parts[:2])
        if joined := first and join([first, parts[2]]):
            for escalated in (False, True):
                expected = set.intersection(*(voters(p, escalated=escalated) for p in parts))
                assert voters(joined, escalated=escalated) == expected, parts


def test_a_policy_satisfies_another_only_if_it_lets_in_nobody_else():
    joined = [join(pair) for pair in itertools.combinations(POLICIES, 2)]
    for one, other in itertools.product([*POLICIES, *filter(None, joined)], repeat=2):
        assert one.satisfies(one)
        if one.satisfies(other):
            assert voters(one, escalated=True) <= voters(other, escalated=True)


def test_joining_keeps_the_larger_quorum_and_the_earlier_reminder():
    joined = join([Policy(("a", "b"), remind=60), Policy(quorum=2, remind=30)])
    assert joined == Policy(("a", "b"), 2, remind=30)


@pytest.mark.parametrize("other", [Policy(), Policy(("a",)), Policy(("group:x",))])
def test_the_asker_never_stands_in_for_other_approvers(other):
    assert join([ASKER, other]) == other
    assert other.satisfies(ASKER) and not ASKER.satisfies(other)


@pytest.mark.parametrize(
    ("call", "approvers"),
    [
        (CallInfo({"command": "send x"}), ("asker",)),
        (CallInfo({"command": "send x; rm y"}, inner=({"command": "send x"},), compound=True), ()),
        (CallInfo({"command": "send x", "credentials": ["bank"]}, rights=("credentials",)), ()),
    ],
)
def test_the_asker_confirms_only_what_the_rule_could_allow(call, approvers):
    guard = Guard([Rule("shell", "ask", {"command": "send*"}, ASKER)])
    assert guard.judge(ToolSpec("shell", "", {}), call).policy.approvers == approvers


@pytest.mark.parametrize(("tool", "approvers"), [("write_file", ()), ("apply_changes", ("asker",))])
def test_the_asker_confirms_an_apply_only_by_a_rule_for_it(tool, approvers):
    call = CallInfo({}, applies=("notes.md", "deploy.sh"))
    verdict = Guard([Rule(tool, "ask", {}, ASKER)]).judge(ToolSpec("apply_changes", "", {}), call)
    assert verdict.policy.approvers == approvers


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"approvers": ["slack:*"]}, "can match nobody"),
        ({"approvers": ["web:*"]}, "can match nobody"),
        ({"approvers": ["slack:@ann"]}, "not one person's id"),
        ({"approvers": ["group:opps"]}, "there is no 'group:opps'.*are: ops"),
        ({"approvers": ["ops"]}, 'as "group:ops"'),
        ({"approvers": ["asker"], "self_approval": False}, "can match nobody"),
        ({"approvers": ["group:ops", "web:ada"], "quorum": 2}, "more than its approvers"),
        ({"escalate": {"after": "1m", "to": ["slack:*"]}}, "escalate.to.*can match nobody"),
        ({"escalate": {"after": "1m", "to": []}}, "escalate.to"),
        ({"escalate": {"after": "300d", "to": "web:bo"}}, "would expire first"),
        ({"remind": "300d"}, "would expire first"),
        ({"remind": "1m", "action": "deny"}, "goes only with"),
    ],
)
async def test_a_rule_that_can_reach_nobody_stops_the_start(world, keys, error):
    await world.platform("slack")
    world.configure(groups={"ops": ["web:ada"]}, guard=[{"tool": "*", "action": "ask"} | keys])
    with pytest.raises(SettingsError, match=error):
        load(world.config, {})


@pytest.mark.parametrize(
    ("admins", "error"), [("group:opps", "there is no"), ("group:ops", "nobody on this channel")]
)
async def test_a_channel_cannot_name_a_group_without_its_people(world, admins, error):
    await world.platform("slack", admins=[admins])
    world.configure(groups={"ops": ["web:ada"]})
    with pytest.raises(SettingsError, match=error):
        load(world.config, {})
