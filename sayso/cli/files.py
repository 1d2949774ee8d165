"""Local files for `sayso chat`: reading an attachment, and saving a file that the agent sent."""

import base64
import contextlib
import itertools
import mimetypes
import os
import re
import shlex
from pathlib import Path

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.values import Json


def typed_path(text: str) -> Path:
    """Parse a typed path. It may be quoted or escaped, as when a file is dropped on a terminal."""
    with contextlib.suppress(ValueError, OSError):
        if not Path(text).exists() and len(words := shlex.split(text)) == 1:
            text = words[0]
    # `Path.expanduser` would raise an error on a name like `~notes`.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def attachment(path: Path, limit: int) -> Json:
    try:
        if not path.is_file():
            raise Invalid(f"There is no file {path}.")
        if path.stat().st_size > limit:
            raise Invalid(f"{path} is over the limit of {limit // 2**20} MiB.")
        data = base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise Invalid(f"{path}: {error.strerror}.") from None
    name = os.fsencode(path.name).decode(errors="replace")
    return {"name": name, "mediaType": mimetypes.guess_type(name)[0], "data": data}


def save(folder: Path, name: str, data: bytes) -> Path:
    """Save a file whose name the model chose, and return its path.

    The name is adjusted so that the file stays in the folder, is not hidden, and overwrites
    nothing.
    """
    path = first = folder / (re.sub(r"[^\w .()+,-]", "_", name).lstrip(". -") or "file")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in itertools.count(2):
            with contextlib.suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
                path.write_bytes(data)
                break
            path = first.with_stem(f"{first.stem}-{number}")
    except OSError as error:
        raise Invalid(f"{error.filename or path}: {error.strerror}.") from None
    return path
