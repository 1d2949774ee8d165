"""`search_files` finds lines, and shows nothing that `read_file` would not."""

import asyncio
import os

import pytest

from sayso.adapters.tools import search, search_child
from sayso.adapters.tools.confinement import Protected
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.ports.tool import ToolContext, ToolError
from tests.fakes.model import call, texts

SECRET = "tok-93be61d04a7c"


@pytest.fixture
def workspace(tmp_path):
    (folder := tmp_path / "workspace").mkdir()
    return folder


def fill(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def find(workspace):
    tool = search.SearchFiles()
    tool.protected = Protected([workspace / "Data", workspace / ".env"])
    context = ToolContext("s", 1, OPERATOR, workspace, mask=Secrets([SECRET]).mask)
    return lambda pattern, **more: tool.run({"pattern": pattern} | more, context)


def names(result):
    return [line.partition(":")[0] for line in result.splitlines() if not line.startswith("[")]


async def test_each_matching_line_comes_with_its_file_and_number(find, workspace):
    fill(workspace, {"a.txt": "tax\r\nprice = 1\r\n", "src/b.py": "x\n\nPrice = 22", "empty": ""})
    assert await find(r"(?i)^price = [[:digit:]]+$") == "a.txt:2:price = 1\nsrc/b.py:3:Price = 22"
    assert await find("rice", path="/workspace/src/b.py") == "src/b.py:3:Price = 22"
    assert (await find(r"tax\sprice")).startswith("No matches in 3 files.")


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({"glob": "*.py"}, ["a.py", "src/b.py", "src/ui/c.py"]),
        ({"glob": "./src/**/*.{py,ts}"}, ["src/b.py", "src/ui/c.py", "src/ui/d.ts"]),
        ({"glob": "ui/*.ts", "path": "src"}, ["src/ui/d.ts"]),
        ({"glob": "!*.py"}, ["src/ui/d.ts"]),
    ],
)
async def test_a_glob_chooses_the_files(find, workspace, arguments, found):
    fill(workspace, dict.fromkeys(["a.py", "src/b.py", "src/ui/c.py", "src/ui/d.ts"], "hit"))
    assert names(await find("hit", **arguments)) == found


async def test_ignored_files_are_skipped_unless_they_are_named(find, workspace):
    rules = {".gitignore": "\ufeff*.log\r\n\\\r\nbuild/\r\n", "a/.gitignore": "!kept.log\n/own"}
    hits = "x.log a/kept.log a/y.log a/own own build/out/z.log local .git/config a/.git/HEAD"
    fill(workspace, rules | {".git/info/exclude": "local"} | dict.fromkeys(hits.split(), "hit"))
    result = await find("hit")
    assert names(result) == ["own", "a/kept.log"] and "5 ignored by .gitignore" in result
    assert names(await find("hit", path="a")) == ["a/kept.log"]
    assert names(await find("hit", path="build")) == ["build/out/z.log"]


async def test_links_special_files_and_saysos_own_files_are_left_alone(find, workspace, tmp_path):
    fill(tmp_path, {"outside/file": "hit"})
    fill(
        workspace, {"data/key": "hit", ".env": "hit", "code": b"\x7fELF\2\1\0\0hit\0", "ok": "hit"}
    )
    (workspace / "folder").symlink_to("../outside")
    (workspace / "file").symlink_to("../outside/file")
    os.mkfifo(workspace / "pipe")
    assert await find("hit") == "ok:1:hit\n[Not searched: 1 binary or a document.]"
    for path in ("folder", "file", "data", ".env", ".."):
        with pytest.raises(ToolError, match=r"outside|Sayso's own"):
            await find("hit", path=path)


async def test_a_secret_cannot_be_guessed(find, workspace):
    fill(workspace, {"a.ini": f"key = {SECRET}", "b.ini": f"key = {SECRET}".encode("utf-16")})
    assert await find("key = tok-9") == await find("key = tok-0")
    assert await find("key") == "a.ini:1:key = [secret]\nb.ini:1:key = [secret]"


async def test_the_usual_encodings_are_searched(find, workspace):
    text = "Première ligne du fichier.\r\nLe café coûte très cher à l'hôtel.\r\n"
    encodings = ["cp1252", "utf-16", "utf-16-le", "utf-32", "utf-8-sig"]
    fill(workspace, {encoding: text.encode(encoding) for encoding in encodings})
    lines = [f"{encoding}:2:{text.splitlines()[1]}" for encoding in encodings]
    assert (await find("café.*\\.$")).splitlines() == lines
    fill(workspace, {"decomposed": "Cafe\u0301"})
    assert names(await find("(?i)café")) == sorted(["decomposed", *encodings])


async def test_a_long_result_says_what_is_left_out(find, workspace, monkeypatch):
    monkeypatch.setattr(search, "BATCH_BYTES", 3000)
    fill(workspace, {f"{number:02}": "hit\n" * 100 for number in range(20)})
    result = await find("hit")
    assert len(names(result)) == search.MAX_LINES and names(result).count("00") == 30
    assert "600 more matching lines are left out" in result
    assert "12 more files were not searched" in result
    fill(workspace, {"wide": f"{'x' * 5000}needle{'y' * 5000}\n" * 100})
    result = await find("needle", path="wide")
    assert "xneedley" in result and len(result) < 15_000 and "more matching lines" in result


async def test_mistakes_are_explained(find, workspace, monkeypatch):
    fill(workspace, {"src/a.py": "total(items)"})
    result = await find("total(")
    assert result.startswith("src/a.py:1:total(items)\n[The pattern was taken as plain text")
    assert "no file to search in . with the glob '*.js'" in await find("total", glob="*.js")
    with pytest.raises(ToolError, match=r"No such file or directory. Did you mean src\?"):
        await find("total", path="srcs")
    monkeypatch.setattr(search, "SEARCH_SECONDS", 0)
    assert "The time ran out, so 1 more files" in await find("total")


async def test_a_catastrophic_pattern_is_stopped_and_earlier_matches_are_kept(
    find, workspace, monkeypatch
):
    async def in_this_process(function, data, *arguments, bounds):
        return getattr(search_child, function.partition(":")[2])(data, *arguments)

    monkeypatch.setattr(search.child_process, "run", in_this_process)
    monkeypatch.setattr(search_child, "MATCH_SECONDS", 0.1)
    monkeypatch.setattr(search_child, "LIST_SECONDS", 1000)
    fill(workspace, {"a": "aa1", "b": "a" * 80})
    with pytest.raises(ToolError, match=r"a:1:aa1\n\[The pattern took too long at b"):
        await find(r"^(.|\w|a)*\1\d")


async def test_a_cancelled_search_leaves_no_process(find, workspace, monkeypatch):
    started, start = asyncio.Queue(), search.child_process._start_python

    async def watched(*arguments, **options):
        started.put_nowait(process := await start(*arguments, **options))
        return process

    monkeypatch.setattr(search.child_process, "_start_python", watched)
    fill(workspace, {"b": "a" * 80})
    call = asyncio.create_task(find(r"^(.|\w|a)*\1\d"))
    _, matcher = await started.get(), await started.get()
    call.cancel()
    await asyncio.wait([call])
    assert matcher.returncode == -9


async def test_the_rules_for_read_file_hold_for_each_file(world):
    files = {"open.txt": "pin 1", "keys/a": "pin 2", "hr.csv": "pin 3", "real/b": "pin 4"}
    fill(project := world.folder / "project", files)
    (project / "alias").symlink_to("real")
    guard = [
        {"tool": "read_file", "match": {"path": path}, "action": action}
        for path, action in (("keys/", "deny"), ("*.csv", "ask"), ("alias/", "deny"))
    ]
    api = await world.start(guard=guard, workspaces={"p": {"path": str(project)}})

    async def result(**arguments):
        world.model.on("go", call("search_files", **arguments), "done")
        assert (await api.chat("go", workspace="p"))["status"] == "COMPLETED"
        return texts(world.model.requests[-1], "tool")[0]

    everything = await result(pattern="pin")
    assert names(everything) == ["open.txt", "real/b"] and "2 that you may not read" in everything
    assert await result(pattern="pin [23]") == await result(pattern="pin [78]")
    for path in ("keys", "hr.csv", "alias"):
        assert "pin" not in await result(pattern="pin", path=path)


async def test_a_rule_covers_a_name_whose_accents_are_stored_apart(world):
    folder, name = world.folder / "project", "prive\u0301/pay.txt"
    fill(folder, {name: "salary 9"})
    rule = {"tool": "read_file", "match": {"path": "privé/"}, "action": "deny"}
    api = await world.start(guard=[rule], workspaces={"project": {"path": str(folder)}})
    calls = call("search_files", pattern="salary"), call("read_file", path=name)
    world.model.on("go", *calls, "done")
    await api.chat("go", workspace="project")
    searched, read = texts(world.model.requests[-1], "tool")
    assert "1 that you may not read" in searched and "forbids" in read


@pytest.mark.parametrize("is_allowed", [True, False])
async def test_rules_that_name_no_path_are_not_asked_about_each_allowed_file(workspace, is_allowed):
    asked = []

    def allows(tool, arguments):
        asked.append(arguments["path"])
        return is_allowed

    fill(workspace, {"a": "hit", "b": "hit"})
    context = ToolContext("s", 1, OPERATOR, workspace, allows=allows)
    result = await search.SearchFiles(rules_vary=False).run({"pattern": "hit"}, context)
    assert ("a:1:hit" in result) == is_allowed == (asked == ["."])
