"""Where a path really leads in a workspace, and whether the file tools may touch it."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.runtime.ports.tool import ToolError

SANDBOX_WORKSPACE = Path("/workspace")  # What a sandboxed command calls the workspace.


def confine(path: str, workspace: Path) -> Path:
    """Where `path` really leads, through `..` and links, relative to the workspace."""
    root, given = workspace.resolve(), Path(path)
    if given.is_relative_to(SANDBOX_WORKSPACE) and not given.is_relative_to(root):
        given = given.relative_to(SANDBOX_WORKSPACE)
    try:
        real = (root / given).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise ToolError(f"{path!r} is not a usable path.") from error
    if not real.is_relative_to(root):
        raise ToolError(f"{path} is outside the workspace.")
    return real.relative_to(root)


def path_patterns(pattern: str) -> list[str]:
    """A guard rule's pattern in the form of the paths that `confine` gives."""
    written = pattern.strip()
    normal = posixpath.normpath(written)
    if Path(normal).is_relative_to(SANDBOX_WORKSPACE):
        normal = str(Path(normal).relative_to(SANDBOX_WORKSPACE))
    if not written or normal.startswith(("/", "~/", "../")) or normal == "..":
        raise ValueError("a path is matched relative to the workspace")
    if "\\" in normal:
        raise ValueError("the parts of a path are separated by /")
    spellings = [normal]
    if written.endswith("/"):  # A folder, with all that is in it.
        spellings.append("*" if normal == "." else f"{normal}/*")
    # As in .gitignore, `**/` may stand for no folder at all.
    return list(dict.fromkeys([*spellings, *(one.replace("**/", "") for one in spellings)]))


@dataclass(frozen=True, slots=True)
class Protected:
    """Sayso's own files. A path counts when the workspace holds it, or is it."""

    private: Sequence[Path] = ()
    read_only: Sequence[Path] = ()

    def check(self, workspace: Path, path: Path, *, writing: bool) -> None:
        """`path` has been confined."""
        root = _folded(workspace.resolve())
        target = root / _folded(path)

        def among(paths: Sequence[Path]) -> bool:
            return any(
                target.is_relative_to(p) for p in map(_folded, paths) if p.is_relative_to(root)
            )

        if among(self.private):
            raise ToolError(f"{path} is Sayso's own, so no tool may read or change it.")
        if writing and among(self.read_only):
            raise ToolError(f"{path} is code that Sayso runs, so no tool may change it.")


def _folded(path: Path) -> Path:
    """Some file systems, such as that of macOS, ignore letter case."""
    return Path(str(path).casefold())
