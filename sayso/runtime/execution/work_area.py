"""A turn's state in memory about the folder that it works in."""

from dataclasses import dataclass, replace

from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text, as_text
from sayso.runtime.core.values import ChangedFiles
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.snapshots import Snapshots


@dataclass(slots=True)
class AreaInUse:
    assigned: WorkArea  # The area that the session's workspace names.
    may_update: bool  # Whether a copy without work is brought up to date when it is first used.
    is_open: bool = False
    # Why the copy could not be made. The turn then works in the real folder, and every call asks.
    no_copy: Text | None = None
    problem: str | None = None  # Why the latest snapshot could not be taken.
    has_turn: bool = False  # Whether the run has the writer's turn, and its copy is set up.
    has_watched: bool = False  # Whether a snapshot was taken after one of this turn's calls.
    changed: ChangedFiles | None = None

    @property
    def area(self) -> WorkArea:
        """The area in which the turn's tools work."""
        if self.no_copy and self.assigned.named:
            return replace(self.assigned, kind="shared", path=self.assigned.named.path)
        return self.assigned

    @property
    def why_not_contained(self) -> Text | None:
        if self.no_copy or not self.problem:
            return self.no_copy
        why, name = as_text(self.problem), self.assigned.name
        if name:
            return Text(
                "This cannot be undone, as the workspace {name} has no checkpoint. {why}",
                name=name,
                why=why,
            )
        return Text("This cannot be undone, as this folder has no checkpoint. {why}", why=why)

    async def open(self, snapshots: Snapshots) -> None:
        """Make the private copy, if the area is one and this is its first use."""
        if self.is_open or self.assigned.kind != "copy":
            return
        try:
            await snapshots.open_copy(self.assigned, update=self.may_update)
        except Conflict as reason:
            self.no_copy = Text(
                "The workspace {name} could not be copied, so this uses its real folder. {why}",
                name=self.assigned.name,
                why=as_text(reason),
            )
            self.problem = str(reason)
        self.is_open = True
