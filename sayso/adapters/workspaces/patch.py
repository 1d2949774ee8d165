"""Renders changes as a unified diff in git's format, with secrets masked and nothing left out."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters import documents
from sayso.adapters.workspaces import git, listing
from sayso.adapters.workspaces.listing import Change, Entry
from sayso.adapters.workspaces.objects import Objects

MAX_CHARACTERS = 2_000_000
MAX_TEXT_BYTES = 20 * 2**20  # A larger text file is not compared.
MAX_COMPARED_BYTES = 100 * 2**20  # The limit for all text files together.
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_NEXT_FILE = re.compile(r"^diff --git \S+/(\d+) .*\n(?:[^@].*\n)*", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Patch:
    text: str
    left_out: Sequence[str]  # The text files whose changes were too long to show.


def render(
    changes: Sequence[Change],
    objects: Objects,
    mask: Callable[[str], str],
    may_show: Callable[[str], bool] = lambda path: True,
) -> Patch:
    """Render the changes to files and links. The content of a file is shown if `may_show` it."""
    files = [_without_folders(change) for change in changes if not change.is_of_folder]
    notes, texts, left_out = dict[int, str](), dict[int, tuple[str, str]](), set[int]()
    budget = MAX_COMPARED_BYTES
    for number, (path, before, after) in enumerate(files):
        sides = [side for side in (before, after) if side]
        if len(sides) == 2 and sides[0].content == sides[1].content:
            continue
        if not all(side.is_restorable for side in sides):
            notes[number] = "[It is a special file, or its content was not kept.]"
        elif not may_show(path):
            notes[number] = "[The guard's rules do not let you read this file.]"
        elif any(_is_binary(objects.path(side.content)) for side in sides):
            old, new = (_size(side, objects) for side in (before, after))
            notes[number] = f"[Binary file: {old:,} bytes before, {new:,} bytes after.]"
            if after and not _is_binary(objects.path(after.content)) and new <= MAX_TEXT_BYTES:
                texts[number], budget = ("", mask(_text(after, objects))), budget - new
        elif (size := sum(_size(side, objects) for side in sides)) > min(budget, MAX_TEXT_BYTES):
            left_out.add(number)
        else:
            budget -= size
            texts[number] = mask(_text(before, objects)), mask(_text(after, objects))

    hunks, parts, room = _compare(texts, objects.folder.parent), [], MAX_CHARACTERS
    for number, change in enumerate(files):
        body = hunks.get(number, "")
        if number in left_out or len(body) > room:
            left_out.add(number)
            body = "[The change is too long to show.]"
        elif number in texts and not body and change.before and change.after:
            body = "[Only the encoding, or a secret in the file, differs.]"
        room -= len(body)
        lines = (*_header(change, has_hunks=body.startswith("@@")), notes.get(number), body)
        parts.append("\n".join(filter(None, lines)).removesuffix("\n"))
    paths = [listing.shown(files[number].path) for number in sorted(left_out)]
    return Patch(mask("\n".join(parts)), paths)


def _without_folders(change: Change) -> Change:
    before, after = (None if e and e.is_folder else e for e in (change.before, change.after))
    return Change(change.path, before, after)


def _header(change: Change, *, has_hunks: bool) -> Iterator[str]:
    path, (_, before, after) = listing.shown(change.path), change
    yield f"diff --git a/{path} b/{path}"
    if before is None and after:
        yield f"new file mode {_mode(after)}"
    elif after is None and before:
        yield f"deleted file mode {_mode(before)}"
    elif before and after and _mode(before) != _mode(after):
        yield f"old mode {_mode(before)}\nnew mode {_mode(after)}"
    if after and after.is_link:
        yield "[A symbolic link. The added line is its target.]"
    if has_hunks:
        yield f"--- a/{path}" if before else "--- /dev/null"
        yield f"+++ b/{path}" if after else "+++ /dev/null"


def _mode(entry: Entry) -> str:
    return "120000" if entry.is_link else f"{entry.mode:o}"


def _size(entry: Entry | None, objects: Objects) -> int:
    return objects.path(entry.content).stat().st_size if entry else 0


def _is_binary(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(8000)
    # Text in UTF-16 has NUL bytes too.
    return b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff"))


def _text(entry: Entry | None, objects: Objects) -> str:
    data = objects.read(entry.content) if entry else b""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return documents.decode(data)
    # A guessed encoding could show other characters than a program would read.
    return data.decode(errors="backslashreplace").replace("\0", "\\x00")


def _compare(texts: dict[int, tuple[str, str]], inside: Path) -> dict[int, str]:
    """Return the hunks for each pair of texts. One git process compares them all."""
    hunks, can_compare = {}, git.is_installed()
    with tempfile.TemporaryDirectory(prefix="git-", dir=inside) as name:
        folder = Path(name)
        for side in "ab":
            (folder / side).mkdir()
        for number, (old, new) in texts.items():
            if all(text.count("\n") == text.count("\r\n") for text in (old, new)):
                old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")
            if old and new and can_compare:
                (folder / "a" / str(number)).write_bytes(old.encode())
                (folder / "b" / str(number)).write_bytes(new.encode())
            elif old != new:
                hunks[number] = _replace_whole(old, new)
        if any((folder / "a").iterdir()):
            words = ("diff", "--no-index", "--text", "--no-renames", "a", "b")
            output = git.checked(git.run(folder, *words, env={"GIT_DIR": os.devnull}), 1)
            pieces = _NEXT_FILE.split(output.decode(errors="replace"))[1:]
            hunks |= dict(zip(map(int, pieces[::2]), pieces[1::2], strict=True))
    return hunks


def _replace_whole(old: str, new: str) -> str:
    removed, added = _LINE.findall(old), _LINE.findall(new)
    ranges = [f"{min(len(lines), 1)},{len(lines)}" for lines in (removed, added)]
    lines = [f"-{line}" for line in removed] + [f"+{line}" for line in added]
    return f"@@ -{ranges[0]} +{ranges[1]} @@\n" + "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
