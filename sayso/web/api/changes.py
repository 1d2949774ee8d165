"""Routes to see and to undo what a session's last run changed in its workspace."""

from functools import partial

from pydantic import Field

from sayso.runtime.approvals.guard import Asker
from sayso.runtime.core import views
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.states import Status
from sayso.runtime.queries import lookup
from sayso.runtime.runs.submissions import Submission
from sayso.web import schemas
from sayso.web.api.chat import SESSION, Name
from sayso.web.auth import caller, read_as_caller
from sayso.web.http import Body, Envelope, engine, envelope
from sayso.web.router import Routes
from sayso.web.schemas import Schema

routes = Routes("changes", SESSION)


class Undo(Body):
    client_message_id: Name | None = Field(None, description="Makes a repeated request harmless.")


class Diff(Schema):
    run_id: str | None = Field(description="Null if no run has changed a file.")
    files: list[str]
    applied: int = Field(description="How many of the files were applied to the real folder.")
    hidden: int = Field(description="How many ignored files, or files of git's own, changed too.")
    diff: str


@routes.get("/diff")
async def diff(agent_id: int, session_id: str) -> Envelope[Diff]:
    """Show the changes of the last run that changed any file."""
    session = await read_as_caller(lookup.session, session_id, agent_id)
    agent, config = (
        await engine().read(lambda tx: lookup.session_agent(tx, session)),
        engine().config,
    )
    if session.workspace and session.workspace not in config.workspaces.for_tenant(session.tenant):
        raise Conflict("The session's workspace is no longer in the settings.")
    asker = Asker(caller(), session.agent_id, agent.name if agent else "")
    last = await config.snapshots.last_changes(
        config.workspaces.area(session.folder, session.workspace),
        config.secrets.mask,
        partial(engine().guard.may_read, [asker]),
    )
    view = {"runId": last.run_id, "files": last.paths, "diff": last.diff}
    return envelope(view | {"applied": last.applied, "hidden": last.hidden})


@routes.post("/undo")
async def undo(agent_id: int, session_id: str, body: Undo) -> Envelope[schemas.Run]:
    """Take back those changes, in a run of its own. A second undo brings them back.

    The run is paused for an approval if the changes were applied to a real folder. The status is
    409 if nothing could be undone.
    """
    submission = Submission(
        sender=caller(),
        agent=agent_id,
        session_id=session_id,
        content="/undo",
        client_message_id=body.client_message_id,
        graph="undo",
    )
    run = await engine().streams.result(await engine().submit_local(submission))
    if run.status == Status.FAILED:
        raise Conflict(str(run.error))
    return envelope(views.run(run))
