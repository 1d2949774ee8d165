"""The route that receives webhooks from chat platforms."""

from typing import Any

from quart import abort, current_app, request

from sayso.runtime.core.errors import NotFound
from sayso.web import auth
from sayso.web.http import MAX_BODY_BYTES, Bare, Bytes, engine
from sayso.web.router import Routes

routes = Routes("channels", "/api/v1")


@routes.post("/channels/<channel>/events")
@auth.public
async def take_event(channel: str, body: Bytes) -> Bare[dict[str, Any]]:
    """Receive an event from Telegram or Slack, and respond once it is stored.

    The platform's secret token or signature takes the place of a bearer token.
    """
    if channel not in current_app.config["HOOKED"]:
        raise NotFound("No channel of that name has `webhook = true`.")
    headers = {name.lower(): value for name, value in request.headers.items()}
    status, text = await engine().node.webhook(channel, headers, await body.read(MAX_BODY_BYTES))
    if status != 200:
        abort(status, text)
    # The body may have to be empty, because Slack shows a command's response to its sender.
    return Bare(text, content_type="application/json" if text else "text/plain")
