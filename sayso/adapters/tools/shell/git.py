"""Finds what must be protected for git in a shared workspace.

People run git there outside any sandbox, and git runs what its hooks and settings name. So no tool
may change those, nor the files that tell git where they are. This module only reads files, and
never runs git.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sayso.adapters.tools.sandbox.base import TEMP_PREFIX, Shield
from sayso.adapters.tools.shell import git_config
from sayso.runtime.ports.tool import ToolError

# The protected entries of a git folder, each with its placeholder. Git fails on an empty
# `commondir`, whereas one that names its own folder changes nothing.
_IN_ANY_FOLDER = {"config.worktree": b"", "commondir": b".\n", "modules": None}
_IN_COMMON_FOLDER = {"config": b"", "hooks": None, "worktrees": None}
# A sandbox hides the worktree's real path, so without `locked` git could prune it as deleted.
_IN_WORKTREE_FOLDER = {"gitdir": b"", "locked": b""}
_USER_CONFIGS = ("/etc/gitconfig", "~/.gitconfig", "~/.config/git/config")


@dataclass
class GitLayout:
    """Where git keeps the data, settings and hooks that apply to one workspace."""

    workspace: Path
    folders: list[Path] = field(default_factory=list)  # The git folders of its own repository.
    shields: list[Shield] = field(default_factory=list)  # Its settings and hooks.
    links: list[Path] = field(default_factory=list)  # The symbolic links that lead to those.

    @classmethod
    def of(cls, workspace: Path) -> "GitLayout":
        """Survey the workspace, whose path must be resolved, and the repositories around it."""
        layout = cls(workspace)
        for top in (workspace, *workspace.parents):
            if folder := _git_folder(top):
                layout._add_repository(top, folder)
        if workspace / ".git" not in layout.folders:  # It is missing, or it is a file.
            layout._protect(workspace / ".git", None)
        return layout

    @property
    def loose_links(self) -> list[Path]:
        """The links that a command could replace if it may write to their folder."""
        shielded = {shield.path for shield in self.shields}
        return [link for link in self.links if shielded.isdisjoint(link.parents)]

    def linked_worktree(self, agent_folders: Sequence[Path]) -> Path | None:
        """Return the workspace's git folder, if it is a worktree of a repository elsewhere.

        A `.git` file can name any folder. It is believed only if that folder names the workspace
        in return, and lies outside the `agent_folders`, where a tool could have made it.
        """
        if len(self.folders) != 2:
            return None
        own, common = self.folders
        named_back = _resolve(own / git_config.read_text(own / "gitdir"))
        if own.parent != common / "worktrees" or named_back != self.workspace / ".git":
            return None
        if any(common in other.parents and other != named_back for other in _worktrees(common)):
            return None  # Mounting this bare repository would show the other worktrees' files.
        could_be_planted = any(part.startswith(TEMP_PREFIX) for part in own.parts) or any(
            own.is_relative_to(folder) and common != folder / ".git"
            for folder in (self.workspace, *agent_folders)
        )
        return None if could_be_planted else own

    def _add_repository(self, top: Path, named: Path) -> None:
        own = self._follow(named)
        common = self._follow(own / git_config.read_text(own / "commondir"))
        if top == self.workspace:
            self.folders = list(dict.fromkeys([own, common]))
        for folder, entries in (
            (own, _IN_ANY_FOLDER),
            (common, _IN_ANY_FOLDER | _IN_COMMON_FOLDER),
            (own, _IN_WORKTREE_FOLDER if own != common else {}),
        ):
            for name, placeholder in entries.items():
                self._protect(folder / name, placeholder)
        self._add_hooks(common / "hooks")
        configs = [common / "config", own / "config.worktree", common / "config.worktree"]
        self._add_configs(top, [*configs, *map(_expand, _USER_CONFIGS)])
        for other in _worktrees(common):
            if other.is_relative_to(self.workspace) and other.is_file():
                self._protect(other, None)
        for module in _submodules(own):
            self._add_hooks(module / "hooks")
            for key, value in git_config.settings(module / "config"):
                if key == "core.worktree" and os.path.isdir(module / value):  # noqa: PTH112
                    self._protect(module / value / ".git", None)
                    self._add_configs(module / value, [module / "config"])

    def _add_configs(self, top: Path, files: list[Path]) -> None:
        """Protect settings files, those that they include, and the hooks that they name."""
        seen = set[Path]()
        for file in files:  # The list grows as includes are found.
            if (real := self._protect(file, b"")) in seen:
                continue
            seen.add(real)
            for key, value in git_config.settings(file):
                if value and key in ("include.path", "includeif.path"):
                    files.append(file.parent / _expand(value))
                elif value and key == "core.hookspath":
                    self._add_hooks(hooks := top / _expand(value))
                    if hooks.name == "_":  # Husky's hooks run the scripts in the folder above.
                        self._protect(hooks.parent, None)

    def _add_hooks(self, folder: Path) -> None:
        for entry in _entries(self._protect(folder, None)):
            if entry.is_symlink():
                self._protect(Path(entry), b"")

    def _protect(self, path: Path, placeholder: bytes | None) -> Path:
        real = self._follow(path)
        self.shields.append(Shield(real, placeholder))
        return real

    def _follow(self, path: Path) -> Path:
        """Resolve a path, and record the symbolic links on the way."""
        if (real := _resolve(path)) == path and not os.path.islink(path):  # noqa: PTH114
            return real
        for step in filter(os.path.islink, (path, *path.parents)):
            if (link := _resolve(step.parent) / step.name) not in self.links:
                self.links.append(link)
                self._follow(link.parent / link.readlink())
        return real


def check_write(workspace: Path, path: Path) -> None:
    """Raise `ToolError` if a file tool must not write this path in a shared workspace.

    `path` is resolved, and relative to the workspace. All of `.git` is refused, as well as hooks
    and settings that are kept elsewhere in the workspace.
    """
    layout = GitLayout.of(root := workspace.resolve())
    # Some file systems ignore letter case.
    target = Path(str(root / path).casefold())
    for protected in (*layout.folders, *(shield.path for shield in layout.shields)):
        if protected.is_relative_to(root) and target.is_relative_to(str(protected).casefold()):
            raise ToolError(
                f"{path} is part of git's own data, hooks or settings, so no file tool may change "
                "it in a shared workspace."
            )


def _git_folder(top: Path) -> Path | None:
    """Return the git folder that `top/.git` is or names. An empty folder is only a placeholder."""
    if _entries(entry := top / ".git"):
        return entry
    text = git_config.read_text(entry)
    return top / text.removeprefix("gitdir: ") if text.startswith("gitdir: ") else None


def _worktrees(common: Path) -> Iterator[Path]:
    """Yield the `.git` file of each of a repository's linked worktrees."""
    for folder in map(Path, _entries(common / "worktrees")):
        if named := git_config.read_text(folder / "gitdir"):
            yield _resolve(folder / named)


def _submodules(git_folder: Path) -> Iterator[Path]:
    """Yield the git folder of each submodule. A submodule's name may contain slashes."""
    pending = [git_folder / "modules"]
    for folder in pending:
        if os.path.isfile(folder / "HEAD"):  # noqa: PTH113
            yield folder
            pending.append(folder / "modules")
        else:
            pending += [Path(e) for e in _entries(folder) if e.is_dir(follow_symlinks=False)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _expand(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _resolve(path: Path) -> Path:
    return Path(os.path.realpath(path))
