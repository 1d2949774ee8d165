"""Files of a Bot API server in `--local` mode, which answers with a path on its own disk.

Such a path is `DIRECTORY/TOKEN/KIND/NAME`. Only files in that place, inside a folder that is named
after the bot's token, are read, so that a server cannot name any other file on this machine.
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
    # The server writes `~` for the colon where the file system has none.
    if len(parts) < 4 or parts[-3] not in (token, token.replace(":", "~")) or ".." in parts:
        raise Unfetchable("The Bot API server named a file outside the bot's own folder.")
    return "/".join(parts[-2:])


def read(path: str, limit: int) -> bytes | None:
    """None if this machine has no such plain file. No link below `DIRECTORY` is followed."""
    whole = PurePosixPath(path)
    flags, opened = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, None
    try:
        with ExitStack() as closing:
            for name in (str(whole.parents[1]), *whole.parts[-2:]):
                opened = os.open(name, flags, dir_fd=opened)
                closing.callback(os.close, opened)
            if opened is None or not stat.S_ISREG((found := os.fstat(opened)).st_mode):
                return None
            if found.st_size > limit:
                raise too_large(limit)
            with open(opened, "rb", closefd=False) as file:
                return file.read(found.st_size)
    except (OSError, ValueError):
        return None
