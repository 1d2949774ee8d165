"""`load_skill`, and the list of skills in the system message."""

import asyncio
import itertools
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import Field

from sayso.adapters.skills.loader import SkillLoader, is_kept
from sayso.adapters.skills.skill import Broken, Skill, read, text_in
from sayso.adapters.tools.pagination import page
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

LISTED_BYTES = 4000  # For names and descriptions in the system message.
MIN_DESCRIPTION_BYTES = 20  # A shorter piece of one says nothing.
MAX_FOUND, MAX_FILES = 10, 200


class Wanted(Arguments):
    name: str = Field(max_length=500)
    file: str | None = Field(None, description="One of its bundled files")
    offset: int = Field(0, ge=0)


class LoadSkill(TypedTool[Wanted]):
    outside = False  # The operator put them there.

    def __init__(
        self, shelf: SkillLoader, locate: Callable[[str, Path, ToolContext], Path]
    ) -> None:
        """`locate` takes a skill's name and folder, and says where commands find that folder."""
        super().__init__("load_skill", "Read a skill's instructions.", Wanted, read_only=True)
        self._shelf, self._locate = shelf, locate

    def folders(self) -> dict[str, Path]:
        """Each skill's folder, by name. Commands may read these, and nothing else of skills_dir."""
        return {skill.name: skill.file.parent for skill in self._shelf.skills().values()}

    def briefing(self, context: ToolContext) -> str:
        if not (skills := self._startable(context)):
            return ""
        heading = "Skills. When one fits the task, first read it with load_skill."
        if len((listed := _list(skills)).encode()) <= LISTED_BYTES:
            return f"{heading}\n{listed}"
        return (
            f"{heading} Give it keywords as the name to see whole descriptions.\n{_brief(skills)}"
        )

    def _startable(self, context: ToolContext) -> list[Skill]:
        return [skill for skill in self._shelf.skills().values() if _may_start(skill, context)]

    def inspect(self, arguments: Wanted, context: ToolContext) -> CallInfo:
        """Rules see the skill's own name, however it was typed."""
        skill = self._shelf.skills().get(arguments.name.strip().lower())
        return CallInfo(arguments.model_dump() | ({"name": skill.name} if skill else {}))

    async def call(self, arguments: Wanted, context: ToolContext) -> str:
        skills = self._shelf.skills()
        if (skill := skills.get(arguments.name.strip().lower())) is None:
            return _search(self._startable(context), arguments.name)
        place = self._locate(skill.name, skill.file.parent, context)
        try:
            if arguments.file:
                file = arguments.file.removeprefix(f"{place}/")
                owner, path = await asyncio.to_thread(_bundled, skill, file, skills.values())
                if path == owner.file.resolve():
                    _check_start(owner, context)
                text = await asyncio.to_thread(text_in, path)
            else:
                _check_start(skill, context)
                text = await asyncio.to_thread(_instructions, skill, str(place))
        except (Broken, OSError, ValueError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ToolError(f"{arguments.file or skill.name} cannot be read: {cause}.") from None
        return page(context.mask(text), arguments.offset)


def _may_start(skill: Skill, context: ToolContext) -> bool:
    """A person starts a manual skill by writing `/NAME`, `NAME skill` or `skill NAME`."""
    if not skill.manual:
        return True
    name = rf"[`\"']?{re.escape(skill.name)}[`\"']?"
    asked = rf"(?<![\w/.-])(?:[/!$]{name}|{name} skill|skill:? {name})(?![\w/-])"
    return re.search(asked, context.typed, re.IGNORECASE) is not None


def _check_start(skill: Skill, context: ToolContext) -> None:
    if not _may_start(skill, context):
        raise ToolError(f'Only a person can start it, by writing "use the {skill.name} skill".')


def _list(skills: Collection[Skill]) -> str:
    return "\n".join(f"- {skill.name}: {skill.description}" for skill in skills)


def _brief(skills: Collection[Skill]) -> str:
    """The start of each description, or else as many names as fit."""
    names = ", ".join(skill.name for skill in skills)
    share = (LISTED_BYTES - len(names.encode())) // len(skills) - len("- \n…".encode())
    if share >= MIN_DESCRIPTION_BYTES:
        return "\n".join(f"- {s.name}: {_cut(s.description, share)}" for s in skills)
    return _cut(names, LISTED_BYTES)


def _cut(text: str, size: int) -> str:
    start = text.encode()[:size].decode(errors="ignore")
    return text if start == text else f"{start.rpartition(' ')[0] or start}…"


def _search(skills: Collection[Skill], query: str) -> str:
    words = {word.removesuffix("s") for word in re.findall(r"[^\W_]{2,}", query.lower())}
    scores = {
        skill: sum(3 * (w in skill.name.lower()) + (w in skill.description.lower()) for w in words)
        for skill in skills
    }
    likely = sorted(filter(scores.__getitem__, skills), key=scores.__getitem__, reverse=True)
    if not likely:
        raise ToolError(f"No working skill is called {query!r}, or has those words.")
    return f"No skill has that name. These may fit; load one:\n{_list(likely[:MAX_FOUND])}"


def _instructions(skill: Skill, place: str) -> str:
    folder, text = skill.file.parent, read(skill.file)[1]
    files = []
    for parent, folders, names in itertools.islice(os.walk(folder), MAX_FILES):
        folders[:] = sorted(filter(is_kept, folders))
        files += [Path(parent, name) for name in sorted(filter(is_kept, names))]
    others = [str(file.relative_to(folder)) for file in files if file != skill.file]
    if not others:
        return text or skill.description
    return (
        f"[Paths in this skill are relative to {place}, where shell can run its scripts. "
        f"load_skill reads its files: {_cut(', '.join(others), 1500)}]\n\n{text}"
    )


def _bundled(skill: Skill, name: str, skills: Collection[Skill]) -> tuple[Skill, Path]:
    """A file of this skill, or of another that it links to, and the skill that holds it."""
    written = skill.file.parent / name
    # A skill's folder may be a link, beside which the other skills do not lie.
    for file in (written.resolve(), Path(os.path.normpath(written)).resolve()):
        for owner in (skill, *skills) if file.is_file() else ():
            if file.is_relative_to(owner.file.parent.resolve()):
                return owner, file
    raise ToolError(f"The skill {skill.name} has no file {name!r}.")
