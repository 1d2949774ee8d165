"""Works out the `[workspaces.NAME]` table for a project's folder, for `sayso init`."""

import os
import re
import shutil
from collections.abc import Container
from pathlib import Path

# The command that installs a project's dependencies, by its lock file. The first match is used.
SETUP_COMMANDS = {
    "uv.lock": "uv sync --frozen",
    "poetry.lock": "poetry install",
    "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
    "yarn.lock": "yarn install --frozen-lockfile",
    "bun.lock": "bun install --frozen-lockfile",
    "package-lock.json": "npm ci",
    "Cargo.lock": "cargo fetch --locked",
    "go.sum": "go mod download",
    "Gemfile.lock": "bundle install",
    "composer.lock": "composer install",
    "requirements.txt": "python3 -m venv .venv && .venv/bin/pip install -r requirements.txt",
}
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin")  # Every sandbox has these.


def suggested_setup(folder: Path) -> str | None:
    return next((run for file, run in SETUP_COMMANDS.items() if (folder / file).is_file()), None)


def workspace_name(folder: Path, taken: Container[str]) -> str:
    name = base = re.sub(r"[^a-z0-9]+", "-", folder.name.lower()).strip("-")[:40] or "project"
    number = 1
    while name in taken:
        name = f"{base}-{(number := number + 1)}"
    return name


def program_of(command: str) -> str | None:
    """Return the program that a command starts with, if that is looked up on PATH."""
    first = command.split()[0]
    return first if re.fullmatch(r"\w[\w.+-]*", first) and first not in ("cd", "export") else None


def toolchain_for(program: str) -> Path | None:
    """Return the folder that a sandbox needs for an installed program, unless it has it anyway."""
    if (found := shutil.which(program)) is None:
        return None
    folder, target = Path(found).absolute().parent, Path(os.path.realpath(found))
    if any(target.is_relative_to(system) for system in _SYSTEM_FOLDERS):
        return None
    # As with Node's npm, the program may be a link into the rest of its installation. The home
    # folder and ~/.local hold much else, which commands must not see.
    is_installation = folder.name == "bin" and folder.parent not in (
        Path.home(),
        Path.home() / ".local",
    )
    if target.parent != folder and is_installation and target.is_relative_to(folder.parent):
        return folder.parent
    return target.parent if target.name == program else folder
