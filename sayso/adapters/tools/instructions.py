"""Reads a workspace's AGENTS.md, with the same confinement as the file tools."""

import os
from pathlib import Path

from sayso.adapters import documents
from sayso.adapters.tools.confinement import Protected, confine
from sayso.runtime.core import folders
from sayso.runtime.core.i18n import Text
from sayso.runtime.ports.instructions import FILE_NAME, UnusableInstructions
from sayso.runtime.ports.tool import ToolError

# Far more than is used in any encoding, so that a secret at the end of the used part is whole.
READ_BYTES = 256 * 1024


def read_instructions(protected: Protected, folder: Path) -> tuple[str, str] | None:
    """The `ReadInstructions` port."""
    if not os.path.lexists(folder / FILE_NAME):
        return None
    try:
        path = confine(FILE_NAME, folder)
        protected.check(folder, path, writing=False)
    except ToolError:
        path = Path()
    # A link to a file such as `.env` would send that file to the model with every request.
    if path.suffix.lower() != ".md":
        raise UnusableInstructions(
            Text("It is a link to something other than a Markdown file of the workspace.")
        )
    try:
        with folders.open_file(folder, path.parts) as file:
            data = file.read(READ_BYTES)
        return str(path), documents.without_note(documents.plain_text(data))
    except OSError as error:
        raise UnusableInstructions(
            Text("It cannot be read ({error}).", error=error.strerror)
        ) from None
    except documents.Unreadable as error:
        raise UnusableInstructions(str(error)) from None
