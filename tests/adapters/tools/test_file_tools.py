"""Ranges of lines, replacing every match, logs, error texts, and what the file tools claim."""

from dataclasses import replace

import pytest

from sayso.adapters.tools import files
from sayso.adapters.tools.confinement import Protected
from sayso.runtime.approvals.guard import Guard, Rule
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.tool import ToolContext, ToolError

SECRET = "tok-secret-93be61d04a7c"
TOOLS = {tool.spec.name: tool for tool in files.tools(0, Protected())}


@pytest.fixture
def context(tmp_path):
    area = WorkArea(kind="shared", path=tmp_path / "work", conversation="c", state=tmp_path / "s")
    area.path.mkdir()
    area.logs.mkdir(parents=True)
    return ToolContext("s", 1, OPERATOR, area.path, mask=Secrets([SECRET]).mask, area=area)


@pytest.fixture
def use(context):
    return lambda tool, **arguments: TOOLS[tool].run(arguments, context)


@pytest.fixture
def file(context):
    return context.workspace / "f"


async def error_of(call):
    with pytest.raises(ToolError) as caught:
        await call
    return str(caught.value)


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        ({"start_line": 2, "end_line": 3}, "b\fb\nc\n"),
        ({"start_line": 3}, "c\nd"),
        ({"start_line": 0, "end_line": 1}, "a\n"),
        ({"start_line": 4, "end_line": 0}, "d"),
        ({"start_line": 4, "end_line": 99}, "d"),
        ({"start_line": -2, "end_line": -1}, "c\nd"),
    ],
)
async def test_a_range_of_lines_is_read(use, file, lines, text):
    file.write_bytes("a\r\nb\fb\r\nc\r\nd".encode("utf-16"))
    assert await use("read_file", path="f", **lines) == text


async def test_a_range_that_cannot_be_read_is_explained(use, file):
    file.write_text("a\nb\n")
    assert "only 2 lines" in await error_of(use("read_file", path="f", start_line=3))
    assert "before" in await error_of(use("read_file", path="f", start_line=2, end_line=1))


async def test_a_long_range_goes_on_with_an_offset(use, file):
    file.write_text("".join(lines := [f"{number}\n" for number in range(1, 50_000)]))
    wanted = {"path": "f", "start_line": 30_001, "end_line": 34_000}
    first, _, note = (await use("read_file", **wanted)).rpartition("\n[")
    rest = await use("read_file", **wanted, offset=int(note.partition("offset=")[2][:-1]))
    assert first + rest == "".join(lines[30_000:34_000])


async def test_the_note_about_an_encoding_is_not_a_line(use, file):
    file.write_bytes("Première ligne.\nLe café coûte très cher à l'hôtel.\n".encode("cp1252"))
    assert (await use("read_file", path="f", start_line=2)).startswith("Le café")


async def test_every_match_is_replaced_and_secrets_stay(use, file):
    file.write_bytes(f"secret = {SECRET}\r\nuse(secret, '[secret]')\r\n".encode())
    result = await use("edit_file", path="f", old="secret", new="key", replace_all=True)
    assert result == "Edited f in 2 places."
    assert file.read_bytes() == f"key = {SECRET}\r\nuse(key, '[secret]')\r\n".encode()


@pytest.mark.parametrize("guess", ["93be", "0000"])
async def test_an_edit_does_not_reveal_whether_a_secret_holds_its_text(use, file, guess):
    file.write_text(f"key = {SECRET} # {guess}\n")
    assert await use("edit_file", path="f", old=guess, new="x") == "Edited f."
    assert file.read_text() == f"key = {SECRET} # x\n"


async def test_a_failed_edit_says_how_to_succeed(use, file, context):
    file.write_text("[server]\n\tport = 8080\n\tdebug = no\n\tcolour = no\n")
    twice = await error_of(use("edit_file", path="f", old="= no", new="= yes"))
    assert "2 times in f (line 3, 4)" in twice and "replace_all" in twice
    guessed = {"path": "f", "old": "port = 3000", "new": "port = 1"}
    assert "at line 2:\n\tport = 8080" in await error_of(use("edit_file", **guessed))
    may_not_read = replace(context, allows=lambda tool, arguments: False)
    assert "8080" not in await error_of(TOOLS["edit_file"].run(guessed, may_not_read))
    assert "write_file" in await error_of(use("edit_file", path="g", old="a", new="b"))


async def test_a_wrong_path_gets_advice(use, context):
    (context.workspace / "src").mkdir()
    (context.workspace / "src/Notes.txt").touch()
    for path in ("src/note.txt", "shop/src/Notes.txt"):
        assert "Did you mean src/Notes.txt?" in await error_of(use("read_file", path=path))
    may_not_list = replace(context, allows=lambda tool, arguments: tool != "list_files")
    assert "Notes" not in await error_of(TOOLS["read_file"].run({"path": "src/note"}, may_not_list))
    assert "is a folder" in await error_of(use("read_file", path="src"))
    assert "is a folder" in await error_of(use("write_file", path="src", content=""))
    assert "read_file" in await error_of(use("list_files", path="src/Notes.txt"))


async def test_a_log_is_read_by_either_path_and_never_written(use, context):
    real = context.area.logs / "a.log"
    real.write_bytes(b"x" * 11 * 2**20 + f"\n\0\nFAILED {SECRET}\n".encode() + b"\xff")
    guard = Guard([Rule("read_file", "deny", {"path": "/logs/"})], TOOLS)
    for path in ("/logs/a.log", str(real)):
        assert await use("read_file", path=path, start_line=3, end_line=3) == "FAILED [secret]\n"
        assert "read-only" in await error_of(use("write_file", path=path, content=""))
        info = TOOLS["read_file"].describe_call({"path": path}, context)
        assert (info.arguments["path"], info.inner) == ("/logs/a.log", ())
        assert guard.judge(TOOLS["read_file"].spec, info).action == "deny"
    for path in ("/logs", str(real)):
        found = await use("search_files", pattern="FAILED", path=path)
        assert found == "/logs/a.log:3:FAILED [secret]"
    assert await use("list_files", path="/logs") == "a.log"


async def test_a_logs_path_leads_nowhere_else(use, context):
    (context.area.state / "other.log").write_text("private")
    (context.area.logs / "link.log").symlink_to("../other.log")
    for path in ("/logs/../other.log", f"{context.area.logs}/../other.log", "/logs/link.log"):
        assert "private" not in await error_of(use("read_file", path=path))


@pytest.mark.parametrize(
    ("kind", "tool", "path", "contained", "summary"),
    [
        ("shared", "write_file", "a/.git/x", True, "Write a/.git/x."),
        ("shared", "write_file", ".gitignore", True, "Write .gitignore."),
        ("copy", "edit_file", ".git/HEAD", True, "Edit .git/HEAD."),
        ("shared", "read_file", ".git/HEAD", True, "Read .git/HEAD."),
        ("copy", "send_file", "a", False, "Send the file a."),
    ],
)
def test_a_call_is_described(context, kind, tool, path, contained, summary):
    more = {"write_file": {"content": ""}, "edit_file": {"old": "a", "new": "b"}}.get(tool, {})
    context = replace(context, area=replace(context.area, kind=kind))
    info = TOOLS[tool].describe_call({"path": path} | more, context)
    assert (info.contained, info.summary) == (contained, summary)
    assert TOOLS[tool].workspace_use == ("changes" if more else "reads")


@pytest.mark.parametrize("path", [".git/config", "a/../.GIT/HEAD", "link/hooks/pre-commit"])
def test_no_file_tool_writes_into_a_shared_workspaces_repository(context, path):
    (context.workspace / "link").symlink_to(".git")
    context = replace(context, area=replace(context.area, kind="shared"))
    with pytest.raises(ToolError, match="part of git's own data"):
        TOOLS["write_file"].describe_call({"path": path, "content": ""}, context)


async def test_accents_that_are_stored_apart_from_their_letters_are_found(use, context):
    apart = context.workspace / "re\u0301sume\u0301s" / "Zoe\u0308 2.txt"
    apart.parent.mkdir()
    apart.write_text("cafe\u0301\ntea\n")
    path = "résumés/Zoë 2.txt"
    assert await use("read_file", path=path, start_line=2) == "tea\n"
    assert ":1:café" in await use("search_files", pattern="^café$", glob="Zoë*")
    assert TOOLS["read_file"].describe_call({"path": path}, context).caution is None
    await use("edit_file", path=path, old="café", new="milk")
    await use("write_file", path="résumés/new.txt", content="new")
    assert apart.read_text() == "milk\ntea\n"
    assert list(context.workspace.iterdir()) == [apart.parent]
