"""Finds the skills in a folder, and notices when they change.

There is no file watcher. Each use makes one `stat` call per known file and folder, and reads only
the files that have changed.
"""

import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from sayso.adapters.skills.skill import InvalidSkill, Skill, read
from sayso.runtime.tools.toolbox import SourceStatus

log = logging.getLogger(__name__)

MAX_DEPTH, MAX_FOLDERS = 4, 2000
# File times are coarse, so a file this new may change again without a new stamp.
SETTLE_SECONDS = 2

# The inode, size and ctime of a path, or None if the path does not exist.
Stamp = tuple[int, int, float] | None


class SkillLoader:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._skills: dict[str, Skill] = {}
        self._problems: dict[str, str] = {}
        # The result of parsing each file: the skill, or the reason why it is broken.
        self._parsed: dict[tuple[str, Stamp], Skill | str] = {}
        self._stamps: dict[str, Stamp] = {}
        self._settled = False

    def skills(self) -> dict[str, Skill]:
        """Return the working skills, keyed and sorted by their lower-case names."""
        if not self._settled or any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            self._scan()
        return self._skills

    def conditions(self) -> list[SourceStatus]:
        working = [SourceStatus("skill", s.name, s.description) for s in self.skills().values()]
        broken = [SourceStatus("skill", name, problem=why) for name, why in self._problems.items()]
        return broken + working

    def _scan(self) -> None:
        skills: dict[str, Skill] = {}
        problems: dict[str, str] = {}
        known, self._parsed, self._stamps, now = self._parsed, {}, {}, time.time()
        for file in self._files(problems):
            stamp = self._stamps[file] = _stamp(file)
            found = self._parsed[file, stamp] = known.get((file, stamp)) or _try_read(Path(file))
            if isinstance(found, Skill):
                if (first := skills.setdefault(found.name.lower(), found)) is found:
                    continue
                found = f"its name, {found.name}, is taken by {first.file}"
            problems[str(Path(file).parent.relative_to(self._root))] = f"{file}, {found}."
        for name, problem in problems.items():
            if self._problems.get(name) != problem:
                log.warning("Skills: %s", problem)
        self._skills, self._problems = dict(sorted(skills.items())), problems
        self._settled = all(abs(now - s[2]) > SETTLE_SECONDS for s in self._stamps.values() if s)

    def _files(self, problems: dict[str, str]) -> Iterator[str]:
        """Yield each `SKILL.md`, breadth first. The folders below a skill are not searched."""
        folders = [(str(self._root), 0)]
        # The list grows as subfolders are found.
        for number, (folder, depth) in enumerate(folders):
            if number > MAX_FOLDERS:
                problems["skills_dir"] = f"{self._root} has over {MAX_FOLDERS:,} folders."
                return
            self._stamps[folder] = _stamp(folder)
            try:
                with os.scandir(folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                name = Path(folder).name if depth else "skills_dir"
                problems[name] = f"{folder}: {error.strerror}."
                continue
            file = next((e.path for e in entries if e.name.lower() == "skill.md"), None)
            if file and depth:
                del self._stamps[folder]  # The file's own stamp is enough to detect changes.
                yield file
                continue
            if file:
                problems["skills_dir"] = f"{file} must be in a folder of its own."
            if depth < MAX_DEPTH:
                folders += [
                    (entry.path, depth + 1) for entry in entries if _may_contain_skills(entry)
                ]


def is_included(name: str) -> bool:
    return not name.startswith(".") and name not in ("node_modules", "__pycache__", "__MACOSX")


def _may_contain_skills(entry: os.DirEntry[str]) -> bool:
    """Whether to search this entry. A broken link counts, so that it is reported."""
    try:
        return is_included(entry.name) and not entry.is_file()
    except OSError:
        return True


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116  A `Path` would double the cost.
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime


def _try_read(file: Path) -> Skill | str:
    try:
        return read(file)[0] if file.is_file() else "it is not a regular file"
    except InvalidSkill as error:
        return str(error)
    except OSError as error:
        return f"it cannot be read: {error.strerror}"
