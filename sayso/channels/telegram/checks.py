"""`sayso doctor`'s checks of a Telegram bot. They acknowledge no update and change nothing."""

from collections.abc import AsyncIterator

from yarl import URL

from sayso.channels.port import Misconfigured
from sayso.channels.telegram.api import CALL_SECONDS, Api, PollConflict
from sayso.channels.telegram.webhook import delivery_error, is_ours
from sayso.runtime.core.diagnostics import Finding

LISTEN_SECONDS = 4  # Long enough for another poller to reconnect, which would end our poll.


async def check(api: Api, name: str, *, uses_webhook: bool, alone: bool) -> AsyncIterator[Finding]:
    try:
        me = await api.call("getMe")
    except Misconfigured:
        fix = "Send @BotFather /mybots, choose the bot, then API Token. It looks like 123456:ABC…"
        yield Finding("problem", "Telegram refused the token.", fix, key="token")
        return
    yield Finding("ok", f"The token is @{me['username']}'s: https://t.me/{me['username']}")
    if not me.get("can_read_all_group_messages"):
        yield Finding(
            "warning",
            "Privacy mode is on, so in groups the bot may miss mentions. Direct messages work.",
            "Send @BotFather /setprivacy and choose Disable, then remove the bot from each group "
            "and add it again. Or make it an admin of the group.",
        )
    hook = await api.call("getWebhookInfo")
    host, ours = URL(hook["url"]).host, is_ours(hook["url"], name)
    if uses_webhook and ours and not alone and (failed := delivery_error(hook)):
        fix = "Have that address lead to the gateway's port, or correct [server] public_url."
        yield Finding("problem", f"{failed}.", fix)
    elif uses_webhook and ours:
        yield Finding("ok", f"Its webhook is set, at {host}.")
    elif uses_webhook and host:
        yield Finding("warning", f"Its messages go to a webhook at {host}, which a start replaces.")
    elif uses_webhook and alone:
        yield Finding("ok", "It has no webhook yet. The start sets it.")
    elif ours:
        text = f"Its messages go to a Sayso's webhook at {host}, which a start deletes."
        yield Finding("warning", text, "If that Sayso is still in use, make another bot.")
    elif host:
        yield Finding(
            "problem",
            f"Its messages go to a webhook at {host}, so Sayso gets none.",
            "If nothing needs that webhook, open https://api.telegram.org/botTOKEN/deleteWebhook "
            "with the token in place of TOKEN. Otherwise make another bot.",
        )
    elif alone:
        try:  # Without an offset, no pending update is acknowledged.
            await api.call(
                "getUpdates", seconds=LISTEN_SECONDS + CALL_SECONDS, limit=1, timeout=LISTEN_SECONDS
            )
        except PollConflict:
            yield Finding(
                "problem",
                "Another program is polling this bot, and takes its messages.",
                "Stop it. If you cannot find it, send @BotFather /revoke and use the new token.",
            )
