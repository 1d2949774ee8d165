"""`[channels.NAME]`, for our own platforms and for the types that other packages add."""

import re
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from sayso.config.addresses import Proxy, proxy_passwords
from sayso.config.fields import (
    AnyCase,
    Language,
    Secret,
    Table,
    Text,
    UnknownKey,
    Url,
    secrets_in,
)

# The keys of every type.
SHARED = ("type", "agent", "agents", "admins", "allow", "overhear", "language")
_USER_IDS = {"telegram": r"-?[0-9]+", "discord": r"[0-9]+", "slack": r"[UWB](?![a-z.]+$)[\w-]+"}
# Our own types: the keys that each needs, and the variables that stand in for them.
TOKEN_VARIABLES = {
    "telegram": {"token": "TELEGRAM_BOT_TOKEN"},
    "slack": {"bot_token": "SLACK_BOT_TOKEN", "app_token": "SLACK_APP_TOKEN"},
    "discord": {"token": "DISCORD_BOT_TOKEN"},
}
_MAY_HAVE = {
    "telegram": ["webhook"],
    "slack": ["webhook", "signing_secret"],
    "discord": ["gateway_url"],
}


class ChannelOptions(Table):
    """Public. The base of an added channel's own settings. Each `SecretStr` in it is masked."""


class ChannelSettings(Table):
    type: Annotated[Text, AnyCase]
    token: Secret | None = None
    bot_token: Secret | None = None
    app_token: Secret | None = None
    webhook: bool = False
    signing_secret: Secret | None = None
    proxy: Proxy | None = None
    api_base: Url | None = None
    gateway_url: Url | None = None
    agent: Text | None = None
    agents: list[Text] = Field(default_factory=list)
    admins: list[Text] = Field(default_factory=list)
    allow: list[Text] = Field(default_factory=list)
    overhear: int = Field(0, ge=0, le=100)
    language: Language | None = None
    _added: tuple[Any, ChannelOptions] | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _own_keys_go_to_an_added_type(
        cls, table: Any, read: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        keys = {key.strip().lower(): key for key in table} if isinstance(table, dict) else {}
        kind = str(table[keys["type"]]).strip().lower() if "type" in keys else None
        if kind is None or kind in TOKEN_VARIABLES:
            return read(table)
        added = _added_type(kind, (info.context or {}).get("channels", {}))
        if unknown := keys.keys() - (known := [*SHARED, *added.Options.model_fields]):
            raise UnknownKey(keys[min(unknown)], known, elsewhere=False)
        own = {key: value for key, value in table.items() if key.strip().lower() not in SHARED}
        settings = read({key: value for key, value in table.items() if key not in own})
        settings._added = added, added.Options.model_validate(own, context=info.context)
        return settings

    @model_validator(mode="after")
    def _keys_fit_the_type(self) -> Self:
        takes = [*TOKEN_VARIABLES.get(self.type, ()), *_MAY_HAVE.get(self.type, ())]
        for key in ("token", "bot_token", "app_token", "gateway_url", "webhook", "signing_secret"):
            if getattr(self, key) and key not in takes:
                raise ValueError(
                    f"{key} is not a key of {self.type}, which takes {', '.join(takes)}"
                )
        if missing := [key for key in self._needs if not getattr(self, key)]:
            instead = ", or webhook = true" * (
                missing == ["app_token"] and bool(self.signing_secret)
            )
            raise ValueError(f"{self.type} needs {' and '.join(missing)}{instead}")
        if "*" in self.admins:
            raise ValueError('admins cannot be "*". List their ids; /whoami shows them')
        for key in ("admins", "allow"):
            for user in getattr(self, key):
                self.check_user_id(key, user)
        return self

    def check_user_id(self, key: str, user: str) -> None:
        """A handle such as @ann, or several ids in one string, would silently match nobody."""
        if user != "*" and not re.fullmatch(_USER_IDS.get(self.type, "(?s).*"), user):
            raise ValueError(f"{key}: {user!r} is not one person's id. /whoami shows theirs")

    @property
    def _needs(self) -> list[str]:
        if self.type == "slack" and self.webhook:
            return ["bot_token", "signing_secret"]
        return list(TOKEN_VARIABLES.get(self.type, ()))

    @property
    def added(self) -> tuple[Any, ChannelOptions] | None:
        """For a type that is not ours: its class, and its own settings."""
        return self._added

    @property
    def tokens(self) -> dict[str, str]:
        return {key: getattr(self, key).get_secret_value() for key in self._needs}

    @property
    def secrets(self) -> list[str]:
        proxy = self.proxy.get_secret_value() if self.proxy else ""
        return [*secrets_in((self, self._added)), *proxy_passwords([proxy])]


def _added_type(kind: str, given: Mapping[str, Any]) -> Any:
    """Only a type that the settings name is imported."""
    found = {name.lower(): added for name, added in given.items()}.get(kind)
    if found is None:
        installed = entry_points(group="sayso.channels")
        points = [point for point in installed if point.name.lower() == kind]
        if not points:
            names = ", ".join([*TOKEN_VARIABLES, *given, *sorted(installed.names)])
            raise ValueError(
                f"there is no type {kind!r}. Install its package, or choose from: {names}"
            )
        if len(targets := sorted({point.value for point in points})) > 1:
            raise ValueError(f"{' and '.join(targets)} both claim the type {kind}. Uninstall one")
        try:
            found = points[0].load()
        except (Exception, SystemExit) as error:
            raise ValueError(
                f"the type {kind} is installed, but {points[0].value} does not load: "
                f"{type(error).__name__}: {error}"
            ) from None
    options = getattr(found, "Options", None)
    if not (isinstance(options, type) and issubclass(options, ChannelOptions)):
        raise ValueError(
            f"the type {kind} must be a sayso.Channel whose Options is a sayso.ChannelOptions"
        )
    if taken := options.model_fields.keys() & SHARED:
        raise ValueError(f"the type {kind} has an option {min(taken)}, a key that is Sayso's own")
    return found
