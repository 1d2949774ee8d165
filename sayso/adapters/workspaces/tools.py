"""The tools that apply a copy's work, update a copy, and undo a run."""

from typing import TYPE_CHECKING

from pydantic import Field

from sayso.adapters.workspaces.proposals import MergeConflict, names
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.values import Json, Proposal
from sayso.runtime.core.workspaces import WorkArea, count_files
from sayso.runtime.ports.snapshots import APPLY_CONFLICT, APPLY_TOOL, UNDO_TOOL, UPDATE_TOOL
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

if TYPE_CHECKING:
    from sayso.adapters.workspaces.service import LocalSnapshots

SECONDS = 1800  # The first snapshot of a large folder, or its `setup`, can take minutes.
COMMITS_LISTED = 5


class ApplyArguments(Arguments):
    summary: str = Field(min_length=1, max_length=2000, description="What changed, and why")


class UpdateArguments(Arguments):
    rebuild: bool = Field(False, description="Make a new copy and run its setup again")


class ApplyChanges(TypedTool[ApplyArguments]):
    outside, timeout, workspace_use = False, SECONDS, "reads"

    def __init__(self, snapshots: "LocalSnapshots") -> None:
        about = "Ask a person to approve your changes, and apply them to the real project."
        super().__init__(APPLY_TOOL, about, ApplyArguments, repeatable=True)
        self.snapshots = snapshots

    def is_offered_in(self, area: WorkArea) -> bool:
        return area.kind == "copy"

    def briefing(self, context: ToolContext) -> str:
        if not (context.area and context.area.kind == "copy"):
            return ""
        return (
            "You work in a private copy of a project, so edit files and run commands freely. Your "
            "changes reach the real project only through apply_changes: call it once, when the "
            "work is done and checked."
        )

    def inspect(self, arguments: ApplyArguments, context: ToolContext) -> CallInfo:
        name, proposal = _name_of_copy(context), context.proposal
        summary = _describe_apply(proposal, name, arguments.summary) if proposal else None
        paths = proposal.paths if proposal else ()
        return CallInfo(arguments.model_dump(), summary=summary, applies=paths)

    async def propose(self, arguments: Json, context: ToolContext) -> Proposal:
        try:
            return await self.snapshots.propose_apply(context)
        except MergeConflict as conflict:
            raise _advice(conflict) from None

    async def diff(self, arguments: Json, context: ToolContext) -> str | None:
        return await self.snapshots.diff_of_proposal(context)

    async def call(self, arguments: ApplyArguments, context: ToolContext) -> str:
        try:
            await self.snapshots.carry_out(context)
        except MergeConflict as conflict:
            raise _advice(conflict) from None
        assert context.proposal
        text = f"Applied the changes to {count_files(context.proposal.files)} in the real project."
        if branch := context.proposal.branch:
            text += f" Your commits are on its new branch {branch}, which is not checked out."
        return text


class UpdateCopy(TypedTool[UpdateArguments]):
    outside, timeout, workspace_use = False, SECONDS, "reads"

    def __init__(self, snapshots: "LocalSnapshots") -> None:
        about = "Merge other people's changes from the real project into your copy."
        super().__init__(UPDATE_TOOL, about, UpdateArguments, repeatable=True)
        self.snapshots = snapshots

    def is_offered_in(self, area: WorkArea) -> bool:
        return area.kind == "copy"

    def inspect(self, arguments: UpdateArguments, context: ToolContext) -> CallInfo:
        name = _name_of_copy(context)
        if arguments.rebuild:
            summary = Text("Replace the copy of {name}, and lose its ignored files.", name=name)
        else:
            summary = Text("Update the copy of {name} from the real folder.", name=name)
        return CallInfo(arguments.model_dump(), summary=summary, contained=not arguments.rebuild)

    async def call(self, arguments: UpdateArguments, context: ToolContext) -> str:
        if arguments.rebuild:
            await self.snapshots.rebuild(context)
            return "Made a new copy of the real project."
        plan = await self.snapshots.update(context)
        paths = [change.path for change in plan.changes if not change.is_of_folder]
        text = f"Updated {names(paths)}." if paths else "No file in your copy has changed."
        if plan.conflicts:
            text += (
                f" Conflicts: {names(plan.conflicts)}. A text file now has <<<<<<< markers, which "
                "you must resolve before you apply. Any other file keeps your version, which "
                "would replace the other person's."
            )
        return text


class UndoChanges(TypedTool[Arguments]):
    """The call that `/undo` makes. No model is offered it."""

    outside, timeout, workspace_use = False, SECONDS, "changes"

    def __init__(self, snapshots: "LocalSnapshots") -> None:
        super().__init__(UNDO_TOOL, "Undo the last run's changes.", Arguments, repeatable=True)
        self.snapshots = snapshots

    def inspect(self, arguments: Arguments, context: ToolContext) -> CallInfo:
        if not ((proposal := context.proposal) and proposal.is_real):
            return CallInfo({}, harmless=True, summary=Text("Undo the last run's changes."))
        summary = Text(
            "Undo the last run's changes to {files} in the real folder of {name}.",
            files=count_files(proposal.files),
            name=_name_of_copy(context),
        )
        return CallInfo({}, summary=summary, applies=proposal.paths)

    async def propose(self, arguments: Json, context: ToolContext) -> Proposal:
        return await self.snapshots.propose_undo(context)

    async def diff(self, arguments: Json, context: ToolContext) -> str | None:
        return await self.snapshots.diff_of_proposal(context)

    async def call(self, arguments: Arguments, context: ToolContext) -> str:
        await self.snapshots.carry_out(context)
        return "The changes were undone."


def _name_of_copy(context: ToolContext) -> str:
    if not ((area := context.area) and area.kind == "copy" and area.named):
        raise ToolError("This conversation does not work in a private copy, so this is not needed.")
    return area.named.name


def _describe_apply(proposal: Proposal, name: str, summary: str) -> Text:
    files = count_files(proposal.files)
    parts = [Text("Change {files} in the real folder of {name}.", files=files, name=name)]
    if proposal.branch:
        subjects = [f"“{subject}”" for subject in proposal.commits[:COMMITS_LISTED]]
        if more := len(proposal.commits) - len(subjects):
            subjects.append(f"+{more}")
        listed = ", ".join(subjects)
        branch = proposal.branch
        parts.append(
            Text("Add the branch {branch}, with {commits}.", branch=branch, commits=listed)
        )
    if proposal.only_in_commits:
        parts.append(Text("The commits hold further changes, which are shown after the diff."))
    if proposal.left_behind:
        files = count_files(proposal.left_behind)
        parts.append(Text("Left behind, as ignored or attached: {files}.", files=files))
    return Text("{facts}\nThe agent says: “{summary}”", facts=sentences(*parts), summary=summary)


def _advice(conflict: MergeConflict) -> ToolError:
    return ToolError(
        f"{APPLY_CONFLICT}: someone has also changed {conflict.paths} in "
        "the real project. Call update_copy, resolve the conflicts, and call apply_changes again."
    )
