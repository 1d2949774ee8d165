"""The skills in a folder, as they are now.

Nothing watches the folder. Each use lists it, and reads only the files that have changed.
"""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from sayso.adapters.skills.skill import Broken, Skill, read
from sayso.runtime.tools.box import Condition

log = logging.getLogger(__name__)

MAX_DEPTH, MAX_FOLDERS = 4, 2000


class Shelf:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._read: dict[tuple[str, int, int, int], Skill | str] = {}  # By a file and its stamp.
        self._problems: dict[str, str] = {}

    def skills(self) -> dict[str, Skill]:
        """Those that work, by their names in lower case, in order."""
        skills: dict[str, Skill] = {}
        problems: dict[str, str] = {}
        known, self._read = self._read, {}
        for entry in self._files(problems):
            try:
                status = entry.stat()
                stamp = (entry.path, status.st_ino, status.st_ctime_ns, status.st_size)
                found = self._read[stamp] = known.get(stamp) or _opened(Path(entry.path))
            except OSError as error:
                found = f"it cannot be read: {error.strerror}"
            if isinstance(found, Skill):
                if (first := skills.setdefault(found.name.lower(), found)) is found:
                    continue
                found = f"its name, {found.name}, is taken by {first.file}"
            folder = Path(entry.path).parent.relative_to(self._root)
            problems[str(folder)] = f"{entry.path}, {found}."
        for name, problem in problems.items():
            if self._problems.get(name) != problem:
                log.warning("Skills: %s", problem)
        self._problems = problems
        return dict(sorted(skills.items()))

    def conditions(self) -> list[Condition]:
        working = [Condition("skill", s.name, s.description) for s in self.skills().values()]
        broken = [Condition("skill", name, problem=why) for name, why in self._problems.items()]
        return broken + working

    def _files(self, problems: dict[str, str]) -> Iterator[os.DirEntry[str]]:
        """Each `SKILL.md`, the least deep first. What is beside it and below belongs to it."""
        folders = [(str(self._root), 0)]
        for number, (folder, depth) in enumerate(folders):  # It grows as folders are found.
            if number > MAX_FOLDERS:
                problems["skills_dir"] = f"{self._root} has over {MAX_FOLDERS:,} folders."
                return
            try:
                with os.scandir(folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
                file = next((e for e in entries if e.name.lower() == "skill.md"), None)
                if file and depth:
                    yield file
                    continue
                if file:
                    problems["skills_dir"] = f"{file.path} must be in a folder of its own."
                if depth < MAX_DEPTH:
                    folders += [
                        (e.path, depth + 1) for e in entries if is_kept(e.name) and e.is_dir()
                    ]
            except OSError as error:
                name = Path(folder).name if depth else "skills_dir"
                problems[name] = f"{folder}: {error.strerror}."


def is_kept(name: str) -> bool:
    return not name.startswith(".") and name not in ("node_modules", "__pycache__", "__MACOSX")


def _opened(file: Path) -> Skill | str:
    try:
        return read(file)[0] if file.is_file() else "it is not a regular file"
    except Broken as error:
        return str(error)
