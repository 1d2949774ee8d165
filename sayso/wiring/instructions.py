"""Build the reader of the workspaces' AGENTS.md files."""

from functools import partial

from sayso.adapters.tools.confinement import Protected
from sayso.adapters.tools.instructions import read_instructions
from sayso.config import Settings
from sayso.runtime.ports.instructions import ReadInstructions
from sayso.wiring.private_paths import private_paths


def instructions_reader(settings: Settings) -> ReadInstructions | None:
    if not settings.workspaces:
        return None
    return partial(read_instructions, Protected(private_paths(settings)))
