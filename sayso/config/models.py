"""The [models.NAME] tables. The keys of a single provider are in that provider's options class."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from sayso.config import registry
from sayso.config.endpoints import ApiUrl, Endpoint, endpoint
from sayso.config.fields import (
    SECRET_NAME,
    AnyCase,
    Count,
    Duration,
    HeaderValue,
    Secret,
    Table,
    Text,
    normalize_key,
    secrets_in,
    split_table,
)
from sayso.config.registry import HostedProvider, LocalProvider

HOSTED_TIMEOUT = 120
LOCAL_TIMEOUT = 600  # A CPU can read a long prompt for minutes before it writes a word.
_RESERVED_PARAMETERS = {"model", "messages", "input", "system", "tools", "stream"}
_RESERVED_HEADERS = {"host", "content-length", "content-type", "transfer-encoding"}
_CREDENTIAL = re.compile(r"(?:bearer|basic|token|key|api-?key) (\S+)", re.IGNORECASE)


def _on_or_off(value: object) -> object:
    return ("on" if value else "off") if isinstance(value, bool) else value


def _check_provider(name: str) -> str:
    if name not in registry.providers():
        *others, last = map(repr, registry.providers())
        raise ValueError(f"Input should be {', '.join(others)} or {last}")
    return name


_Effort = Literal["off", "on", "low", "medium", "high"]
Thinking = Annotated[_Effort, AnyCase, BeforeValidator(_on_or_off, _Effort | bool)]
Money = Annotated[float, Field(ge=0, le=10**9, allow_inf_nan=False)]
ProviderName = Annotated[str, AnyCase, AfterValidator(_check_provider)]


class PriceSettings(Table):
    input: Money
    output: Money
    cached: Money | None = None
    cache_write: Money | None = None


class ModelSettings(Table):
    """The keys that every provider has. `options` holds the keys of this model's provider."""

    provider: ProviderName = Field(default_factory=lambda: registry.default_provider().name)
    name: Text | None = None
    base_url: ApiUrl | None = None
    api_key: Secret | None = None
    headers: dict[Text, HeaderValue] = Field(default_factory=dict)
    context_tokens: Annotated[Count, Field(ge=1024)] | None = None
    timeout: Duration | None = None
    fallback: Text | None = None
    thinking: Thinking | None = None
    max_tokens: Count | None = None
    vision: bool | None = None
    price: PriceSettings | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)
    _options: Table = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _read_options(
        cls, table: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if not isinstance(table, dict):
            return validate(table)
        shared, options = split_table(table, cls.model_fields, registry.provider_option_keys())
        options = {key: value for key, value in options.items() if value is not None}
        settings = validate(shared)
        for key in options:
            _check_option(normalize_key(key), settings.provider)
        settings._options = settings.spec.options.model_validate(options, context=info.context)
        return settings

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        self.spec.validate(self)
        if self.max_tokens and self.context_tokens and self.max_tokens >= self.context_tokens:
            raise ValueError("max_tokens leaves no room in context_tokens for a question. Lower it")
        if taken := self.parameters.keys() & _RESERVED_PARAMETERS:
            raise ValueError(f"parameters cannot hold {min(taken)}, which Sayso sets itself")
        for name in self.headers:
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or name.lower() in _RESERVED_HEADERS:
                raise ValueError(f"headers cannot hold {name!r}")
        if isinstance(self.spec, HostedProvider):
            _check_operation(self.endpoint.operation, self.provider)
        return self

    @property
    def spec(self) -> HostedProvider | LocalProvider:
        return registry.providers()[self.provider]

    @property
    def options(self) -> Any:
        """An instance of the provider's options class."""
        return self._options

    @property
    def hosted(self) -> HostedProvider:
        """The provider, for code that deals only with hosted models."""
        return registry.hosted_providers()[self.provider]

    @property
    def endpoint(self) -> Endpoint:
        return endpoint(self.hosted.address(self))

    @property
    def address(self) -> str:
        return self.endpoint.url

    @property
    def model_name(self) -> str:
        return self.name or self.hosted.default_model

    @property
    def effective_timeout(self) -> float:
        """The longest silence to wait through in a reply, in seconds."""
        return self.timeout or (LOCAL_TIMEOUT if self.endpoint.is_local else HOSTED_TIMEOUT)

    @property
    def key(self) -> str:
        """The API key, or a placeholder. Without one, an SDK would take the environment's key."""
        return self.api_key.get_secret_value() if self.api_key else "none"

    @property
    def request_headers(self) -> dict[str, str]:
        # An SDK replaces one of its own headers only if the name has the SDK's capitalization.
        names = {"authorization": "Authorization", "x-api-key": "X-Api-Key"}
        given = {names.get(k.lower(), k): v.get_secret_value() for k, v in self.headers.items()}
        return (self.endpoint.key_headers(self.key) if self.api_key else {}) | given

    @property
    def secrets(self) -> list[str]:
        """The secret options, the token after "Bearer" in a header, and a key in the URL."""
        query = endpoint(self.base_url).query if self.base_url else ()
        tokens = (_CREDENTIAL.fullmatch(v.get_secret_value()) for v in self.headers.values())
        named = [value for name, value in query if SECRET_NAME.search(name)]
        return [*secrets_in(self._options), *named, *(token[1] for token in tokens if token)]


def _check_option(key: str, provider: str) -> None:
    """Refuse an option that belongs to other providers."""
    owners = [p.name for p in registry.providers().values() if key in p.options.model_fields]
    if provider in owners:
        return
    if len(owners) == 1:
        raise ValueError(f'{key} goes only with provider = "{owners[0]}"')
    raise ValueError(f'{key} does not go with provider = "{provider}"')


def _check_operation(operation: str | None, provider: str) -> None:
    """Refuse a pasted address that ends in an operation of another provider's API."""
    owners = [p.name for p in registry.hosted_providers().values() if operation in p.operations]
    if owners and provider not in owners:
        raise ValueError(f'base_url ends in /{operation}, which needs provider = "{owners[0]}"')
