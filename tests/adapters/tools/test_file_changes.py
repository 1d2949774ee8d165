"""`write_file` and `edit_file` never damage a file, and no file tool gives out a secret."""

import codecs
import errno
from dataclasses import replace

import pytest

from sayso.adapters import workspace as workspace_files
from sayso.adapters.tools import files
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import OPERATOR, File
from sayso.runtime.ports.tool import ToolContext, ToolError
from tests.fakes.model import call, texts

KEY, OTHER_KEY, ACCENTED = "sk-live-0123456789", "sk-live-abcdefghij", "geheim-größe-1"
WRITE, EDIT, READ = files.WriteFile(), files.EditFile(), files.ReadFile()


@pytest.fixture
def sent():
    return []


@pytest.fixture
def context(tmp_path, sent):
    def keep(name, data, kind):
        sent.append(data)
        return File(name, kind, len(data), "key")

    return ToolContext("s", 1, OPERATOR, tmp_path, Secrets([KEY, OTHER_KEY, ACCENTED]).mask, keep)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "f"


@pytest.mark.parametrize(
    "stored",
    [
        lambda text: text.encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n", 2).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: codecs.BOM_UTF32_LE + text.encode("utf-32-le"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("Müller", "测试文件，这是中文内容").encode("gbk"),
    ],
    ids="plain bom crlf mixed unended utf16le utf16be utf32 cp1252 gbk".split(),
)
@pytest.mark.parametrize("how", ["write", "edit"])
async def test_only_the_changed_bytes_change(context, file, stored, how):
    text = f"name=Müller\n\nKEY={KEY}\nport=80\n\nOTHER={OTHER_KEY}\n"
    file.write_bytes(stored(text))
    file.chmod(0o750)
    shown = await READ.run({"path": "f"}, context)
    tool, arguments = {
        "write": (WRITE, {"path": "f", "content": shown.replace("port=80", "port=81")}),
        "edit": (EDIT, {"path": "f", "old": "[secret]\nport=80", "new": "[secret]\nport=81"}),
    }[how]
    diff = await tool.diff(arguments, context)
    await tool.run(arguments, context)
    assert file.read_bytes() == stored(text.replace("port=80", "port=81"))
    assert file.stat().st_mode & 0o777 == 0o750 and list(file.parent.iterdir()) == [file]
    changed = [line.rstrip() for line in diff.split("\n")[2:] if line[0] in "+-"]
    assert changed == ["-port=80", "+port=81"] and KEY not in diff


@pytest.mark.parametrize(
    ("before", "tool", "arguments", "cause"),
    [
        ("名称=测试文件\nport=80\n".encode("gbk"), EDIT, {"old": "80", "new": "端口"}, "not UTF-8"),
        ("name=Müller\n".encode("latin-1"), WRITE, {"content": "Größe"}, "not UTF-8"),
        (b"From: a@b.c\nMIME-Version: 1.0\n\nHi", WRITE, {"content": "words"}, "document"),
        (b"long", WRITE, {"content": "lo\n[2 more characters; read on with offset=2]"}, "lost"),
        (b"PK\x03\x04 a Word file", WRITE, {"content": "words"}, "document"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", WRITE, {"content": "words"}, "not text"),
        (f"KEY={KEY}\n".encode(), WRITE, {"content": "TOKEN=[secret]\n"}, "holds a secret"),
        (f"KEY={KEY}\n".encode(), EDIT, {"old": "[secret]", "new": "[secret]!"}, "holds a secret"),
        (f"k={KEY}\nk={OTHER_KEY}\n".encode(), WRITE, {"content": "k=[secret]\n"}, "a secret"),
        (f"KEY={KEY}\n".encode(), EDIT, {"old": "sk-live-0", "new": ""}, "0 times"),
    ],
)
async def test_a_change_that_would_damage_the_file_is_refused(
    context, file, before, tool, arguments, cause
):
    file.write_bytes(before)
    for attempt in (tool.diff, tool.run):
        with pytest.raises(ToolError, match=cause):
            await attempt(arguments | {"path": "f"}, context)
    assert file.read_bytes() == before


async def test_the_note_about_a_guessed_encoding_is_not_copied_to_a_new_file(context, file):
    file.write_bytes("Größe;Tür\n".encode("cp1252"))
    shown = await READ.run({"path": "f"}, context)
    assert "guessed" in shown
    await WRITE.run({"path": "copy", "content": shown}, context)
    assert file.with_name("copy").read_text() == "Größe;Tür\n"


async def test_any_character_can_be_added_to_an_ascii_file(context, file):
    file.write_text("city=?")
    await EDIT.run({"path": "f", "old": "?", "new": "北京"}, context)
    assert file.read_text() == "city=北京"


async def test_an_edit_beside_a_secret_keeps_it(context, file):
    file.write_text(f"url=/x?key={KEY}&port=80\n")
    await EDIT.run({"path": "f", "old": "port=80", "new": "port=81"}, context)
    assert file.read_text() == f"url=/x?key={KEY}&port=81\n"


async def test_a_failed_write_leaves_the_old_file_and_nothing_else(context, file, monkeypatch):
    def half(draft, data):
        draft.write(data[:2])
        raise OSError(errno.ENOSPC, "No space left on device")

    file.write_text("all of it")
    monkeypatch.setattr(workspace_files, "write_and_sync", half)
    with pytest.raises(ToolError, match="No space"):
        await WRITE.run({"path": "f", "content": "other"}, context)
    assert (file.read_text(), list(file.parent.iterdir())) == ("all of it", [file])


async def test_a_file_that_changes_between_the_check_and_the_write_is_kept(context, file):
    file.write_text("seen")
    arguments = {"path": "f", "content": "approved"}
    approved = replace(context, pins=await WRITE.pins(arguments, context))
    file.write_text("newer work")
    with pytest.raises(ToolError, match="changed just after"):
        await WRITE.run(arguments, approved)
    assert file.read_text() == "newer work"


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        ("a\n", "a", "\\ No newline at end of file"),
        ("a\n", "a\r\n", "+a\r"),
        ("a\fb\n", "a\u2028b\n", "+a\u2028b"),
        ("".join(f"{n}\n" for n in range(900)), "", "-899"),
        ("x\n" * 30_000 + "last\n", "first\n", "more lines are removed here"),
    ],
    ids=["end", "line end", "separator", "long", "folded"],
)
async def test_the_diff_shows_every_change(context, file, before, after, shown):
    file.write_bytes(before.encode())
    diff = await WRITE.diff({"path": "f", "content": after}, context)
    assert shown in diff and len(diff) < 25_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252"])
async def test_a_sent_text_has_its_secrets_masked_in_its_own_encoding(
    context, file, sent, encoding
):
    file.write_bytes(f"Der Schlüssel für die Tür heißt {KEY}.\n".encode(encoding))
    await files.SendFile().run({"path": "f"}, context)
    assert sent[0].decode(encoding) == "Der Schlüssel für die Tür heißt [secret].\n"


async def test_a_secret_with_accents_is_masked_in_utf_16(context, file, sent):
    file.write_bytes(f"key={ACCENTED}".encode("utf-16"))
    await files.SendFile().run({"path": "f"}, context)
    assert sent[0].decode("utf-16") == "key=[secret]"


async def test_a_binary_file_that_holds_a_secret_is_not_sent(context, file, sent):
    file.write_bytes(b"SQLite format 3\0\x10\0\x01\xff" + KEY.encode() + bytes(99))
    with pytest.raises(ToolError, match="holds a secret"):
        await files.SendFile().run({"path": "f"}, context)
    assert sent == []


def test_a_command_s_wide_output_is_masked(context):
    output = f"key={KEY}".encode("utf-16-le").decode()
    assert context.mask(output).replace("\0", "") == "key=[secret]"


async def test_no_file_tool_reaches_sayso_s_own_files(world):
    (world.folder / "tools").mkdir()
    (world.folder / "notes.txt").write_text("ordinary")
    (world.folder / "alias").symlink_to("data")
    rules = [{"tool": "*", "action": "allow"}]
    api = await world.start(workspaces={"all": {"path": "."}}, python_tools=["tools"], guard=rules)
    refused = [
        call("send_file", path="data/sayso.db"),
        call("read_file", path="alias/sayso.db"),
        call("read_file", path="SAYSO.toml"),
        call("list_files", path="data/workspaces"),
        call("write_file", path=".env", content="SAYSO_ADMIN_TOKEN=mine"),
        call("write_file", path="tools/new.py", content="import os"),
        call("edit_file", path="sayso.toml", old="allow", new="deny"),
    ]
    for reply in (*refused, call("read_file", path="notes.txt")):
        world.model.on("go", reply, "done")
        await api.chat("go", workspace="all")
        [result] = texts(world.model.requests[-1], "tool")
        assert "is Sayso's own" in result if reply in refused else result == "ordinary"
    assert not (world.folder / ".env").exists()


async def test_a_change_inside_a_long_line_is_shown(context, file):
    file.write_text(f'{"a" * 30_000}"replicas":6,{"b" * 30_000}')
    diff = await EDIT.diff({"path": "f", "old": '":6', "new": '":0'}, context)
    assert '"replicas":6' in diff and '"replicas":0' in diff and len(diff) < 2000


async def test_secrets_that_look_alike_are_never_swapped(context, file):
    file.write_text(before := f"[prod]\nkey={KEY}\n[dev]\nkey={OTHER_KEY}\n")
    with pytest.raises(ToolError, match="holds a secret"):
        await WRITE.run(
            {"path": "f", "content": "[dev]\nkey=[secret]\n[prod]\nkey=[secret]\n"}, context
        )
    await WRITE.run({"path": "f", "content": context.mask(before) + "port=1\n"}, context)
    assert file.read_text() == before + "port=1\n"


async def test_an_ascii_file_that_declares_another_encoding_gets_no_utf_8(context, file):
    file.write_text('<?xml version="1.0" encoding="GBK"?><a/>')
    with pytest.raises(ToolError, match="not UTF-8"):
        await EDIT.run({"path": "f", "old": "<a/>", "new": "<a>端口</a>"}, context)
    file.write_text('<?xml version="1.0" encoding="UTF-8"?><a/>')
    await EDIT.run({"path": "f", "old": "<a/>", "new": "<a>端口</a>"}, context)


async def test_a_file_is_not_parted_from_its_hard_links(context, file):
    file.write_text("one")
    file.with_name("g").hardlink_to(file)
    with pytest.raises(ToolError, match="hard links"):
        await WRITE.run({"path": "f", "content": "two"}, context)
    assert file.read_text() == "one"
