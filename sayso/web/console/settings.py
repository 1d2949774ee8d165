"""The console page that reloads the settings file."""

from sayso.runtime.core.values import Json
from sayso.runtime.ports.cluster import SETTINGS
from sayso.web.api.settings import reloader
from sayso.web.auth import caller
from sayso.web.console.pages import page
from sayso.web.http import engine


@page("/settings", admins=True)
async def settings() -> Json:
    status, this_node = await reloader().status(caller()), engine().node
    others = (node for node in this_node.nodes if node.id != this_node.id)
    failed = {node.name: node.problems[SETTINGS] for node in others if SETTINGS in node.problems}
    return {"status": status, "failed_nodes": failed}
