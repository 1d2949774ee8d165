"""Finds the workspace scripts that a command runs directly, so that its approval is bound to them.

Data files do not count, and neither do the files that a script goes on to import or run. A path
where a script would be looked for counts even if no file is there yet.
"""

import contextlib
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sayso.adapters import workspace
from sayso.adapters.tools import bash
from sayso.adapters.tools.confinement import Protected, confine
from sayso.runtime.core.values import Pin
from sayso.runtime.ports.tool import ToolContext, ToolError

MAX_SCRIPTS, MAX_FOLDERS = 500, 32
# The total text of one command's scripts that is kept for showing diffs.
MAX_TEXT_CHARACTERS = 2**20


@dataclass(frozen=True, slots=True)
class _Interpreter:
    """A program whose first operand is a script."""

    name: str  # Each field is a regular expression.
    inline: str  # The options that give the code inline, after which operands are data.
    valued: str  # The other options that take a value.
    # The options whose value is another script. The default pattern matches nothing.
    loading: str = "(?!)"


@dataclass(frozen=True, slots=True)
class _Runner:
    """A program that finds its script by a known name."""

    files: str
    file_options: str = "(?!)"
    folder_options: str = "(?!)"


_INTERPRETERS = (
    _Interpreter(r"(ba|da|z|k|fi)?sh", r"-[a-zA-Z]*c[a-zA-Z]*", r"[-+][a-z]*[oO]", "--rcfile"),
    _Interpreter(r"source|\.", "(?!)", "(?!)"),
    _Interpreter(r"(python|pypy)[0-9.]*", r"-[a-zA-Z]*c", "-[WX]"),
    _Interpreter(
        r"node(js)?|tsx|ts-node|bun|deno",
        "-[ep]|--eval|--print",
        "-C|--conditions|--env-file",
        "-r|--require|--import|--loader",
    ),
    _Interpreter(r"ruby|perl|lua[0-9.]*|luajit|Rscript|julia", "-[a-z]*[eE]", "-I"),
    _Interpreter(r"php[0-9.]*", "-r", "-[cd]"),
    _Interpreter(
        r"pwsh|tclsh|expect|groovy|elixir|osascript|java|ansible-playbook", "-c", "-cp|-i"
    ),
)
_PACKAGE = _Runner("package.json", folder_options="--prefix|--cwd|--dir|-C")
_MAKE = _Runner(
    "GNUmakefile makefile Makefile", "-[Bikrsw]*f|--file|--makefile", "-[Bikrsw]*C|--directory"
)
_SCRIPTED = _Runner("", "-f|--file")
_RUNNERS = {
    **dict.fromkeys(("make", "gmake"), _MAKE),
    **dict.fromkeys(("npm", "yarn", "pnpm", "bun"), _PACKAGE),
    **dict.fromkeys(("awk", "gawk", "mawk", "sed", "psql"), _SCRIPTED),
    "just": _Runner("justfile Justfile .justfile", "-f|--justfile"),
    "rake": _Runner("Rakefile rakefile Rakefile.rb", "-f|--rakefile"),
    "task": _Runner("Taskfile.yml Taskfile.yaml", "-t|--taskfile", "-d|--dir"),
    "tox": _Runner("tox.ini tox.toml", "-c|--conf"),
    "nox": _Runner("noxfile.py", "-f|--noxfile"),
    "invoke": _Runner("tasks.py"),
    **dict.fromkeys(("gradle", "gradlew"), _Runner("build.gradle build.gradle.kts")),
}
# These programs run some of their arguments as a command, as in `uv run python -m job`.
_LAUNCHERS = "uv poetry pipenv pdm hatch bundle conda npx xvfb-run".split()
# These programs never run the files that they are given.
_READERS = frozenset(
    "cat head tail less more grep egrep rg wc ls du stat file diff cmp sort uniq cut tr sed awk jq "
    "cp mv rm ln mkdir touch chmod tee echo printf test [ tar zip gzip md5sum sha256sum git "
    "ruff black mypy eslint prettier shellcheck".split()
)
_CODE = re.compile(r".*\.((ba|z)?sh|py|go|rb|[cm]?[jt]sx?|sql|pl|php|lua|ps1|R|jl|mk|ipynb)")
_STANDARD_INPUT = "-"


def pins(command: str, context: ToolContext, protected: Protected) -> tuple[Pin, ...]:
    """Pin the command's scripts, or raise `ToolError` if too many. Call this in a thread."""
    paths: dict[Path, None] = {}
    for name in _candidates(command, context.workspace):
        # Skip a path that is outside the workspace, or is one of Sayso's own files.
        with contextlib.suppress(ToolError):
            path = confine(name, context.workspace)
            protected.check(context.workspace, path, writing=False)
            paths[path] = None
        if len(paths) > MAX_SCRIPTS:
            raise ToolError(
                f"The command may run over {MAX_SCRIPTS} of the workspace's files, which is too "
                "many for one approval. Name the scripts, without variables or wildcards."
            )
    found, characters_left = [], MAX_TEXT_CHARACTERS
    for path in paths:
        pin = workspace.pin(context, path, script=True)
        characters_left -= len(pin.text or "")
        found.append(pin if characters_left >= 0 else replace(pin, text=None))
    return tuple(found)


def _candidates(command: str, root: Path) -> Iterator[str]:
    parsed = bash.parse(command)
    calls = list(dict.fromkeys((*parsed.calls, *parsed.wrapped_calls)))
    names = [words[0] for words in parsed.calls if "/" in words[0]]
    names += [name for words in calls for name in _scripts_of(words)]
    folders = _working_folders(calls)
    for folder in folders:
        for words in parsed.wrapped_calls:  # A word after a wrapper may name a data file instead.
            path = posixpath.join(folder, words[0])
            if "/" in words[0] and ("chmod" in command or not _is_data(path, root)):
                yield path
        yield from (posixpath.join(folder, name) for name in names if name != _STANDARD_INPUT)
    yield from _existing_files([name for name in names if "*" in name], folders, root)

    # Any other program may run the code that it is given, as a test runner does.
    given = [
        word.partition("::")[0]
        for name, *arguments in parsed.calls
        if posixpath.basename(name) not in _READERS
        for word in (*arguments, *re.findall(r"<\s*([^\s<(;&|]+)", command))
    ]
    yield from (
        name for name in _existing_files(given, folders, root) if _CODE.fullmatch(Path(name).name)
    )
    paths = [word for word in given if "/" in word and not Path(word).suffix]
    yield from (
        name for name in _existing_files(paths, folders, root) if os.access(root / name, os.X_OK)
    )

    # If the script's name is computed, any file that the command names may be the script.
    computed = any(n == _STANDARD_INPUT or re.search(r"[$`*?{]", n) for n in names + folders)
    if computed or not parsed.understood or re.search(r"\b(PATH|BASH_ENV)=", command):
        named = re.findall(r"""[^\s;&|<>()=:'"`]+""", command)
        if "find" in named:
            named += [f"**/{word}" for word in named if _CODE.fullmatch(word)]
        yield from _existing_files(named, folders, root)


def _existing_files(words: Sequence[str], folders: Sequence[str], root: Path) -> Iterator[str]:
    """Yield the workspace's files that these words name, expanding wildcards."""
    for folder, word in itertools.product(folders, dict.fromkeys(words)):
        pattern = re.sub(r"^\$\{?PWD\}?/|^/workspace/", "", posixpath.join(folder, word))
        pattern = posixpath.normpath(pattern.removeprefix(f"{root}/"))
        if not pattern.startswith(("/", "../")):
            found = glob.iglob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
            yield from (name for name in found if os.path.isfile(root / name))  # noqa: PTH113


def _is_data(path: str, root: Path) -> bool:
    try:
        file = root / confine(path, root)
        return file.exists() and not os.access(file, os.X_OK)
    except (ToolError, OSError):
        return True


def _working_folders(calls: Sequence[Sequence[str]]) -> list[str]:
    """List each folder in which some part of the command may run."""
    folders = [""]
    for name, *arguments in calls:
        targets = (
            _option_values(arguments, "-C|--chdir|--directory") if name in ("env", "uv") else []
        )
        if name in ("cd", "pushd"):
            targets = [word for word in arguments if not word.startswith("-")]
        for target in targets[:1]:
            folders += [posixpath.normpath(posixpath.join(folder, target)) for folder in folders]
            # Keep the latest folders, since a series of `cd` commands most likely ends there.
            folders = ["", *list(dict.fromkeys(folders[1:]))[-MAX_FOLDERS:]]
    return folders


def _scripts_of(words: Sequence[str]) -> Iterator[str]:
    name, arguments = posixpath.basename(words[0]), words[1:]
    if runner := _RUNNERS.get(name):
        folder = posixpath.join("", *_option_values(arguments, runner.folder_options))
        for file in _option_values(arguments, runner.file_options) or runner.files.split():
            yield posixpath.join(folder, file) if file != _STANDARD_INPUT else file
    for interpreter in _INTERPRETERS:
        if re.fullmatch(interpreter.name, name):
            yield from _option_values(arguments, interpreter.loading)
            yield from _script_operands(interpreter, arguments)
    if (name, *arguments[:1]) == ("go", "run"):
        yield from (f"{word}/*.go" for word in arguments[1:2] if not word.endswith(".go"))
    if name in _LAUNCHERS:
        starts = (n for n, word in enumerate(arguments) if _is_known(word))
        if (start := next(starts, None)) is not None:
            yield from _scripts_of(arguments[start:])


def _is_known(program: str) -> bool:
    return program in _RUNNERS or any(re.fullmatch(i.name, program) for i in _INTERPRETERS[2:])


def _script_operands(interpreter: _Interpreter, arguments: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if re.fullmatch(interpreter.inline, word) or word in ("--version", "-V", "--help"):
            return
        if word.startswith("-m"):  # A Python module, which may be in the current folder.
            module = (word[2:] or next(words, "")).replace(".", "/")
            yield from (f"{module}.py", f"{module}/__main__.py", f"{module}/__init__.py")
            if module == "unittest":
                yield from (f"{name.replace('.', '/')}.py" for name in words)
            return
        if re.fullmatch(f"{interpreter.valued}|{interpreter.loading}", word):
            next(words, None)
        elif word == _STANDARD_INPUT or not (word.startswith(("-", "+")) or word == "run"):
            yield word
            if not Path(word).suffix and word != _STANDARD_INPUT:
                yield from (f"{word}/__main__.py", f"{word}/index.js", f"{word}.js")
                yield f"{word}/package.json"
            return
    yield _STANDARD_INPUT


def _option_values(arguments: Sequence[str], options: str) -> list[str]:
    """Return the values given to these options, as `-f X`, `-fX` or `--file=X`."""
    found = []
    for word, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        if re.fullmatch(options, word):
            found.append(following)
        elif joined := re.fullmatch(f"(?:{options})=?(?P<value>.+)", word):
            found.append(joined["value"])
    return found
