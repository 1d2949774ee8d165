"""Events, clicks and commands over HTTP."""

import asyncio

from slack_bolt.async_app import AsyncApp, AsyncBoltRequest
from slack_sdk.signature import Clock, SignatureVerifier

from sayso.channels import webhook
from sayso.runtime.core import clock


class _Clock(Clock):
    def now(self) -> float:
        return clock.now()


class Hook(webhook.Webhook):
    def __init__(self, signing_secret: str) -> None:
        super().__init__()
        self._verifier = SignatureVerifier(signing_secret, _Clock())

    def refusal(self, headers: webhook.Headers, body: bytes) -> str | None:
        stamp = headers.get("x-slack-request-timestamp", "")[:20]
        if self._verifier.is_valid(body, stamp, headers.get("x-slack-signature")):
            return None
        return "The signature does not fit `signing_secret`, or its time is over 5 minutes off."


async def dispatch(app: AsyncApp, headers: webhook.Headers, body: bytes) -> webhook.Reply:
    request = AsyncBoltRequest(body=body.decode(), headers=dict(headers))
    # Slack hangs up after three seconds. What has its place in the order keeps it.
    response = await asyncio.shield(app.async_dispatch(request))
    if response.status == 404:  # No listener wants it, and a refusal would only bring it again.
        return 200, ""
    return response.status, response.body
