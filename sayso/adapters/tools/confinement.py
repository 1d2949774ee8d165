"""Resolves paths within a workspace, and protects Sayso's own files from the file tools."""

import os
import posixpath
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.tools import logs
from sayso.runtime.ports.tool import ToolContext, ToolError

SANDBOX_WORKSPACE = Path("/workspace")  # The workspace's path inside a sandbox.


def confine(path: str, workspace: Path) -> Path:
    """Resolve `..` and links, and return the path relative to the workspace. Raises if outside."""
    root, given = workspace.resolve(), Path(path)
    if given.is_relative_to(SANDBOX_WORKSPACE) and not given.is_relative_to(root):
        given = given.relative_to(SANDBOX_WORKSPACE)
    try:
        real = _as_stored(root / given).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise ToolError(f"{path!r} is not a usable path.") from error
    if not real.is_relative_to(root):
        raise ToolError(f"{path} is outside the workspace.")
    return real.relative_to(root)


def spellings(text: str) -> list[str]:
    """Return the text, and the other ways to store its accents: joined to letters, or apart.

    They look the same. A model writes the first kind, and macOS often saves the second.
    """
    return list(dict.fromkeys([text, *(unicodedata.normalize(f, text) for f in ("NFC", "NFD"))]))


def _as_stored(path: Path) -> Path:
    """Spell each name in an absolute path as an existing file or folder does."""
    if str(path).isascii():
        return path
    stored = Path()
    for name in path.parts:
        stored /= next((s for s in spellings(name) if os.path.lexists(stored / s)), name)
    return stored


def locate(path: Path, context: ToolContext) -> tuple[Path, Path]:
    """Return the real folder that a confined path or a log's path is in, and the path within it."""
    if context.area and path.is_absolute():
        return context.area.logs, path.relative_to(logs.FOLDER)
    return context.workspace, path


def path_patterns(pattern: str, *, with_logs: bool = False) -> list[str]:
    """Convert a guard rule's pattern to the form of the paths that `confine` returns."""
    written = pattern.strip()
    normal = posixpath.normpath(written)
    if Path(normal).is_relative_to(SANDBOX_WORKSPACE):
        normal = str(Path(normal).relative_to(SANDBOX_WORKSPACE))
    is_outside = normal.startswith(("/", "~/", "../")) or normal == ".."
    if not written or (is_outside and not (with_logs and Path(normal).is_relative_to(logs.FOLDER))):
        raise ValueError("a path is matched relative to the workspace")
    if "\\" in normal:
        raise ValueError("the parts of a path are separated by /")
    variants = [normal]
    if written.endswith("/"):  # A trailing slash means the folder and everything in it.
        variants.append("*" if normal == "." else f"{normal}/*")
    # As in .gitignore, `**/` may stand for no folder at all.
    variants += [variant.replace("**/", "") for variant in variants]
    return list(dict.fromkeys(spelling for one in variants for spelling in spellings(one)))


@dataclass(frozen=True, slots=True)
class Protected:
    """Sayso's own files. A path is protected only if it is the workspace or lies inside it."""

    private: Sequence[Path] = ()
    read_only: Sequence[Path] = ()

    def check(self, workspace: Path, path: Path, *, writing: bool) -> None:
        """Raise `ToolError` if a path from `confine` must not be read, or written."""
        root, target = _prefix(os.path.realpath(workspace)), _prefix(path)

        def is_among(paths: Sequence[Path]) -> bool:
            return any(target.startswith(inner) for inner in _inside(root, paths))

        if is_among(self.private):
            raise ToolError(f"{path} is Sayso's own, so no tool may read or change it.")
        if writing and is_among(self.read_only):
            raise ToolError(f"{path} is code that Sayso runs, so no tool may change it.")

    def private_in(self, workspace: Path) -> list[str]:
        """Return the private paths inside a workspace, relative to it and case-folded."""
        root = _prefix(os.path.realpath(workspace))
        return [inner.removesuffix("/") for inner in _inside(root, self.private)]


def _inside(root: str, paths: Sequence[Path]) -> list[str]:
    """Return the prefixes, relative to `root`, of the paths that are `root` or lie inside it."""
    return [prefix.removeprefix(root) for prefix in map(_prefix, paths) if prefix.startswith(root)]


def _prefix(path: Path | str) -> str:
    """Return the text with which everything at or below a path begins.

    Letter case is ignored, as some file systems do, such as the default one on macOS.
    """
    return f"{str(path).casefold().rstrip('/')}/"
