"""Telegram and Slack, when they post their events to the bot."""

import asyncio
import hmac
import json
import re
import time
from urllib.parse import urlencode

import aiohttp

from tests.fakes.slack import FakeSlack
from tests.fakes.telegram import FakeTelegram, bad

SIGNING_SECRET = "fake-slack-signing-secret"
RETRY_SECONDS = 0.02


class _Posting:
    def __init__(self):
        super().__init__()
        self.hook = ""  # The bot's address.
        self.statuses = []  # Of the bot's answers; 0 for none.
        self.reachable = True

    async def __aenter__(self):
        self._pump = asyncio.create_task(self._keep_posting())
        return await super().__aenter__()

    async def __aexit__(self, *exc):
        self._pump.cancel()
        await super().__aexit__(*exc)

    async def post(self, body, headers):
        status, text = 502, ""
        try:
            if self.reachable:
                async with aiohttp.request("POST", self.hook, data=body, headers=headers) as answer:
                    status, text = answer.status, await answer.text()
        except aiohttp.ClientError:
            status = 0
        self.statuses.append(status)
        self._notify()
        return status, text

    async def _keep_posting(self):
        while True:
            await self.until(lambda: self.hook and self.unacknowledged, None)
            if not await self._post_some():
                await asyncio.sleep(RETRY_SECONDS)


class PostingTelegram(_Posting, FakeTelegram):
    def __init__(self):
        super().__init__()
        self._secret, self._error = "", {}

    def signed(self, body):
        return {"Content-Type": "application/json", "X-Telegram-Bot-Api-Secret-Token": self._secret}

    async def _post_some(self):
        update = self._updates[0]
        status, _ = await self.post(body := json.dumps(update), self.signed(body))
        if status != 200:
            message = f"Wrong response from the webhook: {status}"
            self._error = {"last_error_date": int(time.time()), "last_error_message": message}
        elif update in self._updates:
            self._updates.remove(update)
        self._notify()
        return status == 200

    def _set_webhook(self, request, form):
        if form["url"] and not re.fullmatch(r"[\w-]{1,256}", form["secret_token"], re.ASCII):
            raise bad("secret token contains unallowed characters")
        if "drop_pending_updates" in form or form.get("max_connections", "1") != "1":
            raise bad("this would lose or reorder updates")
        self.hook, self._secret = form["url"], form.get("secret_token")
        self.webhook = bool(self.hook)
        self._wanted = json.loads(form.get("allowed_updates", "[]"))
        return True

    def _describe_webhook(self, request, form):
        return {"url": self.hook, "pending_update_count": len(self._updates), **self._error}

    def _more_methods(self):
        return {
            "setWebhook": self._set_webhook,
            "deleteWebhook": lambda request, form: self._set_webhook(request, form | {"url": ""}),
        }


class PostingSlack(_Posting, FakeSlack):
    @property
    def online(self):
        return bool(self.hook) or super().online

    def signed(self, body, at=None):
        stamp = str(int(at or time.time()))
        signature = hmac.digest(SIGNING_SECRET.encode(), f"v0:{stamp}:{body}".encode(), "sha256")
        kind = "json" if body.startswith("{") else "x-www-form-urlencoded"
        return {
            "Content-Type": f"application/{kind}",
            "X-Slack-Request-Timestamp": stamp,
            "X-Slack-Signature": f"v0={signature.hex()}",
        }

    async def _deliver(self, frame):
        await super()._deliver(frame)
        self._notify()

    async def _post_some(self):
        for key, envelope in list(self._pending.items()):
            body = json.dumps(envelope["payload"])
            if envelope["type"] != "events_api":
                clicked = envelope["type"] == "interactive"
                body = urlencode({"payload": body} if clicked else envelope["payload"])
            status, text = await self.post(body, self.signed(body))
            if status != 200:
                return False
            if text:
                self.violations.append(f"Slack would show {text!r}")
            self._pending.pop(key, None)
            self._notify()
        return True
