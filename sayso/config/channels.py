"""The [channels.NAME] tables. The keys of a single type are in that type's options class."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, ValidationInfo, model_validator

from sayso.config import registry
from sayso.config.addresses import proxy_passwords
from sayso.config.fields import (
    AnyCase,
    Language,
    Table,
    Text,
    normalize_key,
    reveal,
    secrets_in,
    split_table,
)
from sayso.config.registry import BuiltInOptions, ChannelOptions, ChannelSpec
from sayso.runtime.core.chat_profile import PostsFrom
from sayso.runtime.core.values import FIRST_AGENT, GROUP

MAX_INSTRUCTIONS_CHARACTERS = 20_000


class ChatSettings(Table):
    """The keys of one group chat, under [channels.NAME.chats.ID]."""

    agent: Text | None = None
    instructions: str = Field("", max_length=MAX_INSTRUCTIONS_CHARACTERS)
    workspace: Text | None = None
    mentions_only: bool = False
    posts_from: Annotated[PostsFrom, AnyCase] = "members"


class ChannelSettings(Table):
    """The keys that every type of channel has. `options` holds the keys of this channel's type."""

    type: Annotated[Text, AnyCase]
    agent: Text | None = None
    agents: list[Text] = Field(default_factory=list)
    admins: list[Text] = Field(default_factory=list)
    allow: list[Text] = Field(default_factory=list)
    overhear: int = Field(0, ge=0, le=100)
    language: Language | None = None
    chats: dict[str, ChatSettings] = Field(default_factory=dict)
    _spec: ChannelSpec = PrivateAttr()
    _options: ChannelOptions = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _read_options(
        cls, table: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if not isinstance(table, dict):
            return validate(table)
        type_name = {normalize_key(key): value for key, value in table.items()}.get("type")
        if type_name is None:
            shared, _ = split_table(table, cls.model_fields, registry.channel_option_keys())
            return validate(shared)  # This reports the missing type.
        from_program = (info.context or {}).get("channels", {})
        spec = registry.find_channel(str(type_name).strip().lower(), from_program)
        shared, options = _split_by_type(table, spec)
        settings = validate(shared)
        settings._spec = spec
        settings._options = spec.options.model_validate(options, context=info.context)
        return settings

    @model_validator(mode="after")
    def _check_people(self) -> Self:
        if "*" in self.admins:
            raise ValueError('admins cannot be "*". List their ids; /whoami shows them')
        for key, users in (("admins", self.admins), ("allow", self.allow)):
            for user in users:
                if not (user.startswith(GROUP) or self.is_group_id(user)):
                    self.check_user_id(key, user)
        return self

    def is_group_id(self, name: str) -> bool:
        """Whether this is the id of one of the platform's own groups."""
        pattern = self._spec.group_id_pattern
        return bool(pattern and re.fullmatch(pattern, name))

    def check_user_id(self, key: str, user: str) -> None:
        """Refuse a handle such as @ann, or several ids in one string, which would match nobody."""
        if user != "*" and not re.fullmatch(self._spec.user_id_pattern, user):
            raise ValueError(f"{key}: {user!r} is not one person's id. /whoami shows theirs")

    def check_chat_id(self, key: str, chat: str) -> None:
        """Refuse a name such as #ops, or a person's id, which would match no group chat."""
        if not re.fullmatch(self._spec.chat_id_pattern, chat):
            raise ValueError(
                f"{key}: {chat!r} is not a group chat's id. Send /whoami in the chat to see its id"
            )

    @property
    def spec(self) -> ChannelSpec:
        return self._spec

    @property
    def options(self) -> ChannelOptions:
        return self._options

    @property
    def offered_agents(self) -> tuple[int | str, ...]:
        """The agents that this channel's people may use. The first answers by default."""
        return (self.agent or FIRST_AGENT, *self.agents)

    @property
    def uses_webhook(self) -> bool:
        return isinstance(self._options, BuiltInOptions) and self._options.uses_webhook

    def webhook_problem(self, public_url: str | None) -> str | None:
        if isinstance(self._options, BuiltInOptions) and self._options.uses_webhook:
            return self._options.webhook_problem(public_url)
        return None

    @property
    def secrets(self) -> list[str]:
        proxy = self._options.proxy if isinstance(self._options, BuiltInOptions) else None
        return [*secrets_in(self._options), *proxy_passwords([reveal(proxy)])]


def _split_by_type(
    table: dict[str, Any], spec: ChannelSpec
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a table into its shared keys and its options, and refuse any other key."""
    shared_keys, own_keys = ChannelSettings.model_fields, spec.options.model_fields
    if taken := own_keys.keys() & shared_keys.keys():
        raise ValueError(
            f"the type {spec.name} has an option {min(taken)}, a key that is Sayso's own"
        )
    if not issubclass(spec.options, BuiltInOptions):
        return split_table(table, shared_keys, own_keys, elsewhere=False)
    # Another platform's key gets a clearer error than an unknown key. It may be set to false.
    shared, options = split_table(table, shared_keys, registry.channel_option_keys())
    for key in [key for key in options if normalize_key(key) not in own_keys]:
        if options.pop(key) not in (None, False):
            takes = ", ".join(name for name in own_keys if name not in BuiltInOptions.model_fields)
            raise ValueError(
                f"{normalize_key(key)} is not a key of {spec.name}, which takes {takes}"
            )
    return shared, options
