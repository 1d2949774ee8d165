"""The built-in tools, on real files and real processes."""

import asyncio
import os
import shutil

import pytest

from sayso.adapters.tools import files
from sayso.adapters.tools.sandbox import Sandbox
from sayso.adapters.tools.shell import KEPT_BYTES, Shell
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.values import OPERATOR
from tests.support.api import eventually
from tests.support.commands import running

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "outside.txt").write_text("private")
    (folder := tmp_path / "workspace").mkdir()
    return folder


@pytest.fixture
def use(workspace):
    return lambda tool, **arguments: tool.run(arguments, ToolContext("s", 1, OPERATOR, workspace))


def shell(sandbox=None, env=None, timeout=20):
    return Shell(sandbox, env=env or {}, timeout=timeout)


async def test_write_edit_read_and_list(use):
    assert (
        await use(files.WriteFile(), path="a/b.txt", content="één twee")
        == "Wrote 10 bytes to a/b.txt."
    )
    await use(files.EditFile(), path="/workspace/a/b.txt", old="twee", new="2")
    assert await use(files.ReadFile(), path="a/../a/b.txt") == "één 2"
    assert await use(files.ListFiles()) == "a/"


async def test_an_edit_must_be_unambiguous_and_keeps_the_rest_byte_for_byte(use, workspace):
    (file := workspace / "f").write_bytes(b"\xef\xbb\xbfa\r\nb\r\na \xe9\r\n")
    with pytest.raises(ToolError, match="2 times"):
        await use(files.EditFile(), path="f", old="a", new="x")
    await use(files.EditFile(), path="f", old="a\nb", new="x\ny")
    assert file.read_bytes() == b"\xef\xbb\xbfx\r\ny\r\na \xe9\r\n"


async def test_a_long_file_is_read_in_pages(use, workspace):
    (workspace / "f").write_text("a" * files.PAGE_CHARACTERS + "rest")
    assert f"offset={files.PAGE_CHARACTERS}" in await use(files.ReadFile(), path="f")
    assert await use(files.ReadFile(), path="f", offset=files.PAGE_CHARACTERS) == "rest"


@pytest.mark.parametrize(
    "path", ["../outside.txt", "{outside}", "link", "up/outside.txt", "dangling", "loop", "a\0"]
)
async def test_no_path_leads_out(use, workspace, path):
    outside = workspace.parent / "outside.txt"
    for name, target in (("link", outside), ("up", ".."), ("dangling", "../new"), ("loop", "loop")):
        (workspace / name).symlink_to(target)
    path = path.format(outside=outside)
    for tool, more in [
        (files.ReadFile(), {}),
        (files.ListFiles(), {}),
        (files.WriteFile(), {"content": "x"}),
    ]:
        with pytest.raises(ToolError):
            await use(tool, path=path, **more)
    assert outside.read_text() == "private" and not (workspace.parent / "new").exists()


async def test_a_link_made_after_the_check_is_not_followed(use, workspace, monkeypatch):
    confine = files.confine

    def swapped(path, root):
        resolved = confine(path, root)
        (workspace / "folder").symlink_to("..")
        return resolved

    monkeypatch.setattr(files, "confine", swapped)
    with pytest.raises(ToolError):
        await use(files.ReadFile(), path="folder/outside.txt")


async def test_what_is_not_a_text_file_is_refused(use, workspace):
    os.mkfifo(workspace / "pipe")
    (workspace / "code").write_bytes(b"\x7fELF\2\1\1" + bytes(range(256)))
    (workspace / "huge").write_bytes(b"x" * (files.MAX_FILE_BYTES + 1))
    for path, why in (("pipe", "regular"), (".", "regular"), ("code", "text"), ("huge", "MiB")):
        with pytest.raises(ToolError, match=why):
            await use(files.ReadFile(), path=path)


@pytest.mark.parametrize("sandbox", [None, pytest.param(Sandbox(), marks=needs_sandbox)])
class TestShell:
    async def test_it_runs_in_the_workspace_with_a_clean_environment(
        self, use, workspace, sandbox, monkeypatch
    ):
        monkeypatch.setenv("OPENAI_API_KEY", "hidden")
        output = await use(shell(sandbox, {"GIVEN": "yes"}), command="touch made; cat; env")
        assert "GIVEN=yes" in output and "hidden" not in output and (workspace / "made").exists()

    async def test_a_failure_gives_its_output_and_status(self, use, sandbox):
        with pytest.raises(ToolError, match=r"^out\nerr\n\[exit status 3\]$"):
            await use(shell(sandbox), command="echo out; echo err >&2; exit 3")

    async def test_output_is_bounded_and_keeps_both_ends(self, use, sandbox):
        output = await use(shell(sandbox), command="seq 1000000")
        assert output.startswith("1\n2\n") and output.endswith("\n1000000")
        assert len(output) < 2 * KEPT_BYTES + 100

    async def test_a_time_out_is_of_unknown_outcome(self, use, sandbox):
        with pytest.raises(ToolError, match="outcome is unknown"):
            await use(shell(sandbox, timeout=0.2), command="sleep 600")

    async def test_nothing_outlives_the_command_or_its_cancelling(self, use, sandbox):
        sleep = f"sleep 600.{os.getpid()}"
        assert await use(shell(sandbox), command=f"{sleep} & echo started") == "started"
        await eventually(lambda: not running(sleep))
        task = asyncio.ensure_future(use(shell(sandbox), command=f"{sleep} | {sleep}"))
        await eventually(lambda: len(running(sleep)) == 2)
        task.cancel()
        await eventually(lambda: not running(sleep))


@needs_sandbox
async def test_the_sandbox_shows_only_the_workspace_and_read_only_mounts(use, workspace):
    outside = workspace.parent / "outside.txt"
    with pytest.raises(ToolError, match="No such file"):
        await use(shell(Sandbox()), command=f"cat {outside}")
    with pytest.raises(ToolError, match=r"(?s)private.*Read-only"):
        await use(shell(Sandbox(mounts=[outside])), command=f"cat {outside}; echo x > {outside}")


@needs_sandbox
async def test_the_sandbox_has_the_network_only_when_given(use):
    async with await asyncio.start_server(lambda _, w: w.close(), "127.0.0.1", 0) as server:
        command = f"echo > /dev/tcp/127.0.0.1/{server.sockets[0].getsockname()[1]}"
        with pytest.raises(ToolError, match="refused"):
            await use(shell(Sandbox()), command=command)
        assert "status 0" in await use(shell(Sandbox(network=True)), command=command)
