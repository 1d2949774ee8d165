"""A rule's pattern means what its author meant, or stops the start."""

import pytest

from sayso import config
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.ports.tool import ToolContext
from sayso.wiring.guard import BadRule, guard
from sayso.wiring.tools import toolbox

ARGUMENT = {"read_file": "path", "list_files": "path", "shell": "command", "web_fetch": "url"}


@pytest.fixture
def judge(world):
    def judge(tool, pattern, value, action="deny", glob=None):
        rule = {"tool": glob or tool, "match": {ARGUMENT[tool]: pattern}, "action": action}
        world.configure(guard=[rule])
        tools = toolbox(settings := config.load(world.config, {}))
        (folder := world.folder / "site").mkdir(exist_ok=True)
        reading = tools[tool].describe_call(
            {ARGUMENT[tool]: value}, ToolContext("s", 1, OPERATOR, folder)
        )
        return guard(settings, tools).judge(tools[tool].spec, reading).action

    return judge


@pytest.mark.parametrize(
    ("tool", "pattern", "matched", "other"),
    [
        ("read_file", "./secrets/*", "secrets/key", "docs/secrets/key"),
        ("read_file", "secrets/", "./secrets/a/key", "secrets.md"),
        ("list_files", "secrets/", "secrets", "."),
        ("read_file", " /workspace//secrets/./* ", "secrets/key", "key"),
        ("read_file", "**/.env", ".env", "a.env"),
        ("shell", "git  push*", "git push origin", "git pull"),
        ("shell", " git\t'push' *", "ls; git   push x", "git pushy"),
        ("web_fetch", "HTTPS://Evil.example:443/*", "https://evil.example/a", "https://a.example/"),
        ("web_fetch", "https://evil.example", "https://EVIL.example/", "https://evil.example/a"),
        ("web_fetch", "https://*.bücher.example/ü*", "https://a.xn--bcher-kva.example/%C3%BC", "http://b/"),
    ],
)  # fmt: skip
def test_a_pattern_is_normalised_as_its_argument_is(judge, tool, pattern, matched, other):
    assert judge(tool, pattern, matched) == judge(tool, pattern, matched, glob="*") == "deny"
    assert judge(tool, pattern, other) != "deny"


def test_a_deny_rule_may_name_a_link(judge, world):
    (world.folder / "site/vault").mkdir(parents=True)
    (world.folder / "site/secrets").symlink_to("vault")
    assert judge("read_file", "secrets/*", "secrets/key") == "deny"


def test_a_normalised_allow_rule_allows_no_more_than_it_says(judge):
    assert judge("shell", "git  status*", "git status -s", "allow") == "allow"
    assert judge("shell", "git  status*", "git status; rm x", "allow") == "ask"
    assert judge("shell", "rm 'a b'", "rm a b", "allow") == "ask"


@pytest.mark.parametrize(
    ("tool", "pattern"),
    [
        ("read_file", "/srv/site/secrets/*"),
        ("read_file", "~/secrets/*"),
        ("read_file", "../secrets"),
        ("read_file", "secrets\\*"),
        ("web_fetch", "evil.example/*"),
    ],
)
def test_a_pattern_that_can_never_match_stops_the_start(judge, tool, pattern):
    with pytest.raises(BadRule, match=r"guard\[1\]\.match\.\w+: .* can never match, because"):
        judge(tool, pattern, "https://a.example/" if tool == "web_fetch" else "a")
