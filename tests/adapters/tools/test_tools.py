"""The built-in tools, on real files and real processes."""

import os

import pytest

from sayso.adapters.tools import file_tool, files
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.ports.tool import ToolContext, ToolError


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "outside.txt").write_text("private")
    (folder := tmp_path / "workspace").mkdir()
    return folder


@pytest.fixture
def use(workspace):
    return lambda tool, **arguments: tool.run(arguments, ToolContext("s", 1, OPERATOR, workspace))


async def test_write_edit_read_and_list(use):
    assert (
        await use(files.WriteFile(), path="a/b.txt", content="één twee")
        == "Wrote 10 bytes to a/b.txt."
    )
    await use(files.EditFile(), path="/workspace/a/b.txt", old="twee", new="2")
    assert await use(files.ReadFile(), path="a/../a/b.txt") == "één 2"
    assert await use(files.ListFiles()) == "a/"


async def test_an_edit_must_be_unambiguous_and_keeps_the_rest_byte_for_byte(use, workspace):
    (file := workspace / "f").write_bytes(b"\xef\xbb\xbfa\r\nb\r\na \xc3\xa9\r\n")
    with pytest.raises(ToolError, match="2 times"):
        await use(files.EditFile(), path="f", old="a", new="x")
    await use(files.EditFile(), path="f", old="a\nb", new="x\ny")
    assert file.read_bytes() == b"\xef\xbb\xbfx\r\ny\r\na \xc3\xa9\r\n"
    file.write_bytes(b"\xef\xbb\xbfa \xe9")  # Its mark says UTF-8, and its last byte is not.
    with pytest.raises(ToolError, match="would damage it"):
        await use(files.EditFile(), path="f", old="a", new="x")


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
    confine = file_tool.confine

    def swapped(path, root):
        resolved = confine(path, root)
        (workspace / "folder").symlink_to("..")
        return resolved

    monkeypatch.setattr(file_tool, "confine", swapped)
    with pytest.raises(ToolError):
        await use(files.ReadFile(), path="folder/outside.txt")


async def test_what_is_not_a_text_file_is_refused(use, workspace):
    os.mkfifo(workspace / "pipe")
    (workspace / "code").write_bytes(b"\x7fELF\2\1\1" + bytes(range(256)))
    (workspace / "huge").write_bytes(b"x" * (files.MAX_FILE_BYTES + 1))
    for path, why in (("pipe", "regular"), (".", "regular"), ("code", "text"), ("huge", "MiB")):
        with pytest.raises(ToolError, match=why):
            await use(files.ReadFile(), path=path)
