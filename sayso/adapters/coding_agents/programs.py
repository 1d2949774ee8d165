"""Finds a coding agent's program, and the paths that the sandbox needs in order to run it."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.coding_agents.presets import Preset
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.ports.coding_agents import CodingAgentFailed


@dataclass(frozen=True, slots=True)
class Program:
    argv: Sequence[str]
    paths: Sequence[Path]  # They are mounted read-only, each at its own path.


def find(command: Sequence[str], preset: Preset) -> Program:
    """Raises `CodingAgentFailed` if the program or its interpreter is not installed."""
    advice = Text("Install it with: {command}", command=preset.install_command)
    program = _which(command[0], advice if preset.package else "")
    argv, paths = [str(program), *command[1:]], [_installation(program)]
    # The interpreter is named outright, so that a project's toolchain cannot replace it.
    if name := _interpreter(program):
        argv.insert(0, str(interpreter := _which(name, "")))
        paths.append(_installation(interpreter))
    return Program(argv, paths)


def _which(name: str, advice: str) -> Path:
    if (found := shutil.which(os.path.expanduser(name))) is None:  # noqa: PTH111
        missing = Text("The program {name} was not found.", name=name)
        raise CodingAgentFailed(sentences(missing, advice) if advice else missing)
    path = Path(found).absolute()
    # A virtual environment's Python finds its packages only if it is started by its own link.
    return path if _is_in_virtual_environment(path) else path.resolve()


def _installation(program: Path) -> Path:
    """A package needs its neighbours, so its environment or outermost `node_modules` is mounted."""
    if _is_in_virtual_environment(program):
        return program.parent.parent
    return next((p for p in reversed(program.parents) if p.name == "node_modules"), program)


def _is_in_virtual_environment(program: Path) -> bool:
    return (program.parent.parent / "pyvenv.cfg").is_file()


def _interpreter(program: Path) -> str | None:
    try:
        with program.open("rb") as file:
            words = file.readline(200).decode(errors="replace").split()
    except OSError:
        return None
    return words[1] if len(words) == 2 and words[0] == "#!/usr/bin/env" else None
