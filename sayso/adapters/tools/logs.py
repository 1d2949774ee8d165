"""The paths and the text of logs, which hold the whole output of a conversation's commands.

The file tools call a log `/logs/NAME.log`, as the sandbox does, and also accept its real path.
"""

import posixpath
from pathlib import Path

from sayso.runtime.ports.tool import ToolContext, ToolError

FOLDER = Path("/logs")
MAX_BYTES = 128 * 2**20  # Twice the default limit on a command's output.


def log_path(path: str, context: ToolContext) -> Path | None:
    """Return `/logs` or `/logs/NAME.log` if the path names one of them, and otherwise None."""
    if context.area is None or not path.startswith("/"):
        return None
    given, real = Path(posixpath.normpath(path)), context.area.logs
    spellings = [real, real.resolve()]
    if not given.is_relative_to(context.workspace):  # The workspace itself could be in /logs.
        spellings.append(FOLDER)
    if (folder := next(filter(given.is_relative_to, spellings), None)) is None:
        return None
    if given != folder and (given.parent != folder or given.suffix != ".log" or "\0" in path):
        raise ToolError(f"{path} is not a log. A log's path is {FOLDER}/NAME.log.")
    return FOLDER / given.relative_to(folder)


def decode(data: bytes) -> str:
    """Decode a command's output, which is UTF-8 but may have any bytes in between."""
    return data.decode(errors="replace").replace("\r\n", "\n")
