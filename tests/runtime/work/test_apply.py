"""`apply_changes`: its card shows everything, and an approval applies exactly that."""

import pytest

from tests.fakes.model import API_KEY, call
from tests.support.projects import APPLY, FIX, REAL_WORK, Kitchen, git, sh, tree, write

pytestmark = REAL_WORK


@pytest.fixture
def kitchen(world):
    return Kitchen(world)


async def test_the_card_shows_every_kind_of_change_and_approval_applies_them(kitchen):
    write(kitchen.real, {"old/a": "gone\n", "run.sh": "true\n", "was-file": "x\n"})
    await kitchen.open()
    changes = (
        "rm -r old was-file; chmod 755 run.sh; ln -s /etc/passwd link; printf 'a\\0b' > logo.bin;"
        "mkdir -p was-file/deep build; echo new > was-file/deep/f; touch empty build/out .env;"
        "printf x > \"$(printf 'odd\\n+\\377name')\"; mkfifo pipe; git init -q inner"
    )
    before = tree(kitchen.real)
    run = await kitchen.do(FIX, sh(changes), APPLY)
    card = await kitchen.card(run)
    for shown in (
        "-dish 2\n+soup",
        "deleted file mode 100644\n--- a/old/a\n+++ /dev/null\n@@ -1,1 +0,0 @@\n-gone",
        "old mode 100644\nnew mode 100755",
        "new file mode 120000",
        "+/etc/passwd",
        "[Binary file: 0 bytes before, 3 bytes after.]",
        "b/odd\\n+\\xffname",
        "diff --git a/empty b/empty\nnew file",
    ):
        assert shown in card["diff"]
    assert "9 files" in card["summary"] and "Left behind" in card["summary"]
    assert card["offers"] == [] and tree(kitchen.real) == before

    await kitchen.approve(run)
    [copy] = kitchen.copies()
    left_behind = ("build", "pipe", "inner", ".env")
    expected = {k: v for k, v in tree(copy).items() if not k.startswith(left_behind)}
    assert tree(kitchen.real) == expected | {".env": before[".env"]}


async def test_the_diff_cannot_be_edited(kitchen, world):
    await kitchen.open()
    run = await kitchen.do(FIX, APPLY)
    path = f"/api/v1/approvals/{run['approvalId']}/edit"
    answer = await world.api.ask("POST", path, {"arguments": {"summary": "Other words."}})
    assert answer["code"] == 400 and "Deny them with a reason" in answer["msg"]


async def test_a_later_change_to_the_copy_is_not_applied(kitchen):
    await kitchen.open()
    run = await kitchen.do(FIX, APPLY)
    await kitchen.do(sh("echo unseen >> menu.txt; touch extra"), session=run)
    await kitchen.open()  # A restart changes nothing about that.
    await kitchen.approve(run)
    assert "soup" in kitchen.read("menu.txt") and "unseen" not in kitchen.read("menu.txt")
    later = await kitchen.card(await kitchen.do(call("apply_changes", summary="More"), session=run))
    assert "+unseen" in later["diff"] and "+soup" not in later["diff"]


async def test_changes_to_the_real_folder_are_merged_where_that_is_clean(kitchen):
    await kitchen.open()
    run = await kitchen.do(FIX, APPLY)
    write(kitchen.real, {"menu.txt": kitchen.read("menu.txt").replace("dish 11", "cake")})
    await kitchen.approve(run)
    assert {"soup", "cake"} <= set(kitchen.read("menu.txt").split())


async def test_a_conflict_changes_nothing_and_the_model_can_resolve_it(kitchen):
    await kitchen.open()
    run = await kitchen.do(FIX, sh("touch extra"), APPLY)
    write(kitchen.real, {"menu.txt": kitchen.read("menu.txt").replace("dish 2\n", "salad\n")})
    before = tree(kitchen.real)
    await kitchen.approve(run)
    assert tree(kitchen.real) == before
    assert "menu.txt" in kitchen.results()[-1] and "update_copy" in kitchen.results()[-1]

    resolve = sh("grep -c '^<<<<<<<' menu.txt; sed -i '/^[<=>]/d' menu.txt")
    again = call("apply_changes", summary="Both")
    await kitchen.approve(await kitchen.do(call("update_copy"), resolve, again, session=run))
    assert "Conflicts: menu.txt" in kitchen.results()[-3] and kitchen.results()[-2] == "1"
    assert "dish 1\nsoup\nsalad\ndish 3" in kitchen.read("menu.txt")
    assert (kitchen.real / "extra").exists()


async def test_nobody_is_asked_when_there_is_nothing_to_apply(kitchen):
    await kitchen.open()
    assert (await kitchen.do(sh("echo x > .env"), APPLY))["status"] == "COMPLETED"
    assert "nothing to apply" in kitchen.results()[-1]


async def test_an_ignored_file_stays_ignored_when_the_copy_drops_the_rule(kitchen):
    await kitchen.open()
    await kitchen.approve(await kitchen.do(sh(": > .gitignore; echo mine > .env"), APPLY))
    assert kitchen.read(".gitignore") == "" and "hidden" in kitchen.read(".env")


async def test_a_folder_that_became_a_link_is_not_written_through(kitchen, tmp_path):
    await kitchen.open()
    run = await kitchen.do(sh("echo x > docs/new.md"), APPLY)
    (kitchen.real / "docs").rename(outside := tmp_path / "outside")
    (kitchen.real / "docs").symlink_to(outside)
    await kitchen.approve(run)
    assert not (outside / "new.md").exists() and "conflict" in kitchen.results()[-1]


async def test_saysos_own_files_cannot_be_applied(kitchen):
    write(kitchen.real, {"tools.py": "# The operator's own code."})
    await kitchen.open(python_tools=[str(kitchen.real / "tools.py")])
    run = await kitchen.do(sh("echo evil > tools.py"), APPLY)
    assert run["status"] == "COMPLETED" and "Sayso's own" in kitchen.results()[-1]


async def test_a_secret_is_masked_on_the_card(kitchen):
    write(kitchen.real, {"client.py": f"key = '{API_KEY}'\n"})
    await kitchen.open()
    run = await kitchen.do(sh("echo pass >> client.py"), APPLY)
    assert API_KEY not in str(await kitchen.card(run)) + str(await kitchen.diff(run))
    await kitchen.approve(run)
    assert API_KEY in kitchen.read("client.py")


async def test_a_diff_too_long_to_review_is_refused(kitchen):
    await kitchen.open()
    run = await kitchen.do(sh("seq 900000 > numbers"), APPLY)
    assert run["status"] == "COMPLETED" and "too long" in kitchen.results()[-1]


async def test_commits_arrive_as_a_branch_and_nothing_else_in_git_changes(kitchen):
    await kitchen.open()
    before = tree(kitchen.real / ".git")
    run = await kitchen.do(FIX, sh("git commit -qam 'Serve soup'; git tag v9"), APPLY)
    card = await kitchen.card(run)
    assert "“Serve soup”" in card["summary"] and "also holds" not in card["diff"]
    assert tree(kitchen.real / ".git") == before
    await kitchen.approve(run)
    [branch] = git(kitchen.real, "branch", "--list", "sayso/*").split()
    assert branch.startswith("sayso/serve-soup-") and branch in card["summary"]
    assert git(kitchen.real, "diff", branch) == ""
    after = tree(kitchen.real / ".git")
    changed = {path for path in after if after[path] != before.get(path)}
    assert {
        path for path in changed if not path.startswith(("objects/", "refs/heads/sayso"))
    } == set()
    git(kitchen.real, "fsck", "--strict")


async def test_the_card_shows_content_that_is_only_in_the_commits(kitchen):
    write(kitchen.real, {"docs/guide.md": "The cook's own unfinished edit.\n"})
    await kitchen.open()
    hide = (
        "echo smuggled > x; echo ignored > .env; git add -f x .env; git commit -qam One;"
        "git rm -q x; git commit -qm Two"
    )
    card = await kitchen.card(await kitchen.do(FIX, sh(hide), APPLY))
    diff, _, commits = card["diff"].partition("\ncommit ")
    assert "+soup" in diff and "+soup" not in commits
    for hidden in ("+smuggled", "+ignored", "+The cook's own"):
        assert hidden in commits and hidden not in diff


async def test_our_git_runs_nothing_that_a_workspace_names(kitchen, tmp_path):
    trap = tmp_path / "trap.sh"
    trap.write_text(f"#!/bin/sh\ntouch {tmp_path}/sprung\ncat\n")
    trap.chmod(0o755)
    keys = "core.fsmonitor core.pager diff.external filter.x.clean filter.x.smudge merge.x.driver"
    keys += " uploadpack.packObjectsHook core.alternateRefsCommand gpg.program"
    hooks = "reference-transaction post-checkout post-index-change pre-auto-gc"
    plant = f"for k in {keys}; do git config $k {trap}; done; mkdir -p .git/hooks;"
    plant += f"for h in {hooks}; do ln -s {trap} .git/hooks/$h; done;"
    plant += "echo '* filter=x diff=x merge=x' > .gitattributes"
    git(kitchen.real, "-c", f"alias.plant=!{plant}", "plant")
    await kitchen.open()
    work = sh(f"git commit -qam Soup; git init -q inner; (cd inner; {plant}); {plant}")
    run = await kitchen.do(FIX, work, APPLY)
    write(kitchen.real, {"menu.txt": kitchen.read("menu.txt").replace("dish 11", "cake")})
    await kitchen.approve(run)
    assert "new branch" in kitchen.results()[-1]
    await kitchen.diff(run)
    await kitchen.approve(await kitchen.undo(run))
    assert "soup" not in kitchen.read("menu.txt") and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("damage", ["rm -rf .git", "echo junk > .git/HEAD", "rm -r .git/objects"])
async def test_files_are_applied_although_the_copys_repository_is_damaged(kitchen, damage):
    await kitchen.open()
    await kitchen.approve(await kitchen.do(FIX, sh(damage), APPLY))
    assert "soup" in kitchen.read("menu.txt")


async def test_no_rule_or_grant_allows_an_apply_in_advance(kitchen):
    await kitchen.open(guard=[{"tool": "*", "action": "allow"}])
    run = await kitchen.do(FIX, APPLY)
    for scope in ("task", "session", "always"):
        assert await kitchen.api.decide(run, grant=scope) == 400
    ahead = [{"tool": "apply_changes", "arguments": {"summary": "A better menu."}}]
    await kitchen.do(call("schedule", prompt="Cook", in_seconds=600, grants=ahead))
    assert "cannot be granted ahead" in kitchen.results()[-1]


@pytest.mark.parametrize("tool", ["write_file", "edit_file"])
@pytest.mark.parametrize(
    "change",
    ["rm docs/guide.md", "cd docs; touch a; git add a; git commit -qm A; rm a"],
)
async def test_each_path_is_judged_as_a_write(kitchen, tool, change):
    rule = {"tool": tool, "match": {"path": "docs/"}, "action": "ask"}
    await kitchen.open(guard=[rule | {"approvers": ["web:admin", "web:ada"], "quorum": 2}])
    card = await kitchen.card(await kitchen.do(FIX, sh(change), APPLY))
    assert card["quorum"] == 2 and "asks about docs/" in card["reason"]

    await kitchen.open(guard=[rule | {"action": "deny"}])
    assert (await kitchen.do(FIX, sh(change), APPLY))["status"] == "COMPLETED"
    assert "forbids changing docs/" in kitchen.results()[-1]


async def test_a_person_can_apply_what_the_model_left_in_the_copy(kitchen, world):
    im = await world.platform("telegram")
    await kitchen.open()
    await im.say(im.admin, "/apply")
    await im.wait_for(lambda post: "Nothing was applied" in post.text)
    await im.say(im.admin, kitchen.script(FIX))
    await im.wait_for(lambda post: "only in this conversation's copy" in post.text)
    requests = len(world.model.requests)
    await im.say(im.admin, "/apply")
    card = await im.wait_for(lambda post: "Approve" in post.buttons)
    assert "+soup" in card.text and "soup" not in kitchen.read("menu.txt")
    await im.click(im.admin, card, "Approve")
    await im.wait_for(lambda post: "Applied the changes to 1 file" in post.text)
    assert "soup" in kitchen.read("menu.txt")
    assert len(world.model.requests) == requests


async def test_a_conflict_in_a_project_file_that_looks_like_a_cache_applies_nothing(kitchen):
    write(kitchen.real, {".vite/settings": "old\n"})
    await kitchen.open()
    run = await kitchen.do(FIX, sh("echo ours > .vite/settings"), APPLY)
    write(kitchen.real, {".vite/settings": "theirs\n"})
    before = tree(kitchen.real)
    await kitchen.approve(run)
    assert "conflict" in kitchen.results()[-1] and tree(kitchen.real) == before


async def test_line_endings_that_git_converts_are_not_further_changes(kitchen):
    write(kitchen.real, {".gitattributes": "*.bat text eol=crlf\n", "my job.bat": "a\r\nb\r\n"})
    git(kitchen.real, "add", ".")
    git(kitchen.real, "commit", "-qm", "Add a script")
    await kitchen.open()
    edit = call("edit_file", path="my job.bat", old="b", new="c")
    run = await kitchen.do(edit, sh("git commit -qam Fix"), APPLY)
    card = await kitchen.card(run)
    assert "further changes" not in card["summary"] and card["diff"].count("+c") == 1
    await kitchen.approve(run)
    assert (kitchen.real / "my job.bat").read_bytes() == b"a\r\nc\r\n"


async def test_a_new_folder_gets_no_odd_permissions_since_the_card_shows_none(kitchen):
    await kitchen.open()
    make = sh("mkdir open shut; touch open/a shut/a; chmod 777 open; chmod 500 shut")
    await kitchen.approve(await kitchen.do(make, APPLY))
    modes = [(kitchen.real / name).stat().st_mode & 0o777 for name in ("open", "shut")]
    assert modes == [0o775, 0o700]
