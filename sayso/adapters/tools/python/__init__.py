"""Tools written in Python, from files and from installed packages. A broken one spoils no other."""

import importlib.util
import inspect
import logging
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType
from typing import Any

from sayso.adapters.tools.python.function import FunctionTool
from sayso.runtime.core.values import digest
from sayso.runtime.ports.tool import Tool
from sayso.runtime.tools.decorator import MARK, Declared
from sayso.runtime.tools.toolbox import Condition

log = logging.getLogger(__name__)

KIND = "python"


def load(
    paths: Iterable[Path],
    points: Iterable[EntryPoint],
    taken: Iterable[str],
    workspaces: Sequence[Path] = (),
) -> tuple[list[Tool], list[Condition]]:
    tools: dict[Callable[..., Any], Tool] = {}  # A function that two files import is one tool.
    conditions, names = [], set(taken)
    for source, origin, open_it in _sources(paths, points, workspaces):
        try:
            functions = _marked(open_it())
        except (Exception, SystemExit) as error:
            conditions.append(Condition(KIND, source, problem=_explained(error, origin)))
            continue
        if not functions:
            problem = f"{origin}: no function in it has @sayso.tool."
            conditions.append(Condition(KIND, source, problem=problem))
        for function in (function for function in functions if function not in tools):
            try:
                if (name := getattr(function, MARK).name) in names:
                    raise ValueError("another tool has this name")
                tools[function] = tool = FunctionTool(function)
            except Exception as error:
                fault = str(error).partition("\n")[0].rstrip(".")
                problem = f"{_place(function, origin)}: {name}: {fault}."
                conditions.append(Condition(KIND, source, problem=problem))
            else:
                names.add(name)
                conditions.append(Condition(KIND, source, name, tenants=tool.tenants))
    for condition in conditions:
        if condition.problem:
            log.warning("Python tools: %s", condition.problem)
    return list(tools.values()), conditions


def _sources(
    paths: Iterable[Path], points: Iterable[EntryPoint], workspaces: Sequence[Path]
) -> Iterator[tuple[str, str, Callable[[], object]]]:
    """Each with its name, where it is, and how to import it."""
    for path in dict.fromkeys(paths):
        # An agent can write beside a single file in a workspace, so nothing is imported from there.
        with_neighbours = path.is_dir() or not any(map(path.is_relative_to, workspaces))
        for file in sorted(path.glob("[!_.]*.py")) if path.is_dir() else [path]:
            yield file.name, str(file), partial(_import, file, with_neighbours)
    for point in sorted(points, key=lambda point: point.name):
        yield point.name, point.module, point.load


def _import(file: Path, with_neighbours: bool) -> ModuleType:
    # Under a name of ours, and last on the path, a file called `email.py` displaces nothing.
    spec = importlib.util.spec_from_file_location(f"sayso_tools_{digest(str(file))[:12]}", file)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file")
    if with_neighbours and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From the source, since an agent may be able to write the bytecode in `__pycache__`.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _marked(found: Any) -> list[Callable[..., Any]]:
    values = vars(found).values() if isinstance(found, ModuleType) else [found]
    return [v for v in values if isinstance(inspect.getattr_static(v, MARK, None), Declared)]


def _place(function: Callable[..., Any], origin: str) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else origin


def _explained(error: BaseException, origin: str) -> str:
    """The author's own line, and not one deep in a library that it called."""
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.filename}, line {error.lineno}: {error.msg}."
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    place = f"{frames[0].filename}, line {frames[0].lineno}" if frames else origin
    return f"{place}: {type(error).__name__}: {str(error)[:300].rstrip('.')}."
