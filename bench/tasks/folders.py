"""Fills a workspace's real folder before a task, and reads it afterwards."""

import os
import subprocess
import tempfile
from pathlib import Path

from bench.tasks.judging import Files

MAX_FILE_BYTES = 2**20
# The user's own git settings, such as hooks and commit signing, must not apply.
GIT_VARIABLES = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **dict.fromkeys(["GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"], "Benchmark"),
    **dict.fromkeys(["GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"], "benchmark@example.com"),
    **dict.fromkeys(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"], "2025-01-01T00:00:00Z"),
}


def fill(folder: Path, files: Files) -> None:
    """Replace the folder with a new one that holds these files."""
    if folder.exists():
        # The old folder is moved and not emptied, because a background command may still use it.
        folder.rename(Path(tempfile.mkdtemp(dir=folder.parent), folder.name))
    folder.mkdir()
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")


def read(folder: Path) -> Files:
    """Read the ordinary files outside `.git`. Links and unreadable files are left out."""
    files = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink() and path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    text = file.read(MAX_FILE_BYTES).decode(errors="replace")
                files[path.relative_to(folder).as_posix()] = text
    return files


def make_repository(folder: Path) -> None:
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "--message=Start the project")


def read_branches(folder: Path) -> list[Files]:
    """Read the files in the last commit of each branch."""
    branches: list[Files] = []
    for commit in git(folder, "rev-parse", "--branches").split():
        files = {}
        for entry in filter(None, git(folder, "ls-tree", "-rz", commit).split("\0")):
            details, path = entry.split("\t", 1)
            _, kind, blob = details.split()
            if kind == "blob":
                files[path] = git(folder, "cat-file", "blob", blob)
        branches.append(files)
    return branches


def git(folder: Path, *arguments: str) -> str:
    variables = {"PATH": os.environ["PATH"]} | GIT_VARIABLES
    output = subprocess.check_output(["git", *arguments], cwd=folder, env=variables)
    return output.decode(errors="replace")
