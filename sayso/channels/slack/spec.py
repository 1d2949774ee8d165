"""The `slack` channel type: its settings, and how a channel is built from them."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from sayso.config.fields import Secret, reveal
from sayso.config.registry import BuiltInOptions, ChannelSpec

if TYPE_CHECKING:
    from sayso.channels.port import Channel

MANIFEST = Path(__file__).with_name("manifest.yaml")


class SlackOptions(BuiltInOptions):
    bot_token: Secret | None = Field(None, description="Slack's bot token, xoxb-…")
    app_token: Secret | None = Field(None, description="Slack's app-level token, xapp-…")
    webhook: bool = Field(
        False, description="Have Slack post its events to /api/v1/channels/NAME/events."
    )
    signing_secret: Secret | None = Field(
        None, description="Slack's signing secret, which a webhook needs in place of app_token."
    )

    @model_validator(mode="after")
    def _require_tokens(self) -> Self:
        required = ("bot_token", "signing_secret" if self.webhook else "app_token")
        missing = [key for key in required if not getattr(self, key)]
        if missing == ["app_token"] and self.signing_secret:
            raise ValueError("slack needs app_token, or webhook = true")
        if missing:
            raise ValueError(f"slack needs {' and '.join(missing)}")
        return self

    @property
    def uses_webhook(self) -> bool:
        return self.webhook


def create(name: str, options: SlackOptions, public_url: str | None) -> "Channel":
    from sayso.channels.slack.channel import SlackChannel

    return SlackChannel(
        name,
        bot_token=reveal(options.bot_token),
        app_token="" if options.webhook else reveal(options.app_token),
        signing_secret=reveal(options.signing_secret) if options.webhook else None,
        api_base=options.api_base,
        proxy=reveal(options.proxy) or None,
    )


SPEC = ChannelSpec(
    "slack",
    SlackOptions,
    create,
    variables={"bot_token": "SLACK_BOT_TOKEN", "app_token": "SLACK_APP_TOKEN"},
    console_options={
        "bot_token": "secret",
        "app_token": "secret",
        "signing_secret": "secret",
        "webhook": "switch",
        "api_base": "address",
    },
    user_id_pattern=r"[UWB](?![a-z.]+$)[\w-]+",
    chat_id_pattern=r"[CG][A-Z0-9]+",
    group_id_pattern=r"S[A-Z0-9]+",
    setup_guides=(MANIFEST, Path(__file__).with_name("setup.txt")),
    module="sayso.channels.slack.channel",
    rank=20,
)
