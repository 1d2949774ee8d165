"""Gives a command its access to git: a name to commit under, and a shared workspace's mounts."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.tools.confinement import SANDBOX_WORKSPACE
from sayso.adapters.tools.sandbox.base import Mount, Sandbox, Shield, refusal
from sayso.adapters.tools.shell import git_config
from sayso.adapters.tools.shell.git import GitLayout
from sayso.runtime.core.values import Person

_FAILED_WRITE = re.compile(r"\.git\b.*(Read-only file system|Device or resource busy)")
_ASK = (
    "Git's data is read-only in this call. To commit, stage or switch branches, call shell in the "
    "foreground with write_git=true."
)
_FIXED = "In a shared workspace, no command can change git's hooks, settings or submodules."
_NO_REPOSITORY = "No command can create or replace .git in a shared workspace. A person must."
_UNCHECKED = (
    "Git does not work here, because .git names a folder outside the workspace that Sayso cannot "
    "safely mount."
)


@dataclass(frozen=True)
class GitAccess:
    mounts: Sequence[Mount] = ()
    shields: Sequence[Shield] = ()
    if_write_fails: str | None = None  # What to tell the model if git could not write.
    if_not_found: str | None = None  # What to tell the model if git found no repository.

    def hint(self, output: str) -> str | None:
        if "not a git repository" in output and self.if_not_found:
            return self.if_not_found
        return self.if_write_fails if _FAILED_WRITE.search(output) else None


def shared_access(
    sandbox: Sandbox, workspace: Path, agent_folders: Sequence[Path], *, writable: bool
) -> GitAccess:
    """Work out what a command in a shared workspace gets. Call this in a thread."""
    layout = GitLayout.of(workspace)
    worktree = layout.linked_worktree(agent_folders)
    inside = [folder for folder in layout.folders if folder.is_relative_to(workspace)]
    not_found = _UNCHECKED if layout.folders and not (inside or worktree) else None
    if not sandbox.can_mount:
        return GitAccess(_in_place(worktree) if worktree else (), if_not_found=not_found)

    hint = _NO_REPOSITORY if not layout.folders else _FIXED if writable else _ASK
    for link in layout.loose_links:  # A link cannot be mounted over.
        if any(folder in link.parents for folder in layout.folders):
            writable = False
            hint = (
                f"Git's data stays read-only, because a command could replace the symbolic link "
                f"{link.name} in it. A person must replace the link, or set core.hooksPath instead."
            )
        elif link.is_relative_to(workspace):
            raise refusal(
                f"{link.relative_to(workspace)} is a symbolic link to git's hooks or settings, "
                "and a command could replace it. Replace the link with what it points to."
            )
    shields = layout.shields + ([] if writable else [Shield(folder, None) for folder in inside])
    mounts = _as_named(workspace, worktree, writable) if worktree else ()
    return GitAccess(mounts, shields, hint, not_found)


def _as_named(workspace: Path, own: Path, writable: bool) -> list[Mount]:
    """Mount a worktree's two git folders where its `.git` file leads inside the sandbox."""
    named = git_config.read_text(workspace / ".git").removeprefix("gitdir: ")
    target = Path(os.path.normpath(SANDBOX_WORKSPACE / named))
    return [Mount(own.parent.parent, target.parent.parent, writable), Mount(own, target, writable)]


def _in_place(own: Path) -> list[Mount]:
    """Without mounts, open for writing only the folders that a commit needs."""
    common = own.parent.parent
    needed = [own, *(common / name for name in ("objects", "refs", "logs", "reftable"))]
    return [Mount(common, common), *(Mount(folder, folder, writable=True) for folder in needed)]


def identity(person: Person) -> dict[str, str]:
    """Return the variables that make this person the author and committer of new commits."""
    # Git refuses a name that has nothing but punctuation.
    name = " ".join(re.sub(r"[<>\0-\x1f]", " ", person.name).split())[:200]
    name = name if name.strip(" .,:;\"'\\") else person.id
    user, channel = (re.sub(r"[^\w.-]", "-", part) for part in (person.user, person.channel))
    address = f"{user}@{channel}.sayso.invalid"  # No one can own an address under `.invalid`.
    return {
        f"GIT_{role}_{part}": value
        for role in ("AUTHOR", "COMMITTER")
        for part, value in (("NAME", name), ("EMAIL", address))
    }


def with_settings(
    env: Mapping[str, str], safe_directory: str, more: Mapping[str, str]
) -> dict[str, str]:
    """Add Sayso's git settings to any that the variables already give."""
    settings = {
        "safe.directory": safe_directory,  # The workspace may belong to another user.
        # Git would clean up in a process that is killed with the command, and leave its locks.
        "gc.auto": "0",
        "maintenance.auto": "false",
        **more,
    }
    given = env.get("GIT_CONFIG_COUNT", "")
    first = int(given) if given.isdecimal() else 0
    added = {"GIT_CONFIG_COUNT": str(first + len(settings))}
    for number, (key, value) in enumerate(settings.items(), first):
        added |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return {**env, **added}
