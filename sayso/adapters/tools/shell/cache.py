"""A workspace's package cache, which is the home folder of its `setup` command.

Other commands can only read it. They have an empty home folder for what their tools must write, and
variables that point those tools at what `setup` has installed.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections import Counter
from pathlib import Path

from sayso.runtime.core import folders
from sayso.runtime.ports.tool import ToolError

SANDBOX_CACHE = Path("/cache")
PROGRAM_FOLDERS = (".local/bin", ".cargo/bin", "go/bin")
# The folders that tools need when they run, and can use without writing to them.
_INSTALLED = {
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
    "PYTHONUSERBASE": ".local",
    "CARGO_HOME": ".cargo",
    "RUSTUP_HOME": ".rustup",
    "GOMODCACHE": "go/pkg/mod",
    "COREPACK_HOME": ".cache/node/corepack",
    "PLAYWRIGHT_BROWSERS_PATH": ".cache/ms-playwright",
}
# Each copy needs its own environment, with its own files.
_IN_THE_COPY = {
    "POETRY_VIRTUALENVS_IN_PROJECT": "true",
    "PIPENV_VENV_IN_PROJECT": "1",
    "UV_LINK_MODE": "copy",
}
# These make tools use what is installed, instead of failing to check for something newer.
_OFFLINE = {
    "UV_OFFLINE": "1",
    "UV_NO_SYNC": "1",
    "npm_config_offline": "true",
    "CARGO_NET_OFFLINE": "true",
    "GOPROXY": "off",
}


def setup_variables(seen_at: Path) -> dict[str, str]:
    installed = {name: str(seen_at / folder) for name, folder in _INSTALLED.items()}
    return {"HOME": str(seen_at), **installed, **_IN_THE_COPY}


def command_variables(cache: Path, seen_at: Path, *, online: bool) -> dict[str, str]:
    installed = {
        n: str(seen_at / path) for n, path in _INSTALLED.items() if (cache / path).is_dir()
    }
    return installed | _IN_THE_COPY | ({} if online else _OFFLINE)


def separate_hard_links(copy: Path) -> None:
    """Give the copy its own version of each file that also has a name outside it.

    Package managers link files from their cache, so writing to one would change the cache. The
    kernel refuses such links where the cache is a mount of its own.
    """
    try:
        _separate(copy)
    except OSError as error:
        raise ToolError(f"The copy may share files with the package cache: {error}.") from None


def _separate(copy: Path) -> None:
    def unreadable(parts: folders.Parts) -> None:
        raise PermissionError(errno.EACCES, "Permission denied", "/".join(parts))

    linked = [
        (copy.joinpath(*parts), status)
        for parts, status in folders.walk(copy, (), unreadable)
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1
    ]
    names_inside = Counter(status.st_ino for _, status in linked)
    for path, status in linked:
        if names_inside[status.st_ino] < status.st_nlink:
            descriptor, draft = tempfile.mkstemp(dir=path.parent)
            os.close(descriptor)
            shutil.copy2(path, draft)
            Path(draft).replace(path)
