"""Routes to compare the settings file with the settings in force, and to reload it."""

from typing import cast

from pydantic import Field
from quart import current_app

from sayso.runtime.core.values import iso_time
from sayso.runtime.ports.settings import Reloader
from sayso.web.auth import caller
from sayso.web.http import Envelope, envelope
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("settings", "/api/v1")


class Reloaded(Schema):
    changed: list[str] = Field(description="The keys that differed, such as `models.spare`.")
    needs_restart: list[str] = Field(description="The keys that only a restart can change.")


class SettingsStatus(Reloaded):
    file: str | None
    loaded_at: Timestamp
    problem: str | None = Field(description="Why the file cannot be loaded.")


def reloader() -> Reloader:
    return cast(Reloader, current_app.extensions["reloader"])


@routes.get("/settings")
async def read_settings_status() -> Envelope[SettingsStatus]:
    """Compare this node's settings file with those in force. For the default tenant's admins."""
    status = await reloader().status(caller())
    return envelope(
        {"file": status.file, "loadedAt": iso_time(status.loaded_at), "problem": status.problem}
        | {"changed": status.changed, "needsRestart": status.needs_restart}
    )


@routes.post("/settings/reload")
async def reload_settings() -> Envelope[Reloaded]:
    """Reload the settings file. An error in it changes nothing. For the default tenant's admins."""
    outcome = await reloader().reload(caller())
    return envelope({"changed": outcome.changed, "needsRestart": outcome.needs_restart})
