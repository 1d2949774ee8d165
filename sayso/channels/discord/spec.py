"""The `discord` channel type: its settings, and how a channel is built from them."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from sayso.config.fields import Secret, Url, reveal
from sayso.config.registry import BuiltInOptions, ChannelSpec

if TYPE_CHECKING:
    from sayso.channels.port import Channel


class DiscordOptions(BuiltInOptions):
    token: Secret | None = Field(
        None, description="For Discord, the token from the developer portal's Bot page."
    )
    gateway_url: Url | None = Field(
        None, description="Where Discord's gateway is. Default: its usual address."
    )

    @model_validator(mode="after")
    def _require_token(self) -> Self:
        if not self.token:
            raise ValueError("discord needs token")
        return self


def create(name: str, options: DiscordOptions, public_url: str | None) -> "Channel":
    from sayso.channels.discord.channel import DiscordChannel

    return DiscordChannel(
        name,
        token=reveal(options.token),
        api_base=options.api_base,
        gateway_url=options.gateway_url,
        proxy=reveal(options.proxy) or None,
    )


SPEC = ChannelSpec(
    "discord",
    DiscordOptions,
    create,
    variables={"token": "DISCORD_BOT_TOKEN"},
    console_options={"token": "secret", "api_base": "address", "gateway_url": "address"},
    user_id_pattern=r"[0-9]+",
    chat_id_pattern=r"[0-9]+",
    group_id_pattern=r"role:[0-9]+",
    setup_guides=(Path(__file__).with_name("setup.txt"),),
    module="sayso.channels.discord.channel",
    rank=30,
)
