"""The `load_skill` tool, and the list of skills in the system message."""

import asyncio
import itertools
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import Field

from sayso.adapters.skills.loader import SkillLoader, is_included
from sayso.adapters.skills.skill import InvalidSkill, Skill, read, read_text
from sayso.adapters.tools.pagination import page
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

LISTED_BYTES = 4000  # The space for skill names and descriptions in the system message.
MIN_DESCRIPTION_BYTES = 20  # A description that is cut shorter than this is useless.
MAX_FOUND, MAX_FILES = 10, 200


class SkillArguments(Arguments):
    name: str = Field(max_length=500)
    file: str | None = Field(None, description="One of its bundled files")
    offset: int = Field(0, ge=0)


class LoadSkill(TypedTool[SkillArguments]):
    outside = False  # Skills come from the operator, so they are not outside text.

    def __init__(
        self, loader: SkillLoader, locate: Callable[[str, Path, ToolContext], Path]
    ) -> None:
        """`locate` takes a skill's name and folder, and returns the folder's path in the shell."""
        super().__init__(
            "load_skill", "Read a skill's instructions.", SkillArguments, read_only=True
        )
        self._loader, self._locate = loader, locate

    def folders(self) -> dict[str, Path]:
        """Return each skill's folder, by name. Commands may read no other part of skills_dir."""
        return {skill.name: skill.file.parent for skill in self._loader.skills().values()}

    def briefing(self, context: ToolContext) -> str:
        if not (skills := self._startable(context)):
            return ""
        heading = "Skills. When one fits the task, first read it with load_skill."
        if len((listed := _full_list(skills)).encode()) <= LISTED_BYTES:
            return f"{heading}\n{listed}"
        hint = "Give it keywords as the name to see whole descriptions."
        return f"{heading} {hint}\n{_short_list(skills)}"

    def _startable(self, context: ToolContext) -> list[Skill]:
        return [skill for skill in self._loader.skills().values() if _may_start(skill, context)]

    def inspect(self, arguments: SkillArguments, context: ToolContext) -> CallInfo:
        """Give guard rules the skill's canonical name, however the model spelled it."""
        skill = self._loader.skills().get(arguments.name.strip().lower())
        return CallInfo(arguments.model_dump() | ({"name": skill.name} if skill else {}))

    async def call(self, arguments: SkillArguments, context: ToolContext) -> str:
        skills = self._loader.skills()
        if (skill := skills.get(arguments.name.strip().lower())) is None:
            return _search(self._startable(context), arguments.name)
        location = self._locate(skill.name, skill.file.parent, context)
        try:
            if arguments.file:
                file = arguments.file.removeprefix(f"{location}/")
                owner, path = await asyncio.to_thread(
                    _find_bundled_file, skill, file, skills.values()
                )
                if path == owner.file.resolve():
                    _check_start(owner, context)
                text = await asyncio.to_thread(read_text, path)
            else:
                _check_start(skill, context)
                text = await asyncio.to_thread(_instructions, skill, str(location))
        except (InvalidSkill, OSError, ValueError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ToolError(f"{arguments.file or skill.name} cannot be read: {cause}.") from None
        return page(context.mask(text), arguments.offset)


def _may_start(skill: Skill, context: ToolContext) -> bool:
    """Whether the skill may be loaded in this run.

    A manual skill needs the person to have written `/NAME`, `NAME skill` or `skill NAME`.
    """
    if not skill.manual:
        return True
    name = rf"[`\"']?{re.escape(skill.name)}[`\"']?"
    asked = rf"(?<![\w/.-])(?:[/!$]{name}|{name} skill|skill:? {name})(?![\w/-])"
    return re.search(asked, context.typed, re.IGNORECASE) is not None


def _check_start(skill: Skill, context: ToolContext) -> None:
    if not _may_start(skill, context):
        raise ToolError(f'Only a person can start it, by writing "use the {skill.name} skill".')


def _full_list(skills: Collection[Skill]) -> str:
    return "\n".join(f"- {skill.name}: {skill.description}" for skill in skills)


def _short_list(skills: Collection[Skill]) -> str:
    """List the skills with shortened descriptions or, if those do not fit, by name only."""
    names = ", ".join(skill.name for skill in skills)
    share = (LISTED_BYTES - len(names.encode())) // len(skills) - len("- \n…".encode())
    if share >= MIN_DESCRIPTION_BYTES:
        return "\n".join(f"- {s.name}: {_truncate(s.description, share)}" for s in skills)
    return _truncate(names, LISTED_BYTES)


def _truncate(text: str, size: int) -> str:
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
    return f"No skill has that name. These may fit; load one:\n{_full_list(likely[:MAX_FOUND])}"


def _instructions(skill: Skill, location: str) -> str:
    folder, text = skill.file.parent, read(skill.file)[1]
    files = []
    for parent, folders, names in itertools.islice(os.walk(folder), MAX_FILES):
        folders[:] = sorted(filter(is_included, folders))
        files += [Path(parent, name) for name in sorted(filter(is_included, names))]
    others = [str(file.relative_to(folder)) for file in files if file != skill.file]
    if not others:
        return text or skill.description
    return (
        f"[Paths in this skill are relative to {location}, where shell can run its scripts. "
        f"load_skill reads its files: {_truncate(', '.join(others), 1500)}]\n\n{text}"
    )


def _find_bundled_file(skill: Skill, name: str, skills: Collection[Skill]) -> tuple[Skill, Path]:
    """Find a file in this skill or in another that it refers to. Return its skill and its path."""
    written = skill.file.parent / name
    # If the skill's folder is a symbolic link, `..` may lead away from the other skills. So also
    # try the path with `..` removed before links are resolved.
    for file in (written.resolve(), Path(os.path.normpath(written)).resolve()):
        for owner in (skill, *skills) if file.is_file() else ():
            if file.is_relative_to(owner.file.parent.resolve()):
                return owner, file
    raise ToolError(f"The skill {skill.name} has no file {name!r}.")
