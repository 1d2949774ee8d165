"""Reads a real folder's git repository, clones it for a copy, and adds a branch to it."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.workspaces import git

FULL_HISTORY_KILOBYTES = 200 * 1024  # A copy of a larger repository gets only the latest commits.


@dataclass(frozen=True, slots=True)
class Repository:
    folder: Path
    object_format: str
    head: str | None  # The commit that is checked out. None if there are no commits yet.
    branch: str | None  # The full name of the branch that is checked out.
    refs: str  # Its branches, remote branches and tags, in the format of `packed-refs`.

    @classmethod
    def at(cls, folder: Path) -> "Repository | None":
        """Return None unless the folder is the top of a repository or of one of its worktrees."""
        if not os.path.lexists(folder / ".git"):
            return None
        if not (object_format := git.line(folder, "rev-parse", "--show-object-format")):
            return None
        kinds = ("refs/heads", "refs/remotes", "refs/tags")
        refs = git.output(folder, "for-each-ref", "--format=%(objectname) %(refname)", *kinds)
        return cls(
            folder,
            object_format,
            git.line(folder, "rev-parse", "--verify", "--quiet", "HEAD"),
            git.line(folder, "symbolic-ref", "--quiet", "HEAD"),
            os.fsdecode(refs),
        )

    @property
    def tips(self) -> list[str]:
        """The commits from which everything in the repository can be reached."""
        tips = [line.partition(" ")[0] for line in self.refs.splitlines()]
        return [*tips, self.head] if self.head else tips

    @contextlib.contextmanager
    def scratch(self, inside: Path) -> Iterator[Path]:
        """Make a repository that can read this one's objects, but has none of its settings."""
        with git.scratch_repository(inside, self.object_format) as scratch:
            (scratch / "objects/info/alternates").write_bytes(bytes(self._path("objects")))
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(self._path("shallow"), scratch / "shallow")
            yield scratch

    @contextlib.contextmanager
    def clone(self, inside: Path, also_ignored: str) -> Iterator[Path]:
        """Yield a new `.git` folder with the branches and tags, but no stash, hook or remote."""
        with self.scratch(inside) as source:
            (source / "packed-refs").write_bytes(os.fsencode(self.refs))
            head = f"ref: {self.branch}" if self.branch else self.head
            (source / "HEAD").write_bytes(os.fsencode(f"{head}\n"))
            clone = ("clone", "--no-local", "--no-checkout", "--template=", source, "work")
            env = {"GIT_ALLOW_PROTOCOL": "file"}
            # A partial clone has the contents of only its latest commits.
            if self._is_large() or git.run(source, *clone, env=env).returncode:
                git.output(source, *clone, "--depth=1", env=env)
            work = source / "work"
            git.output(work, "config", "--remove-section", "remote.origin")
            if self.head:
                git.output(work, "read-tree", "HEAD")
            (work / ".git/info").mkdir(exist_ok=True)
            (work / ".git/info/exclude").write_text(also_ignored)
            yield work / ".git"

    def has_branch(self, ref: str, commit: str) -> bool:
        return f"{commit} {ref}" in self.refs.splitlines()

    def add_branch(self, ref: str, commit: str, pack: bytes, inside: Path) -> None:
        """Store the objects of a pack, and create a branch. An existing branch is never moved."""
        with git.scratch_repository(inside, self.object_format) as scratch:
            env = {"GIT_OBJECT_DIRECTORY": str(self._path("objects"))}
            git.output(scratch, "unpack-objects", "--strict", "-q", data=pack, env=env)
        git.output(self.folder, "update-ref", ref, commit, "")

    def _path(self, name: str) -> Path:
        found = git.output(self.folder, "rev-parse", "--git-path", name)
        return self.folder / os.fsdecode(found).removesuffix("\n")

    def _is_large(self) -> bool:
        lines = git.output(self.folder, "count-objects", "--verbose").splitlines()
        sizes = (int(line.split()[1]) for line in lines if line.startswith((b"size:", b"size-p")))
        return sum(sizes) > FULL_HISTORY_KILOBYTES
