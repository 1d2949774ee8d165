"""The `matrix` channel type: its settings, and how a channel is built from them."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from sayso.config.fields import Secret, Url, reveal
from sayso.config.registry import BuiltInOptions, ChannelSpec

if TYPE_CHECKING:
    from sayso.channels.port import Channel


class MatrixOptions(BuiltInOptions):
    homeserver: Url | None = Field(
        None, description="For Matrix, the homeserver's address, like https://matrix.example.org."
    )
    token: Secret | None = Field(
        None, description="For Matrix, the access token of a login that only Sayso uses."
    )

    @model_validator(mode="after")
    def _require_login(self) -> Self:
        if self.api_base:
            raise ValueError("matrix takes homeserver in place of api_base")
        if missing := [key for key in ("homeserver", "token") if not getattr(self, key)]:
            raise ValueError(f"matrix needs {' and '.join(missing)}")
        return self


def create(name: str, options: MatrixOptions, public_url: str | None) -> "Channel":
    from sayso.channels.matrix.channel import MatrixChannel
    from sayso.channels.matrix.client import Login

    homeserver = (options.homeserver or "").rstrip("/")
    login = Login(homeserver, reveal(options.token).strip(), reveal(options.proxy) or None)
    return MatrixChannel(name, login)


SPEC = ChannelSpec(
    "matrix",
    MatrixOptions,
    create,
    variables={"homeserver": "MATRIX_HOMESERVER", "token": "MATRIX_BOT_TOKEN"},
    console_options={"homeserver": "address", "token": "secret"},
    user_id_pattern=r"@[^\s:,]+:[^\s,]+",
    chat_id_pattern=r"![^\s,]+",
    setup_guides=(Path(__file__).with_name("setup.txt"),),
    module="sayso.channels.matrix.channel",
    extra=("matrix", "nio", "vodozemac"),
    rank=40,
)
