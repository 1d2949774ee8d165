"""The port for snapshots of workspaces, which make private copies, `/diff` and `/undo` possible.

Users know a snapshot as a *checkpoint*. In the code, that word means the saved state of a run.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from sayso.runtime.core.values import ChangedFiles
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.tool import Tool, ToolContext

APPLY_TOOL, UNDO_TOOL, UPDATE_TOOL = "apply_changes", "undo_changes", "update_copy"
APPLY_CONFLICT = "Nothing was applied, because of a conflict"  # How that result begins.


@dataclass(frozen=True, slots=True)
class Author:
    """The run that changes are attributed to. A sub-agent's changes are its caller's."""

    run_id: str
    conversation: str
    person_id: str

    @classmethod
    def of(cls, context: ToolContext) -> "Author":
        assert context.area  # Every call in a run has one.
        return cls(context.task_id, context.area.conversation, context.person.id)


@dataclass(slots=True)
class CallWatch:
    problem: str | None  # Once the call has ended: why further changes could not be undone.


@dataclass(frozen=True, slots=True)
class LastChanges:
    """What the last run that changed any files in a conversation's work area has changed."""

    run_id: str | None = None  # None if no run has changed a file.
    paths: tuple[str, ...] = ()
    applied: int = 0  # How many of the paths it applied to the real folder.
    hidden: int = 0  # How many ignored files, and files of git's own, it changed as well.
    diff: str = ""


@dataclass(frozen=True, slots=True)
class AllChanges:
    """What all of a conversation's runs have changed in its work area, as it is now."""

    files: Mapping[str, str] = field(default_factory=dict)  # A digest of each, by its path.
    hidden: int = 0  # How many ignored files, and files of git's own, they changed as well.
    hidden_digest: str = ""
    is_complete: bool = True  # False if some run's changes could not be recorded.


@dataclass(frozen=True, slots=True)
class StoredCopy:
    area: WorkArea
    used_at: float
    warned_at: float | None


class Snapshots(Protocol):
    """Keeps the snapshots and the private copies. A method that fails raises `Conflict`."""

    undo_tool: Tool

    async def open_copy(self, area: WorkArea, *, update: bool) -> None:
        """Make a private copy if it is missing. With `update`, refresh one that holds no work."""

    async def set_up(self, context: ToolContext) -> None:
        """Run a copy's `setup`, unless that has been done. Raises `ToolError` if it fails."""

    async def take(self, area: WorkArea) -> str | None:
        """Take a snapshot. If that is not possible, return the reason."""

    def watch(
        self, area: WorkArea, author: Author, problem: str | None
    ) -> AbstractAsyncContextManager[CallWatch]:
        """Record the changes that the block makes. `problem` is what `take` has just returned."""

    async def changed_files(self, area: WorkArea, run_id: str) -> ChangedFiles | None: ...

    async def last_changes(
        self, area: WorkArea, mask: Callable[[str], str], may_show: Callable[[str], bool]
    ) -> LastChanges:
        """Describe the last changes. A file's content is included only if `may_show` its path."""

    async def all_changes(self, area: WorkArea) -> AllChanges: ...

    async def recover(self) -> None:
        """Roll back any write to a real folder that a crash interrupted."""

    async def sweep(self) -> None:
        """Delete the stored contents that are no longer needed."""

    async def copies(self) -> list[StoredCopy]: ...

    async def has_work(self, area: WorkArea) -> bool:
        """Whether a copy has changes or commits that were never applied."""

    async def note_warning(self, area: WorkArea) -> None:
        """Record that a copy's owner has been told that it will be deleted."""

    async def delete_copy(self, stored: StoredCopy) -> None:
        """Delete a copy, unless it has been used since it was listed."""
