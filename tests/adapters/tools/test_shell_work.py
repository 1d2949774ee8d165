"""The shell's time limits, logs, containment, workspace settings and limit on disk."""

import os
import re
import socket
from dataclasses import replace

import pytest

from sayso.adapters.tools.sandbox.bubblewrap import Bubblewrap
from sayso.adapters.tools.sandbox.nono import Nono
from sayso.adapters.tools.shell import disk, output
from sayso.config.shell import Shell as ShellSettings
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.ports.tool import ToolError
from tests.support.shells import ANN, Bench, confined, confined_or_not, only_nono

SECRET = "sk-first-line\nsecond-line-é"
COPY = {"mode": "copy"}


@pytest.fixture
def bench(tmp_path):
    def bench(back_end=None, workspace=None, **settings):
        folder = None if workspace is None else tmp_path / "shop"
        return Bench(tmp_path / "home", back_end, folder, workspace=workspace or {}, **settings)

    return bench


@pytest.mark.parametrize(
    ("given", "default", "longest"),
    [
        ({}, 600, 3600),
        ({"timeout": "2m"}, 120, 120),
        ({"timeout": "2h"}, 7200, 7200),
        ({"max_timeout": "1m"}, 60, 60),
        ({"timeout": "1m", "max_timeout": "5m"}, 60, 300),
    ],
)
def test_a_timeout_that_is_set_by_itself_is_also_the_longest(bench, given, default, longest):
    tool = bench(shell=given).tool
    assert (tool.limits.timeout, tool.limits.max_timeout) == (default, longest)
    assert tool.timeout > longest


def test_a_timeout_over_the_longest_is_refused():
    with pytest.raises(ValueError, match="longer than max_timeout"):
        ShellSettings.model_validate({"timeout": "5m", "max_timeout": "1m"})


async def test_a_call_may_ask_for_more_time_up_to_the_limit(bench):
    shell = bench(shell={"timeout": "20ms", "max_timeout": "30s"})
    assert "a timeout of up to 30" in await shell.failure("sleep 600")
    assert await shell.run("sleep .1; echo done", timeout=120_000) == "done"
    assert "0.05 s (the call's timeout)" in await shell.failure("sleep 600", timeout=0.05)
    shell = bench(shell={"max_timeout": "50ms"})
    assert "0.05 s ([shell] max_timeout)" in await shell.failure("sleep 600", timeout=600)


def test_the_guard_sees_only_the_arguments_that_were_given(bench):
    shell = bench()
    assert shell.describe("ls", background=False, timeout=None).arguments == {"command": "ls"}
    info = shell.describe("ls; pwd", wake=True)
    assert info.inner[1] == {"command": "pwd", "wake": True, "background": True}
    assert shell.tool.identity == "shell/1"


@confined_or_not
async def test_long_output_is_kept_whole_and_masked_where_commands_can_read_it(bench, back_end):
    shell = bench(back_end, shell={"env": {"API_KEY": SECRET}})
    assert await shell.run("seq 3") == "1\n2\n3" and not shell.area.logs.exists()
    result = await shell.failure('seq 400000; echo "$API_KEY"; exit 3')
    assert len(result) <= 16_000 and "characters left out" in result and "exit status 3" in result
    [log], path = shell.area.logs.iterdir(), re.search(r"(\S+\.log)\]$", result)[1]
    assert log.read_text() == "".join(f"{n}\n" for n in range(1, 400_001)) + "[secret]\n"
    assert path == (f"/logs/{log.name}" if back_end is Bubblewrap else str(log))
    assert await shell.run(f"grep -c '^200000$' {path}") == "1"
    if back_end:
        changes = [f"echo x >>{path}", f"rm {path}", f"touch {path}.new", f"chmod 0 {path}"]
        assert await shell.succeeding(changes) == []
        shell.enter("second")
        assert await shell.succeeding([f"cat {path}", f"cat {log}"]) == []


@pytest.mark.parametrize(("secret", "encoding"), [(SECRET, "utf-8"), ("sk-12345678", "utf-16-le")])
def test_a_secret_is_masked_wherever_the_output_is_split(secret, encoding):
    secrets, data = Secrets([secret]), f"a {secret} s".encode(encoding)
    for cut in range(len(data)):
        mask = output.StreamMask(secrets, secrets.mask)
        text = mask.feed(data[:cut], final=False) + mask.feed(data[cut:], final=True)
        assert text.replace("\0", "") == "a [secret] s"


async def test_the_oldest_logs_are_deleted_but_not_one_that_is_being_written(bench, monkeypatch):
    monkeypatch.setattr(output, "MAX_LOG_BYTES", 50_000)
    shell = bench()
    (running := shell.tool.log("running", shell.area, shell.context)).write("x")
    results = [await shell.run("head -c 20000 /dev/zero | tr '\\0' x") for _ in range(4)]
    kept = [any(log.name in result for log in shell.area.logs.iterdir()) for result in results]
    assert kept[-1] and sum(kept) == 2 and running.path.exists()
    running.close()


async def test_a_log_that_cannot_be_written_is_reported(bench):
    shell = bench()
    shell.area.state.parent.mkdir(parents=True)
    shell.area.state.touch()
    assert (await shell.run("seq 9000")).endswith("could not be kept: Not a directory.]")


@pytest.mark.parametrize(
    ("back_end", "workspace", "settings", "arguments", "why"),
    [
        (Nono, None, {}, {"background": True}, None),
        (Nono, COPY | {"env": {"A": "b"}, "toolchains": ["/usr"]}, {}, {"write_git": True}, None),
        (Bubblewrap, COPY, {"env": {"TZ": "UTC", "LC_ALL": "C"}}, {"background": True}, None),
        (Bubblewrap, {}, {}, {}, None),
        (None, COPY, {}, {}, "No sandbox"),
        (Nono, COPY, {"network": True}, {}, "[shell] network"),
        (Nono, COPY, {"mounts": ["/usr"]}, {}, "[shell] mounts"),
        (Nono, COPY, {"env": {"KUBECONFIG": "/a"}}, {}, "KUBECONFIG"),
        (Nono, COPY, {"env": {"CI": "12345678", "A_KEY": "12345678"}}, {}, "gets CI"),
        (Nono, {}, {}, {}, "cannot keep it from changing git's"),
        (Bubblewrap, {}, {}, {"background": True}, "later"),
        (Bubblewrap, {}, {}, {"wake": True}, "later"),
        (Bubblewrap, {}, {}, {"write_git": True}, "undo does not cover"),
    ],
)
def test_a_call_that_is_not_contained_says_why(
    bench, back_end, workspace, settings, arguments, why
):
    info = bench(back_end, workspace, shell=settings).describe(**arguments)
    assert info.contained == (why is None)
    assert why in info.caution if why else info.caution is None


def test_another_tenants_commands_are_contained_whatever_the_settings(bench):
    shell = bench(Nono, shell={"network": True, "env": {"A": "b"}})
    assert not shell.describe().contained
    shell.context = replace(shell.context, person=replace(ANN, tenant="other"))
    assert shell.describe().contained


def test_the_briefing_gives_the_limit_the_network_and_the_mounts(bench):
    shell = bench(Bubblewrap, COPY | {"toolchains": ["/usr/share"]}, shell={"mounts": ["/etc"]})
    text = shell.tool.briefing(shell.context)
    assert all(part in text for part in ("600 s", "3600 s", "no network", "/etc, /usr/share"))
    shell.enter("second")
    assert shell.tool.briefing(shell.context) == text
    assert shell.describe().summary == "Run a command in this conversation's copy of shop."


@confined_or_not
async def test_toolchains_are_on_the_path_and_read_only(bench, back_end, tmp_path):
    for program in (tmp_path / "a/bin/first", tmp_path / "b/second"):
        program.parent.mkdir(parents=True)
        program.write_text("#!/bin/sh\necho $GIVEN")
        program.chmod(0o755)
    toolchains = [str(tmp_path / name) for name in "ab"]
    shell = bench(back_end, {"toolchains": toolchains, "env": {"GIVEN": "yes"}})
    assert await shell.run("first; second") == "yes\nyes"
    if back_end:
        assert await shell.succeeding([f"touch {tmp_path}/a/bin/new"]) == []


@confined
async def test_only_setup_has_the_network_and_can_change_the_cache(
    bench, back_end, tmp_path, monkeypatch
):
    (authority := tmp_path / "ca.pem").write_text("authority\n")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f": >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        setup = (
            f"set -e; {connect}; echo $https_proxy | cat - $SSL_CERT_FILE >given; echo ~ >home\n"
            "echo run >>~/runs; chmod 644 ~/runs; ln ~/runs linked || cp ~/runs linked"
        )
        shell = bench(back_end, COPY | {"setup": setup})
        await shell.set_up()
        assert await shell.run("cat given") == "http://127.0.0.1:9\nauthority"
        allowed = ["cat $(<home)/runs", "echo planted >>linked", "touch ~/new"]
        refused = [connect, "[ $https_proxy ]", "ln $(<home)/runs hard", "touch $(<home)/new"]
        refused += ["echo planted >>$(<home)/runs", "chmod 777 $(<home)/runs"]
        assert await shell.succeeding(allowed + refused) == allowed
        shell.enter("second")
        await shell.set_up()
    assert await shell.run("cat linked") == "run\nrun"


@only_nono
async def test_a_failed_setup_gives_the_end_of_its_output_and_its_log(bench, back_end):
    shell = bench(back_end, COPY | {"setup": "seq 1000; exit 2"})
    with pytest.raises(
        ToolError, match=r"(?s)\[workspaces.shop\] failed.*1000\n\[exit status 2"
    ) as e:
        await shell.set_up()
    [log] = shell.area.logs.iterdir()
    assert str(log) in str(e.value) and log.read_text().startswith("1\n2\n")


def test_a_cache_inside_a_shared_workspace_is_not_open_to_its_commands(bench, tmp_path):
    other = COPY | {"path": "/usr", "setup": "true", "cache": str(tmp_path / "shop/cache")}
    with pytest.raises(ToolError, match=r"\(cache\)"):
        bench(Nono, {}, workspaces={"other": other}).describe()


@confined_or_not
async def test_a_command_that_outgrows_the_workspace_is_killed(bench, back_end):
    shell = bench(back_end, COPY | {"max_megabytes": 2})
    grow = "while :; do head -c 1M /dev/zero >>big; sleep .01; done"
    assert "2 MB ([workspaces.shop] max_megabytes). Its outcome" in await shell.failure(grow)
    assert not shell.describe().contained
    await shell.run("ls >list")
    assert "max_megabytes" in await shell.failure(grow)
    await shell.run("rm big")
    assert shell.describe().contained == bool(back_end)


async def test_quick_commands_cannot_pass_the_limit_unnoticed(bench):
    shell = bench(files={"max_folder_megabytes": 1})
    with pytest.raises(ToolError, match=r"\[files\] max_folder_megabytes"):
        for number in range(60):
            await shell.run(f"head -c 50K /dev/zero >{number}")


async def test_a_workspace_that_was_already_too_large_can_be_cleaned_up(bench, monkeypatch):
    shell = bench(None, {"max_megabytes": 1})
    for name in "ab":
        (shell.area.path / name).write_bytes(os.urandom(2**21))
    free = iter(range(2**50, 0, -(2**30)))  # As if other programs were filling the disk.
    monkeypatch.setattr(disk.DiskWatch, "_free_bytes", lambda _: next(free))
    monkeypatch.setattr(disk, "_CLOCK_SLACK", 0)
    assert await shell.run("sleep .15; rm a; echo done | tee note") == "done"


async def test_an_ordinary_command_does_not_add_up_the_workspace(bench, monkeypatch):
    monkeypatch.delattr(disk.DiskWatch, "_add_up")
    shell = bench(files={"max_folder_megabytes": 10**6})
    assert await shell.run("seq 1000 >a; sleep .15; echo done") == "done"
