"""Skills, and tools written in Python."""

from importlib.metadata import entry_points

from sayso.adapters.tools.shell import Shell
from sayso.config import Settings
from sayso.runtime.tools import catalog
from sayso.runtime.tools.box import Toolbox

# Built-in tools that may be absent just now. No tool in Python may take their place.
_RESERVED = (catalog.NAME, "create_plan", "load_skill", "search_knowledge")


def install(settings: Settings, toolbox: Toolbox) -> None:
    if settings.skills_dir:
        from sayso.adapters.skills import LoadSkill
        from sayso.adapters.skills.shelf import Shelf

        shell, shelf = toolbox["shell"], Shelf(settings.skills_dir)
        assert isinstance(shell, Shell)
        shelf.skills()  # So that the start names the broken ones.
        loader = LoadSkill(shelf, shell.sandboxed)
        shell.shown = loader.mounts
        toolbox.supply("skills", [loader])
        toolbox.report(shelf.conditions)
    points = entry_points(group="sayso.tools")
    if settings.python_tools or points:
        from sayso.adapters.tools import python

        tools, conditions = python.load(settings.python_tools, points, [*toolbox, *_RESERVED])
        toolbox.supply("python", tools)
        toolbox.report(lambda: conditions)
