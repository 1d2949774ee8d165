"""The `telegram` channel type: its settings, and how a channel is built from them."""

from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from pydantic import Field, model_validator

from sayso.config.fields import Secret, reveal
from sayso.config.registry import BuiltInOptions, ChannelSpec

if TYPE_CHECKING:
    from sayso.channels.port import Channel


class TelegramOptions(BuiltInOptions):
    token: Secret | None = Field(None, description="For Telegram, the token from @BotFather.")
    webhook: bool = Field(
        False, description="Have Telegram post its updates to /api/v1/channels/NAME/events."
    )

    @model_validator(mode="after")
    def _require_token(self) -> Self:
        if not self.token:
            raise ValueError("telegram needs token")
        return self

    @property
    def uses_webhook(self) -> bool:
        return self.webhook

    def webhook_problem(self, public_url: str | None) -> str | None:
        schemes = "http" if self.api_base else "https://"  # A local Bot API server accepts both.
        if (public_url or "").startswith(schemes):
            return None
        return (
            "set [server] public_url to the https address at which Telegram can reach this gateway"
        )


def create(name: str, options: TelegramOptions, public_url: str | None) -> "Channel":
    from sayso.channels import webhook
    from sayso.channels.telegram.channel import TelegramChannel

    webhook_url = (public_url or "").rstrip("/") + quote(webhook.path(name))
    return TelegramChannel(
        name,
        token=reveal(options.token),
        api_base=options.api_base,
        proxy=reveal(options.proxy) or None,
        webhook_url=webhook_url if options.webhook else None,
    )


SPEC = ChannelSpec(
    "telegram",
    TelegramOptions,
    create,
    variables={"token": "TELEGRAM_BOT_TOKEN"},
    console_options={"token": "secret", "webhook": "switch", "api_base": "address"},
    user_id_pattern=r"-?[0-9]+",
    chat_id_pattern=r"-[0-9]+",
    setup_guides=(Path(__file__).with_name("setup.txt"),),
    module="sayso.channels.telegram.channel",
    rank=10,
)
