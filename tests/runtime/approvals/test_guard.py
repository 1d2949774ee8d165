"""The guard, with the real tools' reading of each call."""

import pytest

from sayso.adapters.tools.files import ReadFile, WriteFile
from sayso.adapters.tools.shell import Shell
from sayso.runtime.approvals.guard import Guard, Rule
from sayso.runtime.core.records import Policy
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.ports.tool import ToolContext


@pytest.fixture
def judge(tmp_path):
    def judge(rules, tool, **arguments):
        reading = tool.describe_call(arguments, ToolContext("session", 1, OPERATOR, tmp_path))
        return Guard(rules, {tool.spec.name: tool}).judge(tool.spec, reading)

    return judge


def shell(**options):
    return Shell(None, env={}, **options)


def on(command, action, **policy):
    return Rule("shell", action, {"command": command}, Policy(**policy))


def test_with_no_rule_reading_is_allowed_and_the_rest_asks(judge):
    assert judge([], ReadFile(), path="a").action == "allow"
    assert judge([], WriteFile(), path="a", content="").action == "ask"
    assert judge([], shell(), command="true").action == "ask"


def test_the_first_rule_that_matches_decides(judge):
    rules = [on("git push*", "deny"), on("git *", "allow"), Rule("sh*", "deny")]
    verdicts = [judge(rules, shell(), command=c).action for c in ("git push", "git log", "ls")]
    assert verdicts == ["deny", "allow", "deny"]


@pytest.mark.parametrize(
    "tail",
    [
        *("; touch x", " && touch x", " || touch x", " | tee x", " > x", " 2>x", " < x", " & x"),
        *(" $(touch x)", " `touch x`", ' "$(touch x)"', " <(touch x)", "\ntouch x", " &"),
        *(" ${X:=$(touch x)}", " $HOME", " <<< x", " 'unclosed", "\rtouch x", " # c\ntouch x"),
    ],
)
def test_an_allow_pattern_matches_no_compound_command_unless_exactly(judge, tail):
    command = "git status" + tail
    assert judge([on("git status*", "allow")], shell(), command=command).action == "ask"
    assert judge([on(command, "allow")], shell(), command=command).action == "allow"


READING = [on("ls*", "allow"), on("head*", "allow"), on("git status", "allow")]


@pytest.mark.parametrize(
    ("command", "action"),
    [
        ("ls -a | head -3 && git status", "allow"),
        ("ls 2>&1 |& head; ls x 2>/dev/null || ls\nhead 'a;b' *.py", "allow"),
        *((command, "deny") for command in ("ls | head > x", "ls > x | head", "ls; touch x")),
        *((command, "deny") for command in ("ls >&x", "ls >/dev/null x; ls", "ls >/dev/nullx")),
        *((command, "deny") for command in ("ls & ls", "(ls; ls)", "X=1 ls; ls", "X=1; ls")),
        *((command, "deny") for command in ("ls $(ls); ls", "ls $X | head", "head < x; ls")),
        ("git status >/dev/null -s; ls", "deny"),
        ("ls; " * 21, "deny"),
    ],
)
def test_a_chain_is_allowed_if_every_command_is_and_it_writes_no_file(judge, command, action):
    assert judge([*READING, on("*", "deny")], shell(), command=command).action == action


def test_a_rule_about_the_chain_itself_still_applies(judge):
    assert judge([*READING, on("*| head*", "ask")], shell(), command="ls | head").action == "ask"


@pytest.mark.parametrize(
    ("command", "by_pattern", "by_words"),
    [
        ("kubectl -n prod delete pod web", True, True),
        ("ls; sudo /bin/kubectl --context=a 'delete' pod", True, True),
        ("kubectl plugin delete x", False, True),
        ("kubectl get pods | grep delete", False, False),
        ("kubectl -n prod get pods | grep delete", False, False),
        ("echo kubectl delete", False, False),
    ],
)
def test_a_deny_rule_sees_past_options_and_can_match_words(judge, command, by_pattern, by_words):
    words = Rule("shell", "deny", words=("kubectl", "delete"))
    for rule, matches in ((on("kubectl delete*", "deny"), by_pattern), (words, by_words)):
        assert (judge([rule], shell(), command=command).action == "deny") == matches


@pytest.mark.parametrize(
    "command", ["kubectl -n prod delete pod getter", "ls; sudo kubectl -v get"]
)
def test_a_rule_that_sees_past_options_hides_no_stricter_rule(judge, command):
    rules = [on("kubectl get*", "ask"), on("kubectl -*", "deny")]
    assert judge(rules, shell(), command=command).action == "deny"


def test_a_rule_that_sees_past_options_keeps_its_own_approvers(judge):
    rules = [
        on("kubectl delete*", "ask", approvers=("web:a",)),
        on("kubectl *", "ask", approvers=("web:b",)),
    ]
    assert judge(rules, shell(), command="kubectl -n x delete").policy.approvers == ("web:a",)


def test_an_allow_rule_does_not_see_past_options(judge):
    command = "git -c core.pager=evil log"
    assert judge([on("git log*", "allow")], shell(), command=command).action == "ask"


@pytest.mark.parametrize(
    "command", ["git status -s", "git status 'a;b'", 'git status "a | b" *.py']
)
def test_quoted_punctuation_is_not_compound(judge, command):
    assert judge([on("git status*", "allow")], shell(), command=command).action == "allow"


@pytest.mark.parametrize(
    "command",
    [
        *("ls; rm -rf x", "ls | rm -rf x", "echo $(rm -rf x)", "if true; then rm -rf x; fi"),
        *("  rm   -rf x", "'rm' -rf x", "r\\m -rf x", "/bin/rm -rf x", "A=1 rm -rf x"),
        *("sudo -u me rm -rf x", "bash -c 'ls; rm -rf x'", "eval rm -rf x", "$X -rf x", "ls ("),
        *("bash -euo pipefail -c 'rm -rf x'", "bash <<EOF\nrm -rf x\nEOF", "echo rm -rf x | sh"),
        *("setsid rm -rf x", "env eval " * 3000 + "true"),
        *("rm >/dev/null -rf x", "ls | rm 2>&1 -rf x", "rm <<EOF -rf x\na\nEOF", "r\\\nm -rf x"),
        *("cat <<EOF\n`rm -rf x`\nEOF", "cat <<EOF\n  $(rm -rf x)\nEOF", "echo ${X:-`rm -rf x`}"),
        *("echo ${X#$(rm -rf x)}", "echo `echo \\`rm -rf x\\``", "echo \\ #; rm -rf x"),
        *("ls | cat | cat\nrm -rf x > log", "ls\n\\rm -rf x", "/bin/r? -rf x", "env $X -rf x"),
        *("find . -exec rm {} +", "ls | xargs rm", "trap 'rm -rf x' EXIT", "env -S'rm -rf x'"),
        *("source <(echo rm -rf x)", "eval -- rm -rf x", 'bash -c "ls $X"', "su -c 'rm -rf x'"),
        "env " + "A=1 " * 20 + "rm -rf x",
        "sh -c '" + " " * 5000 + "rm -rf x'",
    ],
)
def test_a_deny_is_tried_on_each_command_inside(judge, command):
    rules = [on("rm *", "deny"), Rule("shell", "allow")]
    assert judge(rules, shell(), command=command).action == "deny"


@pytest.mark.parametrize(
    "command",
    [
        *("cat > notes.md <<'EOF'\nNever `rm -rf x` or $(rm -rf x)\nEOF", "echo '$(rm -rf x)'"),
        *("cat <<EOF > f\n$(date) in $HOME\nEOF", "python x.py \\\n  --flag", "bash -x run.sh $X"),
        *("source .venv/bin/activate && pytest", "ls | xargs -I{} cp {} {}.bak", "[ -f a ] && ls"),
        *("find . -name '*.py' -exec wc -l {} +", "timeout 9 pytest tests/*.py > log 2>&1"),
    ],
)
def test_a_deny_leaves_ordinary_commands_alone(judge, command):
    rules = [on("rm *", "deny"), Rule("shell", "allow")]
    assert judge(rules, shell(), command=command).action == "allow"


def test_the_strictest_inner_rule_wins(judge):
    rules = [on("git *", "ask"), on("kubectl *", "ask", quorum=2), Rule("shell", "allow")]
    assert judge(rules, shell(), command="git pull && kubectl apply").policy.quorum == 2
    assert judge(rules, shell(), command="ls && echo rm").action == "allow"


def test_joining_commands_takes_the_approvers_that_they_share(judge):
    rules = [
        on("ls*", "ask", approvers=("web:a", "web:b")),
        on("touch *", "ask", approvers=("web:b",), self_approval=False),
        on("rm *", "ask", approvers=("web:c",)),
    ]
    assert judge(rules, shell(), command="ls; touch x").policy == Policy(("web:b",), 1, False)
    assert judge(rules, shell(), command="ls; rm x").action == "deny"


@pytest.mark.parametrize(
    "path", ["private/key", "./private/key", "docs/../private/key", "link/key"]
)
def test_paths_are_resolved_before_matching(judge, tmp_path, path):
    (tmp_path / "link").symlink_to("private")
    assert (
        judge([Rule("read_file", "deny", {"path": "private/*"})], ReadFile(), path=path).action
        == "deny"
    )
