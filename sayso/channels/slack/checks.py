"""`sayso doctor`'s checks of a Slack app.

They open no socket, because Slack would send it some of a running gateway's events.
"""

from collections.abc import AsyncIterator

import yaml

from sayso.channels.port import Misconfigured
from sayso.channels.slack.api import Api
from sayso.channels.slack.chat_discovery import LISTING_SCOPES
from sayso.channels.slack.spec import MANIFEST
from sayso.runtime.core.diagnostics import Finding

ESSENTIAL = {"app_mentions:read", "chat:write", "im:history"}
FOR_GROUPS = {"usergroups:read"}  # `check_group` reports it, if the settings name a user group.
UNLISTED = " So a first message that is sent while Sayso is down may go unanswered."
BOT_TOKEN = "Copy the Bot User OAuth Token, which starts with xoxb-, from OAuth & Permissions."
APP_TOKEN = (
    "Under Basic Information, generate an app-level token with the scope connections:write. "
    "It starts with xapp-. Socket Mode must be on."
)


async def check(api: Api) -> AsyncIterator[Finding]:
    async for finding in _bot(api):
        yield finding
    if not api.app_token:
        yield Finding("ok", "Its events come by webhook. Only Slack can try the signing secret.")
        return
    try:
        await api.call("apps.connections.open")
    except Misconfigured:
        yield Finding("problem", "Slack refused the app token.", APP_TOKEN, key="app_token")
    else:
        yield Finding("ok", "The app token opens Socket Mode.")


async def _bot(api: Api) -> AsyncIterator[Finding]:
    try:
        me = await api.call("auth.test")
    except Misconfigured:
        yield Finding("problem", "Slack refused the bot token.", BOT_TOKEN, key="bot_token")
        return
    if "bot_id" not in me:
        yield Finding("problem", "The bot token is not a bot's.", BOT_TOKEN, key="bot_token")
        return
    yield Finding("ok", f"The bot token is @{me['user']}'s, in {me.get('team', me['team_id'])}.")
    manifest = yaml.safe_load(MANIFEST.read_bytes())
    if api.scopes is None:
        yield Finding("warning", "Slack did not say which scopes the app has.")
    elif missing := set(manifest["oauth_config"]["scopes"]["bot"]) - api.scopes - FOR_GROUPS:
        yield Finding(
            "problem" if missing & ESSENTIAL else "warning",
            f"The app lacks the scope{'s' * (len(missing) > 1)} {', '.join(sorted(missing))}."
            + UNLISTED * bool(missing & LISTING_SCOPES.keys()),
            "Under OAuth & Permissions, add to the Bot Token Scopes, then reinstall the app.",
        )
