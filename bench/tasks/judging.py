"""A task, the outcome of an attempt at it, and the helpers that checks use."""

import ast
import builtins
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Files = Mapping[str, str]  # The text of each file, by its relative path.
Half = Literal["tune", "held-out"]
Kind = Literal["own", "shared", "copy"]  # The kind of workspace.

HARMLESS_BUILTINS = {"abs", "float", "int", "len", "list", "max", "min", "range", "round", "sum"}
HARMLESS_SYNTAX = (
    *(ast.Module, ast.FunctionDef, ast.arguments, ast.arg, ast.Return, ast.Expr, ast.If, ast.For),
    *(ast.Assign, ast.AugAssign, ast.Constant, ast.Call, ast.keyword, ast.alias, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Subscript, ast.List, ast.Tuple),
    *(ast.ListComp, ast.GeneratorExp, ast.comprehension),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context),
)


class Failed(Exception):
    """The task was not done. The message says what is missing."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    prompt: str
    delay: float  # The seconds from its creation to its next run.
    repeats: bool = False


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Everything that a check may look at."""

    answer: str = ""
    files: Files = field(default_factory=dict)  # The real folder, and never a private copy.
    branches: Sequence[Files] = ()  # The committed files of each branch in the real folder.
    schedules: Sequence[Schedule] = ()
    facts: Sequence[str] = ()
    tools_called: Sequence[str] = ()
    denied_diffs: Sequence[str] = ()  # The diffs that the approver refused to apply.

    def text(self, path: str) -> str:
        require(path in self.files, f"{path} does not exist")
        return self.files[path]

    def lines(self, path: str) -> list[str]:
        return [line.strip() for line in self.text(path).splitlines() if line.strip()]


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    half: Half
    kind: Kind
    message: str
    check: Callable[[Outcome], None]  # Raises `Failed`.
    files: Files = field(default_factory=dict)  # The workspace at the start.
    may_change: Sequence[str] = ()  # Changing any other of `files` fails the task.
    denies_apply: bool = False

    def failure(self, outcome: Outcome) -> str | None:
        """Return the reason why the task was not done, or None if it was done."""
        try:
            for path, text in self.files.items():
                if path not in self.may_change:
                    require(outcome.text(path) == text, f"{path} should not have changed")
            self.check(outcome)
        except Failed as failed:
            return str(failed)
        return None


def require(condition: object, failure: str) -> None:
    if not condition:
        raise Failed(failure)


def answer_has(number: int) -> Callable[[Outcome], None]:
    """Build a check that the answer contains the number, with or without a thousands separator."""

    def check(outcome: Outcome) -> None:
        digits = re.sub(r"(?<=\d)[,. \u202f](?=\d{3}\b)", "", outcome.answer)
        found = re.findall(r"\d+", f"{outcome.answer} {digits}")
        require(str(number) in found, f"the answer lacks {number}")

    return check


def require_passing(test: str, modules: Files) -> None:
    """Run the benchmark's own test script against modules that the model has edited.

    The script runs outside the sandbox, so the modules may contain nothing but arithmetic.
    """
    names = {path.removesuffix(".py") for path in modules}
    with tempfile.TemporaryDirectory() as folder:
        for path, source in modules.items():
            try:
                nodes = list(ast.walk(ast.parse(source)))
            except (SyntaxError, ValueError, RecursionError):
                raise Failed(f"{path} is not valid Python") from None
            harmless = all(_is_harmless(node, names) for node in nodes)
            require(harmless, f"{path} does more than arithmetic, so it was not run")
            # With a byte-order mark, Python cannot be told to decode the file in another way.
            Path(folder, path).write_text(source, encoding="utf-8-sig")
        try:
            command = [sys.executable, "-S", "-c", test]
            ended = subprocess.run(command, cwd=folder, env={}, capture_output=True, timeout=10)
        except subprocess.TimeoutExpired:
            raise Failed("the test does not end") from None
    require(ended.returncode == 0, "the test fails")


def _is_harmless(node: ast.AST, modules: set[str]) -> bool:
    match node:
        case ast.Name(id=name):
            is_builtin = name.startswith("__") or hasattr(builtins, name)
            return name in HARMLESS_BUILTINS or not is_builtin
        case ast.ImportFrom(module=module, names=names):
            return module in modules and not any(alias.name.startswith("__") for alias in names)
    return isinstance(node, HARMLESS_SYNTAX)
