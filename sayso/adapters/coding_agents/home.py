"""A coding agent's home folder, and Sayso's note of the session in it. Use a thread for these."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from sayso.adapters.workspaces.objects import replace_file
from sayso.runtime.core.values import digest
from sayso.runtime.core.workspaces import CODING_AGENTS
from sayso.runtime.ports.coding_process import Bookmark
from sayso.runtime.ports.tool import ToolContext

SANDBOX_HOME = Path("/home/agent")


@dataclass(frozen=True, slots=True)
class SavedSession:
    id: str  # The agent's own id for it.
    bookmark: Bookmark


_SAVED = TypeAdapter(SavedSession)


@dataclass(frozen=True, slots=True)
class Home:
    path: Path  # Only the agent's own sandbox mounts it.

    @classmethod
    def of(cls, name: str, context: ToolContext) -> Self:
        assert context.area  # Every run has one.
        return cls(context.area.state / CODING_AGENTS / context.session_id / digest(name)[:16])

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def session(self) -> SavedSession | None:
        try:
            return _SAVED.validate_json(self._note.read_bytes())
        except (OSError, ValueError):  # The agent then gets a new session, with the history.
            return None

    def save(self, session: SavedSession) -> None:
        replace_file(self._note, _SAVED.dump_json(session))

    @property
    def _note(self) -> Path:
        return self.path.with_suffix(".json")
