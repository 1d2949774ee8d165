"""Read files from a Bot API server in `--local` mode, which returns paths on its own disk.

Such a path is `DIRECTORY/TOKEN/KIND/NAME`. Only a path of that form, with this bot's token, is
read, so that a server cannot name any other file on this machine.
"""

import os
import stat
from contextlib import ExitStack
from pathlib import PurePosixPath

from sayso.channels.files import too_large
from sayso.runtime.ports.services import Unfetchable


def inside_bot_folder(path: str, token: str) -> str:
    """The `KIND/NAME` at the end of a path. Raises `Unfetchable` if the path has another form."""
    parts = PurePosixPath(path).parts
    # The server writes `~` for the colon on file systems that do not allow colons.
    if len(parts) < 4 or parts[-3] not in (token, token.replace(":", "~")) or ".." in parts:
        raise Unfetchable("The Bot API server named a file outside the bot's own folder.")
    return "/".join(parts[-2:])


def read(path: str, limit: int) -> bytes | None:
    """Read a regular file, or return None. No symbolic link below `DIRECTORY` is followed."""
    full_path = PurePosixPath(path)
    flags, descriptor = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, None
    try:
        with ExitStack() as closing:
            for name in (str(full_path.parents[1]), *full_path.parts[-2:]):
                descriptor = os.open(name, flags, dir_fd=descriptor)
                closing.callback(os.close, descriptor)
            if descriptor is None or not stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
                return None
            if found.st_size > limit:
                raise too_large(limit)
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(found.st_size)
    except (OSError, ValueError):
        return None
