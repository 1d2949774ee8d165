"""Keeps git from obeying hooks and settings that the agent wrote, in a command with more rights.

Git cannot be told to ignore a repository's own settings, and many of them run a program or redirect
a push. So the sandbox shows a minimal file in place of each repository's settings.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from sayso.adapters.tools.confinement import SANDBOX_WORKSPACE
from sayso.adapters.tools.shell import git_config
from sayso.adapters.tools.shell.git import GitLayout
from sayso.runtime.ports.tool import ToolError

MAX_OVERLAYS = 200
SETTINGS = {"core.hooksPath": os.devnull}
# Over any other transport, git would start programs in another repository, with its hooks.
VARIABLES = {"GIT_ALLOW_PROTOCOL": "http:https", "GIT_TERMINAL_PROMPT": "0"}
# These only describe how a repository is stored.
_KEPT = (
    "core.repositoryformatversion core.bare core.filemode core.symlinks core.ignorecase "
    "extensions.objectformat extensions.refstorage"
).split()
_OLD_REMOTE_FOLDERS = ("remotes", "branches")  # A file in one of these defines a remote.
_ADDRESS = re.compile(r"(https?://)(?:[^/]*@)?([\w.:-]+/[\w./~%+-]*)", re.ASCII)
_SSH_ADDRESS = re.compile(r"(?:ssh://)?[\w-]+@([\w.-]+)(?::\d+/|[:/])([\w./~%+-]+)", re.ASCII)


def overlays(
    workspace: Path, real_folder: Path | None, protected: Collection[Path]
) -> dict[Path, bytes | None]:
    """Return what hides the settings of every repository in a workspace. Call this in a thread.

    A copy gets the remotes of its `real_folder`. No agent could have written a `protected` file.
    """
    found: dict[Path, bytes | None] = {}
    for folder in _git_folders(workspace):
        for name in ("config", *_OLD_REMOTE_FOLDERS):
            path, inside = folder / name, folder.relative_to(workspace) / name
            if path in protected or not os.path.lexists(path):
                continue
            if path.is_symlink():
                raise ToolError(f"{inside} is a symbolic link. Remove it, and call again.")
            if name == "config" and not path.is_dir():
                is_top = folder == workspace / ".git"
                remotes = _remotes_of(real_folder) if real_folder and is_top else {}
                found[SANDBOX_WORKSPACE / inside] = _minimal(path, remotes)
            elif name != "config" and path.is_dir() and any(path.iterdir()):
                found[SANDBOX_WORKSPACE / inside] = None
    if len(found) > MAX_OVERLAYS:
        raise ToolError(f"The workspace holds over {MAX_OVERLAYS} git repositories.")
    return found


def _git_folders(workspace: Path) -> Iterator[Path]:
    """Yield each folder from which git could read settings. It can have any name."""

    def refuse(error: OSError) -> None:
        raise ToolError(f"A folder in the workspace cannot be checked: {error.strerror}.")

    for parent, folders, files in os.walk(workspace, onerror=refuse):
        if {"objects", "refs"} <= {*folders, *files}:
            yield Path(parent)


def _minimal(config: Path, remotes: Mapping[str, str]) -> bytes:
    lines = []
    for key, value in git_config.settings(config):
        if key in _KEPT and value.isalnum():
            section, _, name = key.partition(".")
            lines += [f"[{section}]", f"{name} = {value}"]
    for name, url in remotes.items():
        lines += [f'[remote "{name}"]', f"url = {url}"]
        lines.append(f"fetch = +refs/heads/*:refs/remotes/{name}/*")
    return "".join(f"{line}\n" for line in lines).encode()


def _remotes_of(real_folder: Path) -> dict[str, str]:
    """Return the remotes without any password, and with HTTPS in place of SSH."""
    folders, remotes = GitLayout.of(real_folder).folders, {}
    for name, url in (git_config.remotes(folders[-1] / "config") if folders else {}).items():
        if web := _ADDRESS.fullmatch(url):
            remotes[name] = web[1] + web[2]
        elif ssh := _SSH_ADDRESS.fullmatch(url):
            remotes[name] = f"https://{ssh[1]}/{ssh[2]}"
    return remotes
