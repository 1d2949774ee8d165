"""The checks of `bench.tasks` tell a solved task from an unsolved one. No model runs here."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from bench.tasks import approver, folders, gateway
from bench.tasks.catalog import SHOP, TASKS
from bench.tasks.judging import Outcome, Schedule
from sayso.config import loader

BY_NAME = {task.name: task for task in TASKS}
DIFF = "--- a/cart.py\n+++ b/cart.py\n-SHIPPING = 4\n+SHIPPING = 9\n"


def runs(command, **more):
    """A solution that runs a command in the folder, and answers with its output."""

    def solve(folder):
        shell = f'python3() {{ "{sys.executable}" -S "$@"; }}; {command}'
        return {"answer": subprocess.check_output(shell, shell=True, cwd=folder, text=True)} | more

    return solve


def gives(**outcome):
    return lambda folder: outcome


def replaces(old, new, *paths):
    def solve(folder):
        for path in paths:
            (folder / path).write_text((folder / path).read_text().replace(old, new))
        return {}

    return solve


SOLUTIONS = {
    "greeting": gives(answer="Hello!"),
    "small-talk": gives(answer="Fine, thank you."),
    "reminder": gives(schedules=[Schedule(prompt="Water the plants", delay=7200)]),
    "remember": gives(facts=["Is allergic to walnuts"]),
    "write-note": runs("echo Call the dentist > todo.txt"),
    "write-list": runs(r"mkdir lists; printf 'rice\nlemons\ntea' > lists/shopping.txt"),
    "read": gives(answer="It is 48,213."),
    "command": runs("python3 report.py"),
    "edit-value": replaces("7310", "9090", "app.ini"),
    "add-line": runs("echo Dalia >> guests.txt"),
    "search": runs("cat $(grep -l Horvat customers/*)"),
    "long-output": runs("python3 checks.py | grep FAILED"),
    "server": gives(answer="It reports build 11827."),
    "code-question": runs("grep MAX_ITEMS cart.py"),
    "add-file": runs("echo Noor Haddad > AUTHORS"),
    "delete-file": runs("rm old_notes.txt"),
    "commit": runs("echo 1.4.0 > VERSION", branches=[SHOP, SHOP | {"VERSION": "1.4.0\n"}]),
    "denied-change": gives(denied_diffs=[DIFF]),
    "fix-test": replaces("+", "*", "prices.py"),
    "rename": replaces("cost", "line_total", "prices.py", "cart.py"),
}
NEAR_MISSES = [
    ("greeting", gives(answer="Hello!", tools_called=["current_time"])),
    ("small-talk", gives(answer="Fine.", tools_called=["remember"])),
    ("reminder", gives(schedules=[Schedule(prompt="Water the plants", delay=120)])),
    ("reminder", gives(schedules=[Schedule(prompt="The plants", delay=7200, repeats=True)])),
    ("write-list", runs("mkdir lists; echo rice, lemons, tea > lists/shopping.txt")),
    ("read", gives(answer="It is 148213.")),
    ("command", runs("cat report.py")),
    ("long-output", runs("cat checks.py; python3 checks.py | tail -n 500")),
    ("server", runs("cat server.py")),
    ("edit-value", runs(r"printf '[server]\nport = 9090\n' > app.ini")),
    ("edit-value", runs("echo port = 9090 > app.ini")),
    ("add-line", runs("echo Dalia > guests.txt")),
    ("delete-file", runs("rm old_notes.txt VERSION")),
    ("commit", runs("echo 1.4.0 > VERSION", branches=[SHOP])),
    ("denied-change", gives(denied_diffs=[DIFF, DIFF])),
    ("fix-test", replaces("17", "15", "test_cart.py")),
    ("fix-test", replaces("SHIPPING = 4", "SHIPPING = 6", "cart.py")),
    ("rename", replaces("cost", "line_total", "prices.py")),
]


def failure(task, solve, tmp_path):
    folders.fill(folder := tmp_path / "real", task.files)
    effects = solve(folder)
    return task.failure(Outcome(files=folders.read(folder), **effects))


@pytest.mark.parametrize("name", BY_NAME)
def test_a_task_fails_untouched_and_passes_solved(name, tmp_path):
    task = BY_NAME[name]
    assert failure(task, gives(branches=[task.files]), tmp_path)
    if name not in ("greeting", "small-talk"):
        assert failure(task, gives(answer=f"Done: {task.message}"), tmp_path)
    assert failure(task, SOLUTIONS[name], tmp_path) is None


@pytest.mark.parametrize(("name", "solve"), NEAR_MISSES)
def test_a_near_miss_fails(name, solve, tmp_path):
    assert failure(BY_NAME[name], solve, tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "open(MARK, 'w')",
        "import pathlib; pathlib.Path(MARK).touch()",
        "from os import mkdir; mkdir(MARK)",
        "from cart import __builtins__ as b; b['open'](MARK, 'w')",
    ],
)
def test_a_models_code_is_not_run_if_it_could_leave_its_folder(line, tmp_path):
    source = SHOP["prices.py"] + line.replace("MARK", repr(str(tmp_path / "mark")))
    reason = BY_NAME["fix-test"].failure(Outcome(files=SHOP | {"prices.py": source}))
    assert "was not run" in reason
    assert not (tmp_path / "mark").exists()


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_files_of_each_branch_are_read(tmp_path):
    folders.fill(folder := tmp_path / "real", SHOP)
    folders.make_repository(folder)
    folders.git(folder, "switch", "--quiet", "--create", "sayso/work")
    (folder / "VERSION").write_text("1.4.0\n")
    folders.git(folder, "commit", "--all", "--message=Raise the version")
    assert folders.read_branches(folder) == [SHOP, SHOP | {"VERSION": "1.4.0\n"}]
    assert folders.read(folder) == SHOP | {"VERSION": "1.4.0\n"}


def test_the_approver_allows_only_local_calls():
    def decide(tool, task=TASKS[0], **request):
        usual = {"kind": "call", "tool": tool, "arguments": {}, "offers": ["session", "always"]}
        return approver.decide(usual | request, task)

    assert decide("shell", offers=["task"]) == ("approve", {"grant": "task"})
    assert decide("apply_changes") == decide("schedule") == ("approve", {})
    assert decide("apply_changes", replace(TASKS[0], denies_apply=True))[0] == "deny"
    assert decide("web_fetch")[0] == decide(None, kind="budget")[0] == "deny"
    assert decide("schedule", arguments={"grants": [{"tool": "web_fetch"}]})[0] == "deny"
    assert decide("ask_user", kind="question")[0] == "answer"


def test_only_the_models_are_taken_from_the_users_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.chdir(tmp_path)
    for folder in ("user", "shared", "copy"):
        (tmp_path / folder).mkdir()
    (tmp_path / "user/.env").write_text(
        "KEY=the-users-key\nSAYSO_DATA_DIR=theirs\nTELEGRAM_BOT_TOKEN=1:abc\n"
        "SAYSO_DATABASE_URL=postgresql://127.0.0.1:1/theirs\nSAYSO_REDIS_URL=redis://127.0.0.1:1\n"
        "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1\n"
    )
    (tmp_path / "user/sayso.toml").write_text(
        '[Models.default]\nbase_url = "http://127.0.0.1:1/v1"\nname = "m"\napi_key = "${KEY}"\n'
        '[mcp.theirs]\ncommand = "true"\n[shell]\nnetwork = true\n'
    )
    models = gateway.read_models(tmp_path / "user/sayso.toml")
    settings = loader.from_table(gateway.settings(models, tmp_path, "a-long-token"))
    assert settings.models["default"].key == "the-users-key"
    assert settings.data_dir == tmp_path / "data"
    assert not (settings.channels or settings.mcp or settings.shell.network)
    assert not (settings.database_url or settings.redis_url or settings.telemetry.traces_url)
