"""Routes for chat platforms: their webhooks, and the messages that the bot did not answer."""

from typing import Annotated, Any

from pydantic import Field
from quart import abort, request

from sayso.runtime.chats import unanswered
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.records import Silence
from sayso.runtime.core.values import iso_time
from sayso.runtime.queries.lookup import MAX_LISTED
from sayso.web import auth
from sayso.web.http import MAX_BODY_BYTES, Bare, Bytes, Envelope, engine, envelope
from sayso.web.pagination import Limit
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("channels", "/api/v1")

ChatId = Annotated[
    str | None, Field(max_length=200, description="`CHANNEL:CHAT_ID`, or a channel's name.")
]
PersonId = Annotated[str | None, Field(max_length=200, description="`CHANNEL:ID` of the sender.")]


class UnansweredMessage(Schema):
    chat: str
    thread: str | None
    message_id: str
    person: str
    reason: Silence
    explanation: str
    sent_at: Timestamp


@routes.get("/unanswered")
async def list_unanswered(
    chat: ChatId = None, person: PersonId = None, limit: Limit = MAX_LISTED
) -> Envelope[list[UnansweredMessage]]:
    """List the latest chat messages that the bot did not answer, with the reasons. For admins."""
    rows = await auth.read_as_caller(unanswered.latest, limit, chat, person)
    return envelope(
        [
            {
                "chat": f"{row.channel}:{row.chat}",
                "thread": row.thread,
                "messageId": row.message_id,
                "person": row.person_id,
                "reason": row.reason,
                "explanation": str(unanswered.explain(row.reason)),
                "sentAt": iso_time(row.sent_at),
            }
            for row in rows
        ]
    )


@routes.post("/channels/<channel>/events")
@auth.public
async def take_event(channel: str, body: Bytes) -> Bare[dict[str, Any]]:
    """Receive an event from Telegram or Slack, and respond once it is stored.

    The platform's secret token or signature takes the place of a bearer token.
    """
    if not ((managed := engine().node.channels.get(channel)) and managed.has_webhook):
        raise NotFound("No channel of that name has `webhook = true`.")
    headers = {name.lower(): value for name, value in request.headers.items()}
    status, text = await engine().node.webhook(channel, headers, await body.read(MAX_BODY_BYTES))
    if status != 200:
        abort(status, text)
    # The body may have to be empty, because Slack shows a command's response to its sender.
    return Bare(text, content_type="application/json" if text else "text/plain")
