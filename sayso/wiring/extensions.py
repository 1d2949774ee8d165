"""Skills, and tools written in Python."""

from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import entry_points
from typing import Any

from sayso.adapters.tools.shell import Shell
from sayso.config import Settings
from sayso.datadir import CannotStart
from sayso.runtime.ports.tool import Tool
from sayso.runtime.tools import catalog
from sayso.runtime.tools.decorator import MARK
from sayso.runtime.tools.toolbox import Toolbox

# Built-in tools that may be absent just now. No tool in Python may take their place.
_RESERVED = (catalog.NAME, "create_plan", "load_skill", "search_knowledge")


def given(functions: Iterable[Callable[..., Any]]) -> list[Tool]:
    """The tools of a program that embeds us. Its author is at hand, so a fault stops the start."""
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


def install(settings: Settings, toolbox: Toolbox, own: Sequence[Tool]) -> None:
    names = [*toolbox, *_RESERVED, *(tool.spec.name for tool in own)]
    if twice := [tool.spec.name for tool in own if names.count(tool.spec.name) > 1]:
        raise CannotStart(f"Two tools are named {twice[0]}. Use @sayso.tool(name=…) on yours.")
    toolbox.supply("program", own)
    if settings.skills_dir:
        from sayso.adapters.skills import LoadSkill
        from sayso.adapters.skills.loader import SkillLoader

        shell, shelf = toolbox["shell"], SkillLoader(settings.skills_dir)
        assert isinstance(shell, Shell)
        shelf.skills()  # So that the start names the broken ones.
        loader = LoadSkill(shelf, shell.skill_folder)
        shell.skills = loader.folders
        toolbox.supply("skills", [loader])
        toolbox.report(shelf.conditions)
    points = entry_points(group="sayso.tools")
    if settings.python_tools or points:
        from sayso.adapters.tools import python

        taken, workspaces = [*toolbox, *_RESERVED], [w.path for w in settings.workspaces.values()]
        tools, conditions = python.load(settings.python_tools, points, taken, workspaces)
        toolbox.supply("python", tools)
        toolbox.report(lambda: conditions)
