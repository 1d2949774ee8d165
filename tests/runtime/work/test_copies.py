"""Private copies: what they hold, how they follow the real folder, and when they are deleted."""

import asyncio
import base64
import errno

import pytest

from sayso.adapters.workspaces.writer import Writer
from sayso.runtime.core import clock
from tests.fakes.model import call, texts
from tests.support.projects import APPLY, FIX, REAL_WORK, Kitchen, git, sh, tree, write

pytestmark = REAL_WORK
DAY = 86_400


@pytest.fixture
def kitchen(world):
    return Kitchen(world)


async def test_a_copy_has_uncommitted_changes_but_no_ignored_file_or_stash(kitchen):
    write(kitchen.real, {"stashed.txt": "a stashed secret"})
    git(kitchen.real, "stash", "-u")
    write(kitchen.real, {"new.txt": "untracked", "build/out": "x", "docs/guide.md": "Cook fast."})
    (kitchen.real / "menu.txt").unlink()
    await kitchen.open()
    look = "ls -A; cat new.txt docs/*; git status -s; git cat-file --batch-all-objects --batch"
    assert (await kitchen.do(sh(look)))["status"] == "COMPLETED"
    seen = kitchen.results()[0]
    assert seen.startswith(".git\n.gitignore\ndocs\nnew.txt\nuntrackedCook fast.")
    assert " D menu.txt" in seen and "stashed secret" not in seen and "OVEN_KEY" not in seen


async def test_a_plain_folder_is_copied_by_its_gitignore_and_without_saysos_own_files(world):
    kitchen = Kitchen(world, repository=False)
    write(kitchen.real, {"tools.py": "# The operator's own code."})
    await kitchen.open(python_tools=[str(kitchen.real / "tools.py")])
    await kitchen.do(sh("ls -A"))
    assert kitchen.results() == [".gitignore\ndocs\nmenu.txt"]


async def test_a_worktree_and_its_inner_repository_are_copied(kitchen, tmp_path):
    git(kitchen.real, "worktree", "add", "-q", "-b", "side", tmp_path / "side")
    main, kitchen.real = kitchen.real, tmp_path / "side"
    write(kitchen.real, {"lib/a.txt": "inner", "lib/.gitignore": "key\n", "lib/key": "secret"})
    git(kitchen.real / "lib", "init", "-q")
    await kitchen.open()
    run = await kitchen.do(
        sh("git branch --show-current; ls lib"), FIX, sh("git commit -qam Soup"), APPLY
    )
    await kitchen.approve(run)
    assert kitchen.results()[0] == "side\na.txt"
    assert "soup" in kitchen.read("menu.txt") and "Soup" in git(main, "log", "--branches=sayso")


async def test_small_talk_makes_no_copy_and_a_read_runs_no_setup(kitchen, world):
    await kitchen.open(workspace={"setup": "mkdir build; echo ready >> build/log"})
    run = await world.api.chat("hi")
    assert not list(world.data.glob("workspaces/*"))
    await kitchen.do(call("list_files"), session=run)
    assert "build" not in kitchen.results()[-1]
    await kitchen.do(sh("cat build/log"), session=run)
    await kitchen.do(sh("cat build/log; true"), session=run)
    assert kitchen.results()[-2:] == ["ready", "ready"]


async def test_what_setup_changes_is_not_the_agents_work(kitchen):
    await kitchen.open(workspace={"setup": "echo pinned > lock.txt; echo more >> docs/guide.md"})
    run = await kitchen.do(FIX, APPLY)
    assert "lock.txt" not in (await kitchen.card(run))["diff"]
    await kitchen.approve(run)
    assert git(kitchen.real, "status", "-s") == " M menu.txt\n"


async def test_a_failed_setup_is_reported_and_never_runs_on_the_agents_changes(kitchen):
    await kitchen.open(workspace={"setup": "echo run >> tries; echo no such package; exit 3"})
    run = await kitchen.do(sh("echo first"), sh("cat tries"))
    failure, tries = kitchen.results()
    assert "no such package" in failure and tries == "run"
    assert run["notices"] == ["The setup of the workspace kitchen failed."]


async def test_a_copy_without_work_follows_the_real_folder(kitchen):
    await kitchen.open()
    run = await kitchen.do(sh("mkdir build; echo kept > build/out"))
    write(kitchen.real, {"docs/guide.md": "Cook fast.\n"})
    git(kitchen.real, "commit", "-qam", "Hurry")
    await kitchen.do(
        sh("cat docs/guide.md build/out; git log -1 --format=%s; git status -s"), session=run
    )
    assert kitchen.results()[-1] == "Cook fast.\nkept\nHurry"


@pytest.mark.parametrize("work", ["echo mine > new.txt", "git commit -q --allow-empty -m Mine"])
async def test_a_copy_with_work_stays_as_it_is(kitchen, work):
    await kitchen.open()
    run = await kitchen.do(sh(work))
    write(kitchen.real, {"docs/guide.md": "Cook fast.\n"})
    await kitchen.do(sh("cat docs/guide.md"), session=run)
    assert kitchen.results()[-1] == "Cook slowly."


async def test_rebuilding_asks_and_refuses_to_lose_work(kitchen):
    await kitchen.open(workspace={"setup": "mkdir build; cp docs/guide.md build"})
    rebuild = call("update_copy", rebuild=True)
    run = await kitchen.approve(await kitchen.do(FIX, rebuild))
    assert "unapplied work" in kitchen.results()[-1]
    await kitchen.undo(run)
    write(kitchen.real, {"docs/guide.md": "Cook fast.\n"})
    await kitchen.approve(await kitchen.do(rebuild, sh("cat build/guide.md"), session=run))
    assert kitchen.results()[-1] == "Cook fast."


async def test_a_workspace_too_large_to_copy_is_named_and_every_call_asks(kitchen):
    write(kitchen.real, {"films/big.bin": bytes(2 * 2**20)})
    await kitchen.open(workspace={"max_megabytes": 1}, guard=[{"tool": "*", "action": "allow"}])
    run = await kitchen.do(call("read_file", path=".env"), FIX)
    card = await kitchen.card(run)
    assert card["offers"] == []
    for part in ("kitchen could not be copied", "real folder", "limit is 1 MB", "films"):
        assert part in card["reason"]
    run = await kitchen.approve(run)
    assert (await kitchen.card(run))["tool"] == "edit_file"
    await kitchen.approve(run)
    assert "soup" in kitchen.read("menu.txt")
    answer = await kitchen.api.ask("POST", f"/v1/chatbot/1/sessions/{run['sessionId']}/undo")
    assert answer["code"] == 409 and "had no checkpoint" in answer["msg"]


async def test_an_approval_for_a_copy_does_not_hold_in_the_real_folder(kitchen):
    rules = [{"tool": "shell", "action": "ask"}]
    await kitchen.open(guard=rules)
    run = await kitchen.do(sh("rm menu.txt"))
    await kitchen.open("shared", guard=rules)
    assert (await kitchen.approve(run))["status"] == "PAUSED"
    assert (kitchen.real / "menu.txt").exists()


@pytest.mark.parametrize("project_has_the_folder", [False, True])
async def test_attachments_are_never_applied(kitchen, project_has_the_folder):
    if project_has_the_folder:
        write(kitchen.real, {"attachments/models.py": "pass\n"})
    await kitchen.open()
    photo = [{"name": "receipt.txt", "data": base64.b64encode(b"private").decode()}]
    script = [FIX, sh("echo pass > attachments/views.py"), APPLY, "done"]
    kitchen.world.model.intercept = lambda request: (
        script[n] if (n := len(texts(request, "tool"))) < 3 else None
    )
    await kitchen.approve(await kitchen.api.chat("see this", attachments=photo))
    assert "soup" in kitchen.read("menu.txt")
    assert not (kitchen.real / "attachments/receipt.txt").exists()
    assert (kitchen.real / "attachments/views.py").exists() == project_has_the_folder


async def clean_up_after(world, monkeypatch, days):
    monkeypatch.setattr(clock, "now", lambda now=clock.now: now() + days * DAY)
    monkeypatch.setattr("sayso.runtime.admin.clock_jumps.trusted_time", lambda tx: clock.now())
    await world.engine._idle_copies.clean_up()


async def test_an_idle_copy_with_work_is_deleted_only_after_a_warning(kitchen, world, monkeypatch):
    im = await world.platform("telegram")
    await kitchen.open()
    await kitchen.do(sh("mkdir build; touch build/out"))
    await kitchen.do(sh("echo over HTTP > note"))
    await im.say(im.admin, kitchen.script(FIX))
    await im.wait_for(lambda post: post.text == "done")
    assert len(kitchen.copies()) == 3

    await clean_up_after(world, monkeypatch, 8)
    await im.wait_for(lambda post: "never applied" in post.text)
    await world.all_sent()
    await clean_up_after(world, monkeypatch, 6)
    assert len(kitchen.copies()) == 2
    await clean_up_after(world, monkeypatch, 2)
    [kept] = kitchen.copies()  # Nobody can be sure to have seen a warning over HTTP.
    assert (kept / "note").exists()


async def test_a_copy_with_an_open_card_is_kept(kitchen, world, monkeypatch):
    await kitchen.open(guard=[{"tool": "shell", "action": "ask"}], approvals={"timeout": "30d"})
    await kitchen.do(sh("ls"))
    await clean_up_after(world, monkeypatch, 8)
    assert len(kitchen.copies()) == 1


async def test_erasing_a_person_deletes_their_copy_and_its_snapshots(kitchen, world):
    im = await world.platform("telegram")
    await kitchen.open()
    await im.say(im.member, kitchen.script(sh("echo my-own-words > note")))
    await im.wait_for(lambda post: post.text == "done")
    await world.api.data("DELETE", f"/api/v1/people/telegram:{im.member}")
    left = tree(world.data / "workspaces").values()
    assert not kitchen.copies() and not any(b"my-own-words" in (c or b"") for _, c in left)


@pytest.mark.database("sqlite")
async def test_unapplied_work_survives_a_backup_and_a_restore(kitchen, world):
    await kitchen.open(spawn=True)
    run = await kitchen.do(FIX)
    assert (await world.command("backup", "copy.db"))[0] == 0
    await world.stop()
    world.wipe()
    assert (await world.command("restore", "copy.db"))[0] == 0
    await world.spawn()
    card = await kitchen.card(await kitchen.do(APPLY, session=run))
    assert card["diff"].count("diff --git") == 1 and "mode" not in card["diff"]


async def test_many_conversations_work_at_once_without_seeing_each_other(kitchen):
    await kitchen.open()
    runs = await asyncio.gather(*(kitchen.do(sh(f"echo {n} > mine{n}")) for n in range(6)))
    assert [(await kitchen.diff(run))["files"] for run in runs] == [[f"mine{n}"] for n in range(6)]
    assert git(kitchen.real, "status", "-s") == ""


async def test_a_copy_that_cannot_be_updated_is_still_used(world, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    kitchen = await Kitchen(world).open()
    first = await kitchen.do(call("list_files"))
    write(kitchen.real, {"docs/guide.md": "Cook quickly.\n"})
    monkeypatch.setattr(Writer, "write", fail)
    run = await kitchen.do(FIX, session=first)
    assert run["status"] == "COMPLETED" and "soup" not in kitchen.read("menu.txt")
