"""Git in the shell: commits work, and no command changes a shared workspace's hooks or settings."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from sayso.adapters.tools.shell import git_config
from sayso.adapters.tools.shell.git import check_write
from sayso.runtime.ports.tool import ToolError
from tests.support.shells import ANN, Bench, confined, confined_or_not, needs_git, only_bubblewrap

pytestmark = [pytest.mark.extended, needs_git]
COMMIT = "echo new >>a && git commit -qam Change"


def git(folder, *words):
    settings = ["user.name=T", "user.email=t@example.org", "protocol.file.allow=always"]
    options = [part for setting in settings for part in ("-c", setting)]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(["git", *options, *words], cwd=folder, env=env, text=True)


def repository(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "a").write_text("old\n")
    for words in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git(folder, *words)
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path):
    return repository(tmp_path / "project")


@pytest.fixture
def worktree(project, tmp_path):
    git(project, "worktree", "add", "-q", "../tree")
    return tmp_path / "tree"


@pytest.fixture
def bench(tmp_path, back_end):
    return lambda folder, **options: Bench(tmp_path / "home", back_end, folder, **options)


@confined_or_not
@pytest.mark.parametrize("folder", ["project", "worktree"])
async def test_a_commit_is_made_under_the_askers_name(bench, folder, request):
    folder = request.getfixturevalue(folder)
    assert await bench(folder).run(f"{COMMIT} && echo done") == "done"
    who = "Ann Lee U1@slack.sayso.invalid"
    assert git(folder, "log", "-1", "--format=%an %ae,%cn %ce") == f"{who},{who}\n"


@only_bubblewrap
async def test_a_copy_is_writable_whatever_the_askers_name_and_the_folders_owner(bench, project):
    shell = bench(project, workspace={"mode": "copy"})
    repository(shell.area.path)
    shell.context = replace(shell.context, person=replace(ANN, name="<.>"))
    command = f"export GIT_TEST_ASSUME_DIFFERENT_OWNER=1; git config a.b c && {COMMIT}"
    assert await shell.run(f"{command} && git log -1 --format=%an", contained=True) == "slack:U1"


@only_bubblewrap
@pytest.mark.parametrize("folder", ["project", "worktree"])
async def test_a_contained_command_reads_git_and_is_told_how_to_ask(
    bench, project, folder, request
):
    shell = bench(request.getfixturevalue(folder))
    before = contents(project / ".git")
    assert "write_git=true" in await shell.failure(COMMIT, contained=True)
    reads = ["git status", "git log", "git diff | grep new"]
    changes = ["git branch b", "git stash", "mv .git g", "rm -r .git", "echo x >.git"]
    assert await shell.succeeding(reads + changes, contained=True) == reads
    assert contents(project / ".git") == before
    with pytest.raises(ToolError, match="cannot have write_git"):
        shell.describe(write_git=True, background=True)


@only_bubblewrap
@pytest.mark.parametrize("name", ["project", "worktree"])
async def test_an_approved_command_cannot_alter_hooks_or_settings(
    bench, project, worktree, name, request
):
    git(project, "worktree", "add", "-q", "../other")
    subprocess.run(["rm", "-r", project / ".git/hooks"], check=True)
    shell = bench(request.getfixturevalue(name))
    own, common = "$(git rev-parse --git-dir)", "$(git rev-parse --git-common-dir)"
    before = contents(project / ".git")
    refused = [
        *("git config core.fsmonitor x", "mv .git g", "echo gitdir: x >.git", f"mv {own} {own}2"),
        *(f"echo x >{own}/commondir", f"rm {own}/commondir", f"echo x >{own}/config.worktree"),
        *(f"echo x >{common}/config", f"mv {common}/config c", f"ln {common}/config c"),
        f"mkdir -p {common}/hooks; touch {common}/hooks/pre-commit",
        f"mkdir -p {own}/modules/m",
        f"mv {common}/worktrees {common}/w",
        f"echo x >{common}/worktrees/other/commondir",
        f"echo x >{common}/worktrees/tree/gitdir",
    ]
    assert await shell.succeeding(refused) == []
    await shell.succeeding(["git worktree prune"])
    assert contents(project / ".git") == before
    work = ["git switch -c b", COMMIT, "echo x >a; git stash && git stash pop", "git tag t"]
    work += ["git pack-refs --all && git tag -d t"]
    assert await shell.succeeding(work) == work
    assert "no command can change git's hooks" in await shell.failure("git config a.b c")


@only_bubblewrap
async def test_hooks_and_settings_elsewhere_in_the_workspace_are_protected(
    bench, project, tmp_path
):
    git(project, "submodule", "add", "-q", str(repository(tmp_path / "library")), "lib/sub")
    git(project, "worktree", "add", "-q", "trees/one")
    git(project, "config", "include.path", "../shared.config")
    git(project, "config", "includeIf.onbranch:later.path", "../missing.config")
    (project / "shared.config").write_text('[core]\n hooksPath = "tools/my hooks" # Ours.\n')
    (project / "check.sh").touch()
    (project / ".git/hooks/pre-push").symlink_to("../../check.sh")
    paths = ["shared.config", "missing.config", "tools/my hooks/pre-commit", "check.sh"]
    paths += ["lib/sub/.git", ".git/modules/lib/sub/config", "trees/one/.git"]
    refused = [f'mkdir -p "$(dirname "{path}")"; echo x >"{path}"' for path in paths]
    refused += ["mv lib l", "mv tools t"]
    allowed, before = ["git status", "touch lib/sub/new && rm lib/sub/new"], set(contents(project))
    for contained in (True, False):
        assert await bench(project).succeeding(allowed + refused, contained=contained) == allowed
    assert set(contents(project)) == before
    for path in (*paths, ".git/HEAD", ".GIT/config"):
        with pytest.raises(ToolError, match="git's own"):
            check_write(project, Path(path))
    for path in ("a", "lib/sub/a", ".gitignore", "tools/other"):
        check_write(project, Path(path))


@only_bubblewrap
async def test_a_subfolder_of_a_repository_gets_no_git_of_its_own(bench, project):
    git(project, "config", "core.hooksPath", "app/.husky/_")
    shell = bench(project / "app")
    attempts = ["git init", "echo gitdir: .. >.git", "mkdir -p .husky; touch .husky/pre-commit"]
    assert await shell.succeeding([*attempts, f"cat {project}/.git/HEAD"]) == []
    assert "A person must" in await shell.failure("git init")
    assert list((project / "app").iterdir()) == []


@only_bubblewrap
async def test_a_link_that_a_command_could_replace_is_not_left_open(bench, project):
    (project / ".git/hooks").rename(project / "hooks")
    (project / ".git/hooks").symlink_to("../hooks")
    shell = bench(project)
    assert await shell.succeeding(["touch a", "rm .git/hooks", "touch hooks/new"]) == ["touch a"]
    assert "symbolic link hooks" in await shell.failure(COMMIT)
    (project / "link").symlink_to("hooks")
    git(project, "config", "core.hooksPath", "link")
    assert "link is a symbolic link to git's hooks" in await shell.failure("true")


@confined
async def test_a_planted_git_file_mounts_nothing(bench, project, worktree, tmp_path):
    shell = bench(planted := tmp_path / "planted")
    forged = tmp_path / "home/data/workspaces/other/repo"
    for own in (forged / "worktrees/x", planted / "inner/worktrees/x"):
        own.mkdir(parents=True)
        (own / "gitdir").write_text(f"{planted}/.git")
        (own / "commondir").write_text("../.." if forged in own.parents else f"{project}/.git")
    (forged / "HEAD").touch()
    reads = [f"cat {folder}/HEAD" for folder in (project / ".git", forged)]
    for named in (project / ".git", project / ".git/worktrees/tree", forged / "worktrees/x", own):
        (planted / ".git").write_text(f"gitdir: {named}\n")
        assert await shell.succeeding([*reads, "git log"]) == []


@only_bubblewrap
async def test_a_command_that_locks_a_protected_folder_holds_up_no_other(bench, project):
    with subprocess.Popen(
        ["flock", project / ".git/hooks", "sh", "-c", "echo; cat"], stdin=-1, stdout=-1
    ) as holder:
        holder.stdout.readline()
        assert await bench(project).run("echo done") == "done"


def test_settings_are_read_as_git_reads_them(tmp_path):
    (file := tmp_path / "config").write_text(
        '[Core] HooksPath = one # two \\\n[includeIf "gitdir:a]b"]\r\n path = "a #b" c\\\nd ; e\n'
        '; path = no\n[include]\n\tpath="f\\\ng\\"h"\n'
    )
    listed = git(tmp_path, "config", "-f", file, "-l").replace(".gitdir:a]b", "").splitlines()
    assert [f"{key}={value}" for key, value in git_config.settings(file)] == listed
