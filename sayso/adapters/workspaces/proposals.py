"""Stores the changes that an apply or an undo would make, and later carries out exactly those.

A proposal is stored before anyone is asked, so nothing that happens to the copy afterwards can
change what an approval applies.
"""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sayso.adapters.tools.confinement import Protected
from sayso.adapters.workspaces import commits, listing, merge, patch, snapshots
from sayso.adapters.workspaces.copies import PrivateCopy
from sayso.adapters.workspaces.listing import Change
from sayso.adapters.workspaces.repository import Repository
from sayso.adapters.workspaces.store import Record, SnapshotStore, is_incidental, parse_changes
from sayso.runtime.core.errors import Conflict, Forbidden
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Proposal, fix_surrogates, new_id
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.snapshots import Author
from sayso.runtime.ports.tool import ToolContext, ToolError

MAX_FILES = 5000
PROPOSALS_KEPT = 50
MAX_NAMED = 10


class MergeConflict(Conflict):
    """Someone else's later changes are in the way, so nothing was written."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = names(paths)
        why = Text("Nothing was changed, as someone has since changed {paths}.", paths=self.paths)
        super().__init__(why)


class _NewBranch(NamedTuple):
    ref: str
    commit: str
    pack: str  # The digest of the pack with its objects.


@dataclass(slots=True)
class _Stored:
    """A proposal's changes to the work area, to the real folder, and to the copy's base."""

    area: Sequence[Change] = ()
    real: Sequence[Change] = ()
    base: Sequence[Change] = ()
    branch: _NewBranch | None = None
    diff: str | None = None  # The digest of the text that the card shows.
    nonce: str = field(default_factory=new_id)

    @classmethod
    def load(cls, store: SnapshotStore, proposal: Proposal) -> "_Stored":
        if proposal.id not in store.state.proposals:
            raise Conflict("Nothing was changed, as these changes are no longer stored.")
        area, real, base, branch, diff = store.get(proposal.id)[:5]
        changes = (parse_changes(area), parse_changes(real), parse_changes(base))
        return cls(*changes, branch and _NewBranch(*branch), diff)

    def save(self, store: SnapshotStore) -> str:
        saved = store.put([self.area, self.real, self.base, self.branch, self.diff, self.nonce])
        store.state.proposals = [*store.state.proposals[1 - PROPOSALS_KEPT :], saved]
        store.save()
        return saved


def to_apply(copy: PrivateCopy, context: ToolContext) -> Proposal:
    """Propose to apply a copy's work to its real folder, as that is now."""
    store = copy.store
    copy.snapshot()
    work = copy.work()
    if (count := len(_files(work.changes))) > MAX_FILES:
        raise ToolError(
            f"{count:,} files have changed, and the limit is {MAX_FILES:,}. If some of them are "
            "generated, delete them or add them to .gitignore."
        )
    _check_writable(copy.real, work.changes, copy.protected)
    with SnapshotStore.open(copy.area.real_snapshots):
        real = _plan(copy.real, work.changes, store)
        repository = Repository.at(copy.real)
    latest = store.listing(store.state.latest)
    branch = repository and commits.new_branch(repository, latest, store.objects, copy.state.head)
    if not (_files(real) or branch):
        ignored = " Ignored files and attachments are never applied." if work.left_behind else ""
        raise ToolError(f"There is nothing to apply: the real folder has no differences.{ignored}")

    parts = [_whole_patch(real, store, context)]
    stored = _Stored(real=real, base=work.changes)
    paths, unshown = [change.path for change in _files(real)], 0
    new_commits = branch.commits if branch else ()
    beyond_diff = commits.beyond_diff(new_commits, work.changes, store.objects)
    for commit, hidden in zip(new_commits, beyond_diff, strict=True):
        parts.append(_describe(commit, _whole_patch(hidden, store, context)))
        paths += [change.path for change in commit.changes]
        unshown += len(hidden)
    if branch:
        pack = store.objects.add_bytes(branch.pack)
        stored.branch = _NewBranch(branch.ref, branch.commits[-1].id, pack)
    if len(diff := context.mask("\n\n".join(filter(None, parts)))) > 2 * patch.MAX_CHARACTERS:
        raise ToolError("The commits are too long for a person to review. Squash them.")
    stored.diff = store.objects.add_bytes(diff.encode())
    return Proposal(
        stored.save(store),
        tuple(map(fix_surrogates, dict.fromkeys(paths))),
        is_real=True,
        files=len(_files(real)),
        left_behind=work.left_behind,
        branch=branch.ref.removeprefix("refs/heads/") if branch else None,
        commits=tuple(context.mask(commit.subject)[:100] for commit in new_commits),
        only_in_commits=unshown,
    )


def to_undo(
    store: SnapshotStore, area: WorkArea, protected: Protected, context: ToolContext
) -> Proposal:
    """Propose to take back what the conversation's last run changed."""
    record = last_record(store, area)
    if context.person.id != record.author.person_id and context.person.role != "admin":
        raise Forbidden("Only the person who asked for those changes, or an admin, can undo them.")
    in_area, in_real, in_base = (
        [change.inverse() for change in reversed(store.changes(record.lists.get(target)))]
        for target in ("area", "real", "base")
    )
    stored = _Stored(area=in_area, base=in_base)
    changes = _plan_in_area(area, in_area, store)
    if in_real and area.named:
        _check_writable(area.named.path, in_real, protected)
        with SnapshotStore.open(area.real_snapshots):
            stored.real = _plan(area.named.path, in_real, store)
        stored.diff = store.objects.add_bytes(_whole_patch(stored.real, store, context).encode())
    if not (changes or stored.real):
        raise Conflict("There is nothing to undo: the files are already as they were.")
    paths = tuple(fix_surrogates(change.path) for change in _files(stored.real))
    return Proposal(stored.save(store), paths, files=len(paths), is_real=bool(stored.real))


def last_record(store: SnapshotStore, area: WorkArea) -> Record:
    if (record := store.last_record(area.conversation)) is None:
        raise Conflict("There is nothing to undo: no run has changed a file here.")
    if record.problem:
        raise Conflict(Text("The last run had no checkpoint. {why}", why=record.problem))
    return record


def diff_of(store: SnapshotStore, proposal: Proposal) -> str | None:
    digest = _Stored.load(store, proposal).diff
    return store.objects.read(digest).decode() if digest else None


def carry_out(
    store: SnapshotStore, area: WorkArea, protected: Protected, proposal: Proposal, author: Author
) -> None:
    """Make a proposal's changes. After a crash, call this again: it repeats nothing."""
    stored = _Stored.load(store, proposal)
    real_key, area_key = f"{proposal.id}/real", f"{proposal.id}/area"
    is_done = area_key in store.state.written
    in_area = [] if is_done else _plan_in_area(area, stored.area, store)
    if proposal.is_real and area.named and real_key not in store.state.written:
        _check_writable(area.named.path, stored.real, protected)
        with SnapshotStore.open(area.real_snapshots) as real_store:
            _write_real(store, real_store, area.named.path, stored, real_key, author)
    if in_area:
        with store.writing(area.path, in_area, store, area_key):
            latest = store.listing(store.state.latest)
            store.state.latest = store.put(listing.updated(latest, in_area))
            store.record(author, "area", in_area)
            if not proposal.is_real:
                _move_base(store, stored.base, author)


def names(paths: Sequence[str]) -> str:
    more = ", …" if len(paths) > MAX_NAMED else ""
    return ", ".join(map(listing.shown, paths[:MAX_NAMED])) + more


def _write_real(
    store: SnapshotStore,
    real_store: SnapshotStore,
    real: Path,
    stored: _Stored,
    key: str,
    author: Author,
) -> None:
    changes, branch = _plan(real, stored.real, store), stored.branch
    repository = Repository.at(real) if branch else None
    if branch and repository is None:
        raise Conflict("Nothing was changed, as the real folder is no longer a git repository.")
    if branch and repository and repository.has_branch(branch.ref, branch.commit):
        branch = None  # Another proposal with the same commits was approved first.
    with real_store.writing(real, changes, store, key, branch and (branch.ref, branch.commit)):
        if branch and repository and store.state.copy:
            pack = store.objects.read(branch.pack)
            repository.add_branch(branch.ref, branch.commit, pack, store.folder)
            store.state.copy.delivered.append(branch.commit)
        store.record(author, "real", changes)
        _move_base(store, stored.base, author)


def _move_base(store: SnapshotStore, changes: Iterable[Change], author: Author) -> None:
    """Change the copy's base, except where it has been updated since the proposal was made."""
    if (copy := store.state.copy) is None:
        return
    base, made = store.listing(copy.base), []
    now: dict[str, listing.Entry | None] = {}
    for change in changes:
        present = now.get(change.path, listing.entry_in(base, change.path))
        if (present and present.content) == (change.before and change.before.content):
            now[change.path] = change.after
            made.append(change)
    copy.base = store.put(listing.updated(base, made))
    store.record(author, "base", made)


def _plan(
    root: Path,
    changes: Sequence[Change],
    store: SnapshotStore,
    optional: Callable[[str], bool] = lambda path: False,
) -> list[Change]:
    plan = merge.plan(root, changes, store.objects, optional=optional)
    if plan.conflicts:
        raise MergeConflict(plan.conflicts)
    return plan.changes


def _plan_in_area(area: WorkArea, changes: Sequence[Change], store: SnapshotStore) -> list[Change]:
    """Plan an undo, which leaves alone any cache that has changed since.

    If the repository has moved on, it is left whole, and only files go back.
    """
    try:
        return _plan(area.path, changes, store, is_incidental)
    except MergeConflict:
        files = [change for change in changes if change.path.partition("/")[0] != ".git"]
        if not files:
            raise
        return _plan(area.path, files, store, is_incidental)


def _check_writable(real: Path, changes: Iterable[Change], protected: Protected) -> None:
    own = snapshots.relative_to(real, [*protected.private, *protected.read_only])
    own = {path.casefold() for path in own}
    above = listing.with_parents(own)
    for change in _files(changes):
        path = change.path.casefold()
        if "." in own or path in above or not own.isdisjoint(listing.parents(path)):
            raise ToolError(
                f"{listing.shown(change.path)} is one of Sayso's own files in the real folder, so "
                "no tool may change it. Take that change back."
            )


def _whole_patch(changes: Sequence[Change], store: SnapshotStore, context: ToolContext) -> str:
    rendered = patch.render(changes, store.objects, context.mask)
    if rendered.left_out:
        raise ToolError(
            f"The diff is too long for a person to review, because of {names(rendered.left_out)}. "
            "Apply less at a time, or add generated files to .gitignore."
        )
    return rendered.text


def _describe(commit: commits.Commit, hidden_patch: str) -> str:
    parents = " ".join(parent[:7] for parent in commit.parents) or "nothing"
    lines = [f"commit {commit.id} (on top of {parents})", f"Author: {commit.author}", ""]
    lines.append(textwrap.indent(commit.message.strip(), "    ", lambda _: True))
    if hidden_patch:
        lines += ["", "[This commit also holds the following, which is not in the diff above.]"]
        lines.append(hidden_patch)
    return "\n".join(lines)


def _files(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if not change.is_of_folder]
