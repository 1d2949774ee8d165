"""Loads Python tools from files and installed packages. A broken tool affects no other."""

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
from sayso.runtime.tools.toolbox import SourceStatus

log = logging.getLogger(__name__)

KIND = "python"


def load(
    paths: Iterable[Path],
    points: Iterable[EntryPoint],
    taken: Iterable[str],
    workspaces: Sequence[Path] = (),
) -> tuple[list[Tool], list[SourceStatus]]:
    """Import the tools, and return them with a health condition for each tool and each problem.

    `taken` lists the tool names that are already in use.
    """
    # Keyed by function, so that a function which two files import is one tool.
    tools: dict[Callable[..., Any], Tool] = {}
    conditions, names = [], set(taken)
    for source, origin, load_source in _sources(paths, points, workspaces):
        try:
            functions = _decorated_functions(load_source())
        except (Exception, SystemExit) as error:
            conditions.append(SourceStatus(KIND, source, problem=_describe_error(error, origin)))
            continue
        if not functions:
            problem = f"{origin}: no function in it has @sayso.tool."
            conditions.append(SourceStatus(KIND, source, problem=problem))
        for function in (function for function in functions if function not in tools):
            try:
                if (name := getattr(function, MARK).name) in names:
                    raise ValueError("another tool has this name")
                tools[function] = tool = FunctionTool(function)
            except Exception as error:
                fault = str(error).partition("\n")[0].rstrip(".")
                problem = f"{_location(function, origin)}: {name}: {fault}."
                conditions.append(SourceStatus(KIND, source, problem=problem))
            else:
                names.add(name)
                conditions.append(SourceStatus(KIND, source, name, tenants=tool.tenants))
    for condition in conditions:
        if condition.problem:
            log.warning("Python tools: %s", condition.problem)
    return list(tools.values()), conditions


def _sources(
    paths: Iterable[Path], points: Iterable[EntryPoint], workspaces: Sequence[Path]
) -> Iterator[tuple[str, str, Callable[[], object]]]:
    """Yield each source's name, its location, and a function that imports it."""
    for path in dict.fromkeys(paths):
        # An agent can write beside a single file in a workspace, so that folder is not put on
        # sys.path.
        with_neighbours = path.is_dir() or not any(map(path.is_relative_to, workspaces))
        for file in sorted(path.glob("[!_.]*.py")) if path.is_dir() else [path]:
            yield file.name, str(file), partial(_import, file, with_neighbours)
    for point in sorted(points, key=lambda point: point.name):
        yield point.name, point.module, point.load


def _import(file: Path, with_neighbours: bool) -> ModuleType:
    # The module gets a private name and its folder goes last on sys.path, so a file named
    # `email.py` does not shadow the standard library.
    spec = importlib.util.spec_from_file_location(f"sayso_tools_{digest(str(file))[:12]}", file)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file")
    if with_neighbours and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compile the source, because an agent may be able to write to `__pycache__`.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _decorated_functions(found: Any) -> list[Callable[..., Any]]:
    values = vars(found).values() if isinstance(found, ModuleType) else [found]
    return [v for v in values if isinstance(inspect.getattr_static(v, MARK, None), Declared)]


def _location(function: Callable[..., Any], origin: str) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else origin


def _describe_error(error: BaseException, origin: str) -> str:
    """Describe an import error by the line in the tool's own file, not one deep in a library."""
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.filename}, line {error.lineno}: {error.msg}."
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    location = f"{frames[0].filename}, line {frames[0].lineno}" if frames else origin
    return f"{location}: {type(error).__name__}: {str(error)[:300].rstrip('.')}."
