"""Runs git so that it starts no program that a workspace names, and reads git's ignore rules.

Git runs either in a scratch repository that Sayso has just made, or in a workspace's real folder.
There it runs only commands that apply no filter, with hooks, the file monitor and all transports
switched off. It never runs in a copy.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from sayso.adapters.workspaces import listing
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text

SECONDS = 600
IGNORE_SECONDS = 20  # Git would wait for ever if an ignore file were a named pipe.
_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.untrackedCache=false",
    "core.logAllRefUpdates=false",
    "core.quotePath=false",
    "core.fsync=committed",
    "gc.auto=0",
    "maintenance.auto=false",
    "safe.directory=*",
    "safe.bareRepository=all",
)
_VARIABLES = {
    "LC_ALL": "C",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_DEFAULT_REF_FORMAT": "files",
}
_NO_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def is_installed() -> bool:
    return shutil.which("git") is not None


def run(
    folder: Path,
    *words: str | Path,
    data: bytes = b"",
    env: Mapping[str, str] | None = None,
    operator: bool = False,
    seconds: float = SECONDS,
) -> subprocess.CompletedProcess[bytes]:
    """Run git in a folder. With `operator`, the operator's own git settings apply too."""
    if not is_installed():
        raise Conflict("Git is not installed on Sayso's machine.")
    inherited = ("PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL") if operator else ("PATH",)
    variables = {name: os.environ[name] for name in inherited if name in os.environ}
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    try:
        return subprocess.run(
            ["git", "--no-pager", *settings, *words],
            cwd=folder,
            env=variables | _VARIABLES | ({} if operator else _NO_SETTINGS) | dict(env or {}),
            input=data,
            capture_output=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Conflict(Text("Git did not finish within {seconds} s.", seconds=seconds)) from None


def output(
    folder: Path, *words: str | Path, data: bytes = b"", env: Mapping[str, str] | None = None
) -> bytes:
    """Return what git prints. Raises `Conflict` if it fails."""
    return checked(run(folder, *words, data=data, env=env))


def checked(result: subprocess.CompletedProcess[bytes], *also_fine: int) -> bytes:
    if result.returncode not in (0, *also_fine):
        why = " ".join(result.stderr.decode(errors="replace").split())[-300:]
        raise Conflict(Text("Git failed: {why}", why=why))
    return result.stdout


def line(folder: Path, *words: str) -> str | None:
    """Return the one line that git prints, or None if it fails."""
    result = run(folder, *words)
    return None if result.returncode else os.fsdecode(result.stdout).removesuffix("\n")


@contextlib.contextmanager
def scratch_repository(inside: Path | None = None, object_format: str = "sha1") -> Iterator[Path]:
    """Make an empty bare repository, which has no settings or hooks from anyone else."""
    with tempfile.TemporaryDirectory(prefix="git-", dir=inside) as name:
        output(Path(name), "init", "--bare", "--template=", f"--object-format={object_format}")
        yield Path(name)


def unignored_paths(real: Path) -> set[str]:
    """List the files of a real folder that git tracks or does not ignore, and their folders.

    A repository inside the folder, such as a submodule, is listed by its own rules.
    """
    with _ignore_rules(real, trusted=True) as env:
        words = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        result = run(real, *words, env=env, operator=True)
    if b"could not open directory" in result.stderr:  # Git only warns of this.
        folder = os.fsdecode(result.stderr.partition(b"could not open directory '")[2])
        path = listing.shown(folder.partition("': ")[0])
        raise Conflict(Text("Sayso has no permission to read {path}.", path=path))
    paths = {name.removesuffix("/") for name in _names(checked(result))}
    for path, status in list(listing.look_up(real, paths)):
        if listing.Entry(status.st_mode).is_folder and os.path.lexists(real / path / ".git"):
            paths |= {f"{path}/{inner}" for inner in unignored_paths(real / path)}
    return listing.with_parents(paths)


def ignored(folder: Path, paths: Collection[str], *, trusted: bool) -> set[str]:
    """Return those of the paths that the folder's ignore rules cover. They need not exist.

    In a folder that is not `trusted`, only the `.gitignore` files are read.
    """
    if not paths or not is_installed():
        return set()
    # Git refuses a path that lies beyond a link. An inner repository has rules of its own.
    links, repositories = set[str](), set[str]()
    for path, status in listing.look_up(folder, listing.with_parents(paths) - _leaves(paths)):
        if not listing.Entry(status.st_mode).is_folder:
            links.add(path)
        elif trusted and os.path.lexists(folder / path / ".git"):
            repositories.add(path)
    asked = [path for path in paths if links.isdisjoint(listing.parents(path))]
    with _ignore_rules(folder, trusted=trusted) as env:
        data = b"".join(b"./" + os.fsencode(path) + b"\0" for path in asked)
        words = ("check-ignore", "--no-index", "-z", "--stdin")
        result = run(folder, *words, data=data, env=env, operator=trusted, seconds=IGNORE_SECONDS)
        found = {name.removeprefix("./") for name in _names(checked(result, 1))}
        if found and not env:  # A tracked file is never ignored.
            found -= set(_names(output(folder, "ls-files", "-z", "--cached")))
    for top in repositories:
        inner = [path.removeprefix(f"{top}/") for path in asked if path.startswith(f"{top}/")]
        found |= {f"{top}/{path}" for path in ignored(folder / top, inner, trusted=True)}
    return found


@contextlib.contextmanager
def _ignore_rules(folder: Path, *, trusted: bool) -> Iterator[dict[str, str]]:
    """Yield the variables that lend a folder a scratch repository, unless it can use its own.

    A repository further up does not count if it ignores the whole folder, as one for the files in a
    home folder may.
    """
    if trusted:
        inside = line(folder, "rev-parse", "--show-prefix")
        if inside == "" or (inside and run(folder, "check-ignore", "-q", ".").returncode == 1):
            yield {}
            return
    with scratch_repository() as repository:
        yield {"GIT_DIR": str(repository), "GIT_WORK_TREE": str(folder)}


def _leaves(paths: Iterable[str]) -> set[str]:
    """Return the paths that no other of the paths lies in."""
    paths = set(paths)
    return paths - listing.with_parents(path.rpartition("/")[0] for path in paths)


def _names(data: bytes) -> list[str]:
    return [os.fsdecode(name) for name in data.split(b"\0") if name]
