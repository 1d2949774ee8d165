"""Sayso's own files, which tools and commands must not reach even when a workspace holds them.

Both functions return absolute paths, and a folder stands for everything in it. A path applies to
a workspace or a mount when it is that folder or lies inside it. So a session's own folder, which
lies inside the data folder, stays usable.

Each path is resolved. The symbolic links that lead to it are listed too, because replacing such
a link would replace the file at the next start.
"""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from sayso.config import Settings
from sayso.config.schema import COPY_SUFFIX, DOTENV_DRAFT

# These are listed by name in case a workspace is one of them.
_DATA_SUBFOLDERS = ("workspaces", "backups", "mcp", "models")
_SCRIPT_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar"}


def private_paths(settings: Settings) -> tuple[Path, ...]:
    """The paths that no tool or command may read, change or create."""
    paths = [settings.data_dir, *(settings.data_dir / name for name in _DATA_SUBFOLDERS)]
    paths += [*settings.sources.env_files, *settings.sources.mcp_env_files, *settings.python_tools]
    if settings.mcp_file:
        paths.append(settings.mcp_file)
    if file := settings.sources.settings_file:
        copies = sorted(file.parent.glob(f"*{COPY_SUFFIX}"))
        paths += [file, file.with_name(DOTENV_DRAFT)]
        paths += [copy for copy in copies if copy.name.startswith((f"{file.name}.", ".env."))]
    return _resolved_with_links(paths, settings)


def read_only_paths(settings: Settings) -> tuple[Path, ...]:
    """The paths that tools may read, but not change.

    They hold code that runs with the gateway's rights, or skills, which the model takes as the
    operator's own words, or a package cache, from which every new copy is set up.
    """
    paths = [Path(__file__).absolute().parents[1]]  # The sayso package.
    paths += [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    paths.append(Path(sys.prefix if sys.prefix != sys.base_prefix else sys.executable))
    if program := getattr(sys.modules["__main__"], "__file__", None):
        paths.append(Path(program).absolute())
    for server in settings.mcp.values():
        if server.enabled and server.command:
            scripts = [word for word in server.args if Path(word).suffix in _SCRIPT_SUFFIXES]
            programs = [server.command] if "/" in server.command else []
            paths += [server.cwd / os.path.expanduser(word) for word in (*programs, *scripts)]  # noqa: PTH111
    skills = [settings.skills_dir] if settings.skills_dir else []
    caches = [workspace.cache for workspace in settings.workspaces.values() if workspace.cache]
    return _resolved_with_links([*filter(Path.exists, paths), *skills, *caches], settings)


def _resolved_with_links(paths: Iterable[Path], settings: Settings) -> tuple[Path, ...]:
    paths = list(paths)
    resolved = [Path(os.path.realpath(path)) for path in paths]
    paths += [path for path in settings.sources.named_paths if path.resolve() in resolved]
    links: list[Path] = []
    for path in paths:
        links += _links_to(path, set())
    return tuple(dict.fromkeys([*resolved, *links]))


def _links_to(path: Path, seen: set[Path]) -> Iterator[Path]:
    """The symbolic links that are followed on the way to `path`."""
    for step in (path, *path.parents):
        if os.path.islink(step) and (link := step.parent.resolve() / step.name) not in seen:  # noqa: PTH114
            seen.add(link)
            yield link
            yield from _links_to(link.parent / link.readlink(), seen)
