"""Takes the new commits out of a snapshot of a copy, without running git in that copy.

The snapshot's refs and objects are laid out in a scratch repository and packed. A second scratch
repository receives the pack, which checks every object. The commits are described from there, so
the description is of exactly the objects that would be delivered.
"""

import contextlib
import io
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.workspaces import git
from sayso.adapters.workspaces.listing import Change, Entry, Listing
from sayso.adapters.workspaces.objects import Objects
from sayso.adapters.workspaces.patch import MAX_TEXT_BYTES
from sayso.adapters.workspaces.repository import Repository
from sayso.runtime.ports.tool import ToolError

MAX_COMMITS, MAX_BYTES = 100, 200 * 2**20
_REFS_AND_OBJECTS = re.compile(
    r"\.git/(HEAD|packed-refs|refs/.+|objects/\w\w/\w+|objects/pack/[\w-]+\.(pack|idx))", re.ASCII
)
_SUBMODULE = 0o160000


@dataclass(frozen=True, slots=True)
class Commit:
    id: str
    parents: Sequence[str]
    author: str
    message: str
    changes: Sequence[Change]  # Compared with its first parent.

    @property
    def subject(self) -> str:
        return self.message.strip().partition("\n")[0]


@dataclass(frozen=True, slots=True)
class Branch:
    """The commits that a copy's HEAD has and the real repository lacks, oldest first."""

    commits: Sequence[Commit]
    pack: bytes

    @property
    def ref(self) -> str:
        tip = self.commits[-1]
        words = re.sub(r"[^a-z0-9]+", " ", tip.subject.lower())[:40].split()
        return "refs/heads/sayso/" + "-".join([*words, tip.id[:7]])


def new_branch(
    real: Repository, snapshot: Listing, objects: Objects, start: str | None
) -> Branch | None:
    """Return the copy's new commits, if it has any. `start` is the commit that it began at."""
    with _unpacked(real, snapshot, objects) as copy, real.scratch(objects.folder.parent) as checked:
        if not (tip := git.line(copy, "rev-parse", "--verify", "--quiet", "HEAD^{commit}")):
            return None
        revisions = f"{tip}\n".encode() + _excluding(checked, [*real.tips, start])
        count = int(git.output(copy, "rev-list", "--count", "--stdin", data=revisions))
        if not count:
            return None
        size = git.output(copy, "rev-list", "--objects", "--disk-usage", "--stdin", data=revisions)
        if count > MAX_COMMITS or int(size) > MAX_BYTES:
            raise _too_much()
        pack = git.output(copy, "pack-objects", "--revs", "--stdout", "-q", data=revisions)
        git.output(checked, "index-pack", "--strict", "--stdin", data=pack)
        return Branch(list(_describe(checked, revisions, objects)), pack)


def has_other_commits(
    real: Repository, snapshot: Listing, objects: Objects, known: Iterable[str | None]
) -> bool:
    """Whether any branch or stash of the copy has a commit that the real repository never got."""
    with _unpacked(real, snapshot, objects) as copy:
        own = ("--branches", "--glob=refs/stas[h]", "--ignore-missing", "HEAD")
        excluded = _excluding(copy, [*real.tips, *known])
        result = git.run(copy, "rev-list", "-n1", *own, "--stdin", data=excluded)
    return bool(result.stdout or result.returncode)


def beyond_diff(
    commits: Sequence[Commit], diff: Sequence[Change], objects: Objects
) -> list[list[Change]]:
    """Return, for each commit, the changes whose content the diff does not show.

    That is a version in between, a file that was removed again or is ignored, or a change that the
    real folder already had when the copy was made.
    """
    shown = {change.path: change for change in diff}
    committed, result = set[str](), []
    for commit in commits:
        hidden = []
        for change in commit.changes:
            same = shown.get(change.path)
            ends_alike = same and _is_committed_as(same.after, change.after, objects)
            starts_alike = same and _is_committed_as(same.before, change.before, objects)
            if not (ends_alike and (starts_alike or change.path in committed)):
                hidden.append(change)
            committed.add(change.path)
        result.append(hidden)
    return result


@contextlib.contextmanager
def _unpacked(real: Repository, snapshot: Listing, objects: Objects) -> Iterator[Path]:
    with real.scratch(objects.folder.parent) as scratch:
        for path, (mode, content, _) in snapshot.items():
            if stat.S_ISREG(mode) and (match := _REFS_AND_OBJECTS.fullmatch(path)):
                target = scratch / match[1]
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                target.hardlink_to(objects.path(content))
        if git.run(scratch, "rev-parse", "--git-dir", env={"GIT_DIR": "."}).returncode:
            # HEAD is damaged, and git would look for a repository further up.
            (scratch / "HEAD").unlink()
            (scratch / "HEAD").write_text("ref: refs/heads/none\n")
        yield scratch


def _excluding(repository: Path, commits: Iterable[str | None]) -> bytes:
    """Return the input that excludes these commits, or those of them that the repository has."""
    asked = "".join(f"{commit}\n" for commit in commits if commit).encode()
    found = git.output(repository, "cat-file", "--batch-check=%(objectname)", data=asked)
    return b"".join(b"^%s\n" % line for line in found.splitlines() if b" " not in line)


def _describe(repository: Path, revisions: bytes, objects: Objects) -> Iterator[Commit]:
    fields = "--format=%H%n%P%n%an <%ae>%n%B"
    log = git.output(repository, "log", "-z", "--reverse", fields, "--stdin", data=revisions)
    for record in log.decode(errors="backslashreplace").split("\0")[:-1]:
        commit, parents, author, message = record.split("\n", 3)
        compared = (parents.split()[0], commit) if parents else ("--root", commit)
        options = ("-r", "-z", "--no-renames", "--no-commit-id")
        raw = git.output(repository, "diff-tree", *options, *compared).split(b"\0")[:-1]
        rows = [header.decode().lstrip(":").split()[:4] for header in raw[::2]]
        sides = [(int(row[n], 8), row[n + 2]) for row in rows for n in (0, 1)]
        entries = _entries(repository, sides, objects)
        paths = map(os.fsdecode, raw[1::2])
        changes = list(map(Change, paths, entries[::2], entries[1::2]))
        yield Commit(commit, parents.split(), author, message, changes)


def _entries(
    repository: Path, sides: Sequence[tuple[int, str]], objects: Objects
) -> list[Entry | None]:
    """Convert git's modes and object ids to entries, and store their contents."""
    blobs = list({blob for mode, blob in sides if mode not in (0, _SUBMODULE)})
    asked = "".join(f"{blob}\n" for blob in blobs).encode()
    sizes = git.output(repository, "cat-file", "--batch-check=%(objectsize)", data=asked).split()
    if not all(map(bytes.isdigit, sizes)) or sum(map(int, sizes)) > MAX_BYTES:
        raise _too_much()
    stream = io.BytesIO(git.output(repository, "cat-file", "--batch=%(objectsize)", data=asked))
    digests = {
        blob: objects.add_bytes(stream.read(int(stream.readline()) + 1)[:-1]) for blob in blobs
    }

    def entry(mode: int, blob: str) -> Entry:
        if mode == _SUBMODULE:
            return Entry(mode, objects.add_bytes(f"Subproject commit {blob}\n".encode()))
        return Entry(mode, digests[blob])

    return [entry(mode, blob) if mode else None for mode, blob in sides]


def _is_committed_as(entry: Entry | None, committed: Entry | None, objects: Objects) -> bool:
    """Whether a commit holds this file. Git may have turned its CRLF line endings into LF."""
    if (entry := _as_git_sees(entry)) == committed:
        return True
    if not (entry and committed and entry.is_file and entry.mode == committed.mode):
        return False
    if objects.path(entry.content).stat().st_size > MAX_TEXT_BYTES:
        return False
    return objects.read(entry.content).replace(b"\r\n", b"\n") == objects.read(committed.content)


def _as_git_sees(entry: Entry | None) -> Entry | None:
    if entry is None or entry.is_folder:
        return None
    permissions = 0 if entry.is_link else 0o755 if entry.mode & stat.S_IXUSR else 0o644
    return Entry(stat.S_IFMT(entry.mode) | permissions, entry.content)


def _too_much() -> ToolError:
    return ToolError(
        f"The new commits are over the limit of {MAX_COMMITS} commits or {MAX_BYTES // 2**20} MB. "
        "Squash or drop some of them."
    )
