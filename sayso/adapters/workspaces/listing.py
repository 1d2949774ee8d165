"""Scans a folder into a listing, stores the contents of its files, and compares listings.

A listing has every file, link and folder, with its permissions. Links are never followed. A file is
read again only if its size, times or inode differ from the previous listing.
"""

import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sayso.adapters.workspaces.objects import Objects
from sayso.runtime.core import folders
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text

MAX_FILES, MAX_DEPTH = 300_000, 100
NOT_KEPT = "?"  # Begins the `content` of a file that was too large or could not be read.
SPARE_BYTES = 256 * 2**20  # A snapshot must leave this much of the disk free.


class Entry(NamedTuple):
    """The state of one path."""

    mode: int  # The type and the permissions, as in `st_mode`.
    content: str = ""  # The digest of a file's bytes or of a link's target.

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def is_restorable(self) -> bool:
        """False for a pipe, a socket or a device, and for a file whose content was not kept."""
        return self.is_folder or self.content[:1] not in ("", NOT_KEPT)


class Change(NamedTuple):
    """How one path changed. None means that the path does not exist."""

    path: str
    before: Entry | None
    after: Entry | None

    @property
    def is_of_folder(self) -> bool:
        """Whether the change involves no file or link."""
        return all(entry is None or entry.is_folder for entry in (self.before, self.after))

    def inverse(self) -> "Change":
        return Change(self.path, self.after, self.before)


# Maps each path to its mode, its content and a stamp of its metadata. A stamp of 0 matches nothing.
# The rows are plain sequences, because a listing is loaded for every snapshot.
Row = tuple[int, str, int]
Listing = dict[str, Row]
Found = Iterable[tuple[str, os.stat_result]]


@dataclass(frozen=True, slots=True)
class Scan:
    listing: Listing
    problem: str | None = None  # Why some files were not kept, if the scan was a lenient one.


def walk(
    root: Path, skip: Callable[[str], bool], problems: list[Text] | None = None
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield every path below `root`, apart from those to skip and everything in them.

    Raises `Conflict` at a folder that is unreadable or too deep. With a list for `problems`, the
    walk is lenient: it makes a folder readable if it can, and otherwise notes why and goes on.
    """

    def give_up(problem: Text) -> None:
        if problems is None:
            raise Conflict(problem) from None
        problems.append(problem)

    pending: list[folders.Parts] = [()]
    while pending:
        parts = pending.pop()
        prefix = "/".join((*parts, ""))
        if len(parts) > MAX_DEPTH:
            give_up(Text("{path} has too many levels of folders.", path=shown(parts[0])))
            continue
        try:
            with (
                folders.ignore_missing(),
                folders.open_folder(root, parts) as folder,
                os.scandir(folder) as entries,
            ):
                for entry in entries:
                    if skip(path := prefix + entry.name):
                        continue
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    if stat.S_ISDIR(status.st_mode):
                        pending.append((*parts, entry.name))
                    yield path, status
        except PermissionError:
            if problems is not None and folders.allow_owner(root, parts, stat.S_IRWXU):
                pending.append(parts)
            else:
                give_up(_unreadable(prefix or "./"))


def look_up(root: Path, paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield those of the paths that exist, and are not reached through a link."""
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        by_folder.setdefault(path.rpartition("/")[0], []).append(path)
    for parent, inside in by_folder.items():
        parts = folders.parts_of(parent) if parent else ()
        try:
            with folders.ignore_missing(), folders.open_folder(root, parts) as folder:
                for path in inside:
                    try:
                        yield path, os.lstat(path.rpartition("/")[2], dir_fd=folder)
                    except FileNotFoundError:
                        continue
        except PermissionError:
            raise Conflict(_unreadable(f"{parent}/")) from None


def scan(
    root: Path,
    found: Found,
    previous: Listing,
    objects: Objects,
    *,
    max_bytes: int,
    lenient: bool = False,
) -> Scan:
    """List the paths that `walk` or `look_up` found, and store the contents that are new.

    Raises `Conflict` if the folder is too large or has an unreadable file. A `lenient` scan lists
    such files without their contents instead, so that undo can still delete them.
    """
    started, listing, unread = time.time_ns(), Listing(), list[tuple[str, os.stat_result]]()
    sizes, total, problem = dict[str, int](), 0, None
    for path, status in found:
        total += (size := status.st_size)
        sizes[path] = size
        if (total > max_bytes or len(sizes) > MAX_FILES) and not lenient:
            raise Conflict(_too_large(sizes, max_bytes))
        if (row := previous.get(path)) and row[2] == _stamp(status):
            listing[path] = row
        else:
            unread.append((path, status))
    if total > max_bytes or len(sizes) > MAX_FILES:
        problem = _too_large(sizes, max_bytes)
    needed = sum(status.st_size for _, status in unread)
    if needed > 2**20 and not problem and needed + SPARE_BYTES > _free_bytes(objects):
        problem = Text("The disk of Sayso's data folder is too full.")
        if not lenient:
            raise Conflict(problem)

    budget = SPARE_BYTES // 4 if problem else needed
    for path, status in sorted(unread, key=lambda pair: pair[1].st_size):
        budget -= status.st_size
        try:
            with folders.ignore_missing():
                listing[path] = _read(root, path, status, objects, started, keep=budget >= 0)
        except PermissionError:
            if not lenient:
                raise Conflict(_unreadable(path)) from None
            problem = problem or _unreadable(path)
            listing[path] = _read(root, path, status, objects, started, keep=False)
    return Scan(listing, problem)


def present(root: Path, changes: Iterable[Change], objects: Objects) -> dict[str, Entry]:
    """Read the present state of the changed paths, and of the folders that they are in."""
    changes = list(changes)
    unkept = {c.before.content for c in changes if c.before and not c.before.is_restorable}
    entries = {}
    for path, status in look_up(root, with_parents(change.path for change in changes)):
        try:
            with folders.ignore_missing():
                keep = _placeholder(status) not in unkept
                entries[path] = Entry(*_read(root, path, status, objects, 0, keep=keep)[:2])
        except PermissionError:
            raise Conflict(_unreadable(path)) from None
    return entries


def compare(before: Listing, after: Listing) -> list[Change]:
    paths = [path for path, row in after.items() if before.get(path) is not row]
    paths += before.keys() - after.keys()
    changes = (Change(path, entry_in(before, path), entry_in(after, path)) for path in paths)
    return sorted(change for change in changes if change.before != change.after)


def combine(earlier: Iterable[Change], later: Iterable[Change]) -> list[Change]:
    """Join two lists of changes. A path occurs twice if someone else changed it in between."""
    by_path: dict[str, list[Change]] = {}
    for change in (*earlier, *later):
        chain = by_path.setdefault(change.path, [])
        if chain and chain[-1].after == change.before:
            change = change._replace(before=chain.pop().before)
        if change.before != change.after:
            chain.append(change)
    return [change for path in sorted(by_path) for change in by_path[path]]


def updated(listing: Listing, changes: Iterable[Change]) -> Listing:
    """Return the listing with these changes made."""
    listing = dict(listing)
    for path, _, after in changes:
        if after:
            listing[path] = (after.mode, after.content, 0)
        else:
            listing.pop(path, None)
    return listing


def entry_in(listing: Listing, path: str) -> Entry | None:
    row = listing.get(path)
    return Entry(row[0], row[1]) if row else None


def parents(path: str) -> Iterator[str]:
    """Yield the folders that a path is in, from the innermost outward."""
    while path := path.rpartition("/")[0]:
        yield path


def with_parents(paths: Iterable[str]) -> set[str]:
    found = set(paths)
    return found.union(*map(parents, {path.rpartition("/")[0] + "/" for path in found}))


def shown(path: str) -> str:
    """Return a path as one line of valid text, with any odd characters spelled out."""
    text = os.fsencode(path).replace(b"\\", b"\\\\").decode(errors="backslashreplace")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _read(
    root: Path, path: str, status: os.stat_result, objects: Objects, now: int, *, keep: bool
) -> Row:
    parts, mode = folders.parts_of(path), status.st_mode
    # A file that has only just changed can change again within the same tick of its clock.
    tick = 20_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
    stamp = _stamp(status) if status.st_ctime_ns + tick < now else 0
    if stat.S_ISLNK(mode):
        with folders.open_folder(root, parts[:-1]) as folder:
            target = os.fsencode(os.readlink(parts[-1], dir_fd=folder))
        return stat.S_IFLNK | 0o777, objects.add_bytes(target), stamp
    if not stat.S_ISREG(mode):
        return mode, "", stamp
    if not keep:
        return mode, _placeholder(status), 0
    with folders.open_file(root, parts) as file:
        return mode, objects.add_file(file), stamp


def _stamp(status: os.stat_result) -> int:
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def _placeholder(status: os.stat_result) -> str:
    return f"{NOT_KEPT}{status.st_size}-{status.st_mtime_ns}"


def _free_bytes(objects: Objects) -> int:
    return shutil.disk_usage(objects.folder.parent).free


def _unreadable(path: str) -> Text:
    return Text("Sayso has no permission to read {path}.", path=shown(path))


def _too_large(sizes: Mapping[str, int], max_bytes: int) -> Text:
    by_count, shares = len(sizes) > MAX_FILES, Counter[str]()
    for path, size in sizes.items():
        shares[path.partition("/")[0]] += 1 if by_count else size
    largest = shown(shares.most_common(1)[0][0])
    if by_count:
        return Text(
            "It is too large, with over {limit} files. The most are in {path}.",
            limit=f"{MAX_FILES:,}",
            path=largest,
        )
    return Text(
        "It is too large: the limit is {limit} MB. The largest part is {path}.",
        limit=f"{max_bytes // 2**20:,}",
        path=largest,
    )
