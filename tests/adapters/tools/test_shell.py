"""The shell tool and both of its sandboxes, with real processes."""

import asyncio
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import uvloop

from sayso import config
from sayso.adapters.tools.sandbox import selftest, supervisor, usage
from sayso.adapters.tools.sandbox.base import Launch, with_lifeline
from sayso.adapters.tools.sandbox.bubblewrap import Bubblewrap
from sayso.adapters.tools.sandbox.nono import Nono
from sayso.datadir import CannotStart
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.wiring import shell as shell_part
from sayso.wiring.guard import guard
from sayso.wiring.tools import toolbox
from tests.support.api import eventually
from tests.support.commands import running
from tests.support.shells import confined, confined_or_not, only_bubblewrap, only_nono

PYTHON = Path(sys.base_prefix, "bin/python3")
SLEEP = f"sleep 600.{os.getpid()}"


@pytest.fixture
def workspace(tmp_path):
    (folder := tmp_path / "workspace").mkdir()
    return folder


@pytest.fixture
def outside(tmp_path):
    (file := tmp_path / "outside.txt").write_text("private\n")
    return file


@pytest.fixture
def run(back_end, workspace, tmp_path, monkeypatch):
    """Run a command under the given [shell] keys, with the settings file in `home`."""
    monkeypatch.setattr(shell_part, "working_back_end", lambda: back_end or Nono)
    monkeypatch.chdir(tmp_path)

    async def run(command, *, home=tmp_path, tenant="default", **table):
        text = "" if back_end else 'sandbox = "off"'
        (file := home / "sayso.toml").exists() or file.write_text(f"[shell]\n{text}")
        settings = config.load(file, {"SAYSO_DATA_DIR": str(home / "var/lib/data")})
        options = type(settings.shell).model_validate({"sandbox": settings.shell.sandbox} | table)
        tool, _ = shell_part.build_shell(settings.model_copy(update={"shell": options}))
        context = ToolContext("s", 1, replace(OPERATOR, tenant=tenant), workspace)
        return await tool.run({"command": command}, context)

    return run


async def succeeding(run, attempts, **options):
    """Which of these commands succeed."""
    tries = "".join(f"({one}) >/dev/null 2>&1 && echo {n}\n" for n, one in enumerate(attempts))
    *numbers, end = (await run(f"{tries}echo end", **options)).split()
    assert end == "end"
    return [attempts[int(number)] for number in numbers]


def python(code):
    return f"{PYTHON} -Sc {shlex.quote(f'import os, resource, socket as s; {code}')}"


@confined_or_not
async def test_a_command_runs_in_the_workspace_with_a_clean_environment(
    run, workspace, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "hidden")
    output = await run("touch made; cat; env; yes | head -1", env={"GIVEN": "yes"})
    assert "GIVEN=yes" in output and "hidden" not in output and (workspace / "made").exists()
    assert output.endswith("\ny")
    with pytest.raises(ToolError, match=r"^out\nerr\n\[exit status 3\]$"):
        await run("echo out; echo err >&2; exit 3")


@confined_or_not
def test_output_can_be_opened_by_name_on_the_gateways_event_loop(run):
    assert uvloop.run(run("echo out >/dev/stdout; echo err >/dev/stderr")) == "out\nerr"


@pytest.mark.parametrize("back_end", [None])
def test_a_command_that_ends_closes_no_file_of_another_thread(run):
    """A descriptor that is closed twice may belong to another thread by the second time."""
    ended = threading.Event()

    def use_files():
        while not ended.is_set():
            for descriptor in [os.open(os.devnull, os.O_RDONLY) for _ in range(50)]:
                os.close(descriptor)

    async def run_many():
        for _ in range(10):
            assert await asyncio.gather(*(run("echo ok") for _ in range(20))) == ["ok"] * 20

    with ThreadPoolExecutor() as threads:
        users = [threads.submit(use_files) for _ in range(2)]
        try:
            uvloop.run(run_many())
        finally:
            ended.set()
    assert [user.exception() for user in users] == [None, None]


@pytest.mark.parametrize("back_end", [None])
@pytest.mark.parametrize("letter", ["a", "字"])
async def test_long_output_keeps_both_ends_and_counts_the_characters_between(
    run, workspace, letter
):
    (workspace / "long").write_text(text := f"start{letter * 300_001}end")
    head, count, tail = re.split(r"\n\[(\d+) characters left out\]\n", await run("cat long"))
    assert (head, tail) == (text[:7700], text[-7700:])
    assert int(count) == len(text) - 2 * 7700


@confined_or_not
async def test_nothing_outlives_the_command_or_its_cancelling(run, back_end):
    detach = "setsid" if back_end else ""
    await run(f"({detach} sh -c 'touch up; exec {SLEEP}' &); until [ -e up ]; do :; done")
    await eventually(lambda: not running(SLEEP))
    task = asyncio.ensure_future(run(f"({detach} env -i {SLEEP} &); {SLEEP} | {SLEEP}"))
    await eventually(lambda: len(running(SLEEP)) == 3)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await eventually(lambda: not running(SLEEP))


@confined
def test_a_descriptor_that_the_gateway_inherited_is_not_passed_on(run, outside):
    with outside.open() as file:
        os.set_inheritable(file.fileno(), True)
        assert uvloop.run(succeeding(run, [f"cat <&{file.fileno()}"])) == []


@only_bubblewrap
async def test_a_command_that_is_stopped_while_its_sandbox_starts_does_not_run_on(run):
    for milliseconds in range(15):
        task = asyncio.ensure_future(run(SLEEP))
        await asyncio.sleep(milliseconds / 1000)
        task.cancel()
        await asyncio.wait([task])
    await eventually(lambda: not running(SLEEP))


@confined
async def test_nothing_outlives_a_killed_gateway(back_end, workspace):
    program = f"""
import asyncio, pathlib
from {back_end.__module__} import {back_end.__name__} as BackEnd
from sayso.adapters.tools.shell import Shell
from sayso.runtime.ports.tool import ToolContext
from sayso.runtime.core.values import OPERATOR
context = ToolContext("s", 1, OPERATOR, pathlib.Path({str(workspace)!r}))
command = "echo $TMPDIR >temp; (setsid {SLEEP} &); {SLEEP}"
asyncio.run(Shell(BackEnd(), env={{}}).run({{"command": command}}, context))
"""
    with subprocess.Popen([sys.executable, "-c", program]) as gateway:
        try:
            await eventually(lambda: len(running(SLEEP)) == 2)
        finally:
            gateway.kill()
    await eventually(lambda: not running(SLEEP))
    await eventually(lambda: not os.path.exists((workspace / "temp").read_text().strip()))  # noqa: PTH110


@confined
async def test_files_outside_are_out_of_reach_and_mounts_are_read_only(run, outside, workspace):
    before = outside.stat()
    reads = [f"cat {outside}", f"ln -sf {outside} link; cat link"]
    changes = [
        f"echo x >>{outside} && grep private {outside}",
        f"ln {outside} hard",
        f"rm {outside}",
        f"chmod 777 {outside}",
        "chmod 777 link",
        f"chgrp {os.getgid()} {outside}",
        f"touch -cd yesterday {outside} && grep private {outside}",
        python(f"os.truncate('{outside}', 0)"),
        python(f"os.open('{outside}', os.O_RDONLY | os.O_TRUNC)"),
        python(f"os.fchmod(os.open('{outside}', os.O_RDONLY), 0o777)"),
        python(f"os.setxattr('{outside}', 'user.a', b'b')"),
        "mknod device c 1 3",
    ]
    assert await succeeding(run, reads) == []
    assert await succeeding(run, reads + changes, mounts=[outside, sys.base_prefix]) == reads
    assert outside.stat().st_ctime_ns == before.st_ctime_ns


@confined
async def test_ordinary_work_succeeds(run, workspace):
    work = [
        "echo 'echo hi' >a.sh && chmod +x a.sh && ./a.sh",
        "mkdir -p d/e && cp -a a.sh d/e && mv d/e/a.sh d/b.sh && ln -s b.sh d/link",
        "touch -d @86400 d/b.sh && tar cf $(mktemp) d && tar c d | tar x -C $(mktemp -d)",
        "sed -i s/hi/ho/ a.sh && diff <(./a.sh) <(echo ho) && install -m 640 a.sh c",
        "sleep 600 & kill $! && ! wait $!",
        "timeout 0.01 sleep 600; [ $? = 124 ]",
        "nice -n 1 true && ulimit -n 100 && touch ~/file",
        python("import asyncio; asyncio.run(asyncio.sleep(0)); os.truncate('c', 1)"),
    ]
    assert await succeeding(run, work, mounts=[sys.base_prefix]) == work
    assert (workspace / "d/b.sh").stat().st_mtime == 86400
    made = (workspace / "c").stat()
    assert (made.st_mode & 0o777, made.st_size) == (0o640, 1)


@confined
async def test_each_command_has_its_own_temporary_folder(run):
    file = await run("file=$(mktemp) && echo $file; cd $(mktemp -d) && touch a && chmod 0 .")
    assert not Path(file).exists() and await succeeding(run, [f"cat {file}"]) == []


@confined
async def test_sockets_are_out_of_reach_unless_the_network_is_given(run, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram,
    ):
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        stream.bind("stream")
        stream.listen()
        datagram.bind("datagram")
        connect = python(f"s.socket().connect({tcp.getsockname()})")
        unix = [
            python(f"s.socket(s.AF_UNIX).connect('{tmp_path}/stream')"),
            python(f"s.socketpair(type=s.SOCK_DGRAM)[0].sendto(b'x', '{tmp_path}/datagram')"),
        ]
        multipath = python(f"s.socket(proto=262).connect({tcp.getsockname()})")
        send = python(f"s.socket(type=s.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})") + "; false"
        mounts = [sys.base_prefix]
        assert await succeeding(run, [connect, multipath, send, *unix], mounts=mounts) == []
        with pytest.raises(BlockingIOError):
            udp.recv(1)
        given = await succeeding(run, [connect, send, *unix], mounts=mounts, network=True)
        assert given == [connect] and udp.recv(1) == b"x"


@confined
async def test_other_processes_are_out_of_reach(run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        attempts = [
            f"kill -0 {other.pid}",
            f"cat /proc/{other.pid}/environ",
            f"cat /proc/{other.pid}/cmdline",
            python(f"resource.prlimit({other.pid}, resource.RLIMIT_NOFILE, (9, 9))"),
            python(f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)"),
            python(f"os.sched_setaffinity({other.pid}, os.sched_getaffinity(0))"),
        ]
        assert await succeeding(run, attempts, mounts=[sys.base_prefix]) == []


@only_nono
async def test_a_command_cannot_signal_or_configure_its_supervisor(run, workspace):
    (workspace / "json.py").write_text("raise SystemExit('imported from the workspace')")
    attempts = ["kill -0 $PPID", "kill -0 -- -$PPID", "kill -0 -- -1"]
    assert await succeeding(run, attempts, env={"PYTHONPATH": str(workspace)}) == []


HOLD = "(held=$(head -c 4M /dev/zero | tr '\\0' x); sleep 600; :) &"


@confined
@pytest.mark.parametrize(
    ("setting", "value", "command"),
    [
        ("max_memory_megabytes", 20, f"for i in 1 2 3 4 5 6 7 8; do {HOLD} done; wait"),
        ("max_memory_megabytes", 20, "head -c 12M /dev/zero | tee ~/a >~/b; sleep 600"),
        ("max_processes", 8, "for i in {1..9}; do (setsid sleep 600 &); done; sleep 600"),
        ("max_output_megabytes", 1, "yes"),
        ("timeout", "300ms", "sleep 600"),
    ],
)
async def test_a_limit_ends_the_command_and_is_named(run, setting, value, command):
    with pytest.raises(ToolError, match=rf"\(\[shell\] {setting}\). Its outcome is unknown"):
        await run(command, **{setting: value})


@only_bubblewrap
async def test_shared_memory_files_count_and_what_forked_processes_share_counts_once(run):
    with pytest.raises(ToolError, match="max_memory_megabytes"):
        await run("head -c 24M /dev/zero >/dev/shm/a; sleep 600", max_memory_megabytes=20)
    command = "held=$(head -c 4M /dev/zero | tr '\\0' x); for i in {1..20}; do (sleep .4; :) & done"
    assert await run(f"{command}; wait; echo fine", max_memory_megabytes=50) == "fine"


async def test_the_measuring_and_killing_that_macos_uses(tmp_path):
    command = f"(setsid {SLEEP} &); env -i {SLEEP} & env -i {SLEEP}; :"
    env = {"TMPDIR": str(tmp_path), "PATH": os.defpath}
    with subprocess.Popen(["sh", "-c", command], env=env, start_new_session=True) as shell:
        try:
            await eventually(lambda: len(running(SLEEP)) == 3)
            await eventually(lambda: len(psutil.Process(shell.pid).children()) == 2)
            assert usage.exceeded_without_proc(shell.pid, 0, usage.Caps()) is None
            assert "processes" in usage.exceeded_without_proc(shell.pid, 0, usage.Caps(processes=1))
            assert "memory" in usage.exceeded_without_proc(shell.pid, 1024, usage.Caps(1))
        finally:
            supervisor.kill_by_session_or_folder(shell.pid, str(tmp_path))
    assert not running(SLEEP)


@confined
@pytest.mark.parametrize("sandbox", ["required", "off"])
async def test_another_tenant_gets_a_bare_sandbox(run, outside, sandbox):
    options = {"sandbox": sandbox, "network": True, "env": {"GIVEN": "yes"}, "mounts": [outside]}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        attempts = ["[ $GIVEN ]", f"cat {outside}", f": >/dev/tcp/127.0.0.1/{port}"]
        assert await succeeding(run, attempts, **options) == attempts
        assert await succeeding(run, attempts, tenant="other", **options) == []


def furnish(home):
    """Put Sayso's own files, other than `.env`, and a file of the user's in a folder."""
    for name in ("var/lib/data/admin_token", "tools/a.py", "server.py", "notes"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("text\n")
    settings = 'python_tools = ["tools"]\n[mcp.a]\ncommand = "python"\nargs = ["server.py"]\n'
    (home / "sayso.toml").write_text(settings)


def contents(folder):
    return {path: path.is_file() and path.read_text() for path in folder.rglob("*")}


@only_bubblewrap
async def test_saysos_own_files_in_a_workspace_are_protected(run, workspace):
    furnish(workspace)
    before = contents(workspace)
    allowed = ["cat notes server.py", "touch new var/new var/lib/new && rm new var/new var/lib/new"]
    refused = [
        *("cat sayso.toml", "cat tools/a.py", "cat var/lib/data/admin_token", "ls tools"),
        *("echo x >sayso.toml", "echo x >server.py", "touch tools/b.py", "chmod 777 tools"),
        *("echo A=b >.env", "mv notes .env", "rm .env", "mkdir .env.draft"),
        *("mv sayso.toml s", "ln sayso.toml s", "mv server.py s", "mv tools t"),
        *("mv var/lib/data var/lib/d", "mv var/lib var/l", "mv var v"),
    ]
    assert await succeeding(run, allowed + refused, home=workspace) == allowed
    assert contents(workspace) == before


@only_bubblewrap
async def test_a_missing_file_stays_protected_when_another_command_ends(run, workspace):
    wait = "touch up; until [ -e go ]; do sleep .01; done; echo A=b >.env"
    first = asyncio.ensure_future(succeeding(run, [wait], home=workspace))
    await eventually((workspace / "up").exists)
    await run("true", home=workspace)
    (workspace / "go").touch()
    assert await first == [] and not (workspace / ".env").exists()


@only_bubblewrap
async def test_a_process_that_is_being_killed_cannot_create_a_missing_file(run, workspace):
    await run("(setsid sh -c 'while :; do true >.env; done' 2>&- &); sleep .05", home=workspace)
    assert not (workspace / ".env").exists()


@only_bubblewrap
async def test_a_link_to_the_settings_in_a_workspace_refuses_commands(run, workspace, tmp_path):
    (tmp_path / "real.toml").touch()
    (workspace / "sayso.toml").symlink_to(tmp_path / "real.toml")
    with pytest.raises(ToolError, match=r"sayso\.toml is a symbolic link"):
        await run("true", home=workspace)


@only_nono
async def test_nono_refuses_a_workspace_that_holds_saysos_own_files(run, workspace):
    with pytest.raises(ToolError, match=r"\(sayso\.toml\), and Landlock cannot protect"):
        await run("touch made", home=workspace)
    assert not (workspace / "made").exists()


@confined
async def test_saysos_own_files_in_a_mount_cannot_be_read(run, tmp_path):
    furnish(home := tmp_path / "home")
    (home / ".env").write_text("A=b")
    (home / "link").symlink_to(".env")
    names = ("notes", ".env", "link", "sayso.toml", "tools/a.py", "var/lib/data/admin_token")
    attempts = [f"cat {home / name}" for name in names]
    assert await succeeding(run, attempts, home=home, mounts=[home]) == attempts[:1]


class Leaky(Nono):
    """A back end that starts commands and confines nothing."""

    def launch(self, job, cleanup):
        return Launch(with_lifeline(job.argv), {"PATH": os.defpath})


class Online(Nono):
    def launch(self, job, cleanup):
        return Nono(network=True).launch(job, cleanup)


def test_the_first_back_end_that_really_confines_is_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert selftest.working_back_end() is Nono
    monkeypatch.setattr(selftest, "BACK_ENDS", (Bubblewrap, Leaky, Online))
    faults = "bubblewrap: it is not installed; .* could read a file .* could reach the network"
    with pytest.raises(selftest.NoSandbox, match=faults):
        selftest.working_back_end()


async def test_without_a_working_sandbox_there_is_no_shell(world, monkeypatch, caplog, workspace):
    monkeypatch.setattr(selftest, "BACK_ENDS", (Leaky,))

    def load(sandbox):
        world.configure(shell={"sandbox": sandbox}, guard=[{"tool": "shell", "action": "deny"}])
        return config.load(world.config, {})

    tools = toolbox(settings := load("auto"))
    assert "shell" not in tools.for_tenant("default") and guard(settings, tools)
    assert "apt install bubblewrap" in caplog.text
    assert "no sandbox works" in tools.conditions("default")[0].problem
    with pytest.raises(ToolError, match="no working sandbox"):
        await tools["shell"].run({"command": "true"}, ToolContext("s", 1, OPERATOR, workspace))
    with pytest.raises(CannotStart, match="required"):
        toolbox(load("required"))
    assert toolbox(load("off"))["shell"].tenants == {"default"}


async def test_an_agent_may_name_a_shell_that_is_not_offered(world, monkeypatch):
    monkeypatch.setattr(selftest, "BACK_ENDS", (Leaky,))
    api = await world.start(shell={})
    assert await api.code("PUT", "/api/v1/agents/1", {"tools": ["shell", "read_file"]}) == 200
