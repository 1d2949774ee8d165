"""Add skills and Python tools to the toolbox. They may not take the name of a built-in tool."""

from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import entry_points
from typing import Any

from sayso.config import Settings
from sayso.datadir import CannotStart
from sayso.runtime.ports.tool import Tool
from sayso.runtime.tools import catalog
from sayso.runtime.tools.decorator import MARK
from sayso.runtime.tools.toolbox import Toolbox
from sayso.wiring.shell import shell_of

SKILLS = "skills"  # The source under which the toolbox has `load_skill`.
# The names of built-in tools that are not always in the toolbox. No Python tool may use them.
_RESERVED = (catalog.NAME, "create_plan", "load_skill", "search_knowledge")


def program_tools(functions: Iterable[Callable[..., Any]]) -> list[Tool]:
    """Turn an embedding program's functions into tools. A faulty function stops the start."""
    from sayso.adapters.tools.python.function import FunctionTool

    tools: list[Tool] = []
    for function in functions:
        try:
            if not hasattr(function, MARK):
                raise ValueError("put @sayso.tool on it")
            tools.append(FunctionTool(function))
        except Exception as error:
            name = getattr(function, "__name__", function)
            raise CannotStart(f"{name} cannot be a tool: {error}.") from error
    return tools


def install_skills(settings: Settings, toolbox: Toolbox) -> None:
    if not settings.skills_dir:
        return
    from sayso.adapters.skills import LoadSkill
    from sayso.adapters.skills.loader import SkillLoader

    shell_tool, loader = shell_of(toolbox), SkillLoader(settings.skills_dir)
    loader.skills()  # Load them now, so that broken skills are reported at the start.
    load_skill = LoadSkill(loader, shell_tool.skill_folder)
    shell_tool.skills = load_skill.folders
    toolbox.supply(SKILLS, [load_skill])
    toolbox.report(SKILLS, loader.conditions)


def install_extensions(settings: Settings, toolbox: Toolbox, own: Sequence[Tool]) -> None:
    """Add the embedding program's `own` tools and the Python tools to the toolbox."""
    names = [*{*toolbox, *_RESERVED}, *(tool.spec.name for tool in own)]
    if twice := [tool.spec.name for tool in own if names.count(tool.spec.name) > 1]:
        raise CannotStart(f"Two tools are named {twice[0]}. Use @sayso.tool(name=…) on yours.")
    toolbox.supply("program", own)
    points = entry_points(group="sayso.tools")
    if settings.python_tools or points:
        from sayso.adapters.tools import python

        taken, workspaces = [*toolbox, *_RESERVED], [w.path for w in settings.workspaces.values()]
        tools, conditions = python.load(settings.python_tools, points, taken, workspaces)
        toolbox.supply("python", tools)
        toolbox.report("python", lambda: conditions)
