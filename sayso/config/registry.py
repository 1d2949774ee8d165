"""The registry of channel types and model providers.

A built-in platform is a folder in `sayso/channels`, and a provider is a folder in
`sayso/adapters/models`. The folder's `spec.py` sets `SPEC` to a `ChannelSpec` or a `Provider`.
The settings, the JSON Schema, `sayso init` and the wiring know it only through that value.

Every `spec.py` is imported whenever settings are read, along with its folder's `__init__.py`.
Both must therefore be quick to import: a spec imports its SDK inside the function that needs it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from sayso.config.addresses import Proxy
from sayso.config.fields import Table, Url

if TYPE_CHECKING:
    from sayso.config.models import ModelSettings
    from sayso.runtime.core.diagnostics import Finding
    from sayso.runtime.models.adaptations import Adaptations
    from sayso.runtime.ports.model import Model


def _discover(package: str) -> dict[str, Any]:
    """The specs in a package's folders, by name and in order of rank.

    Folders are searched, rather than entry points, so that a checkout needs no reinstall.
    """
    roots = import_module(package).__path__
    folders = [file.parent.name for root in roots for file in Path(root).glob("*/spec.py")]
    specs = [import_module(f"{package}.{folder}.spec").SPEC for folder in folders]
    return {spec.name: spec for spec in sorted(specs, key=lambda spec: (spec.rank, spec.name))}


class ChannelOptions(Table):
    """Public. The base class of a channel type's own settings. Each `SecretStr` is masked."""


class BuiltInOptions(ChannelOptions):
    """The base class of a built-in platform's settings. Editors show each field's description."""

    proxy: Proxy | None = Field(
        None,
        description='An http://, https:// or socks5:// proxy for this channel, or "off". '
        "Default: HTTPS_PROXY and the related variables.",
    )
    api_base: Url | None = Field(
        None, description="Where the platform's API is. Default: its usual address."
    )

    @property
    def uses_webhook(self) -> bool:
        return False

    def webhook_problem(self, public_url: str | None) -> str | None:
        """Why the webhook cannot work with this `[server] public_url`, or None if it can."""
        return None


@dataclass(frozen=True)
class ChannelSpec:
    """A value of a channel's `type`: a built-in platform or a plug-in."""

    name: str
    options: type[ChannelOptions]
    # Builds the `Channel` from its name, its options and the gateway's public URL.
    create: Callable[[str, Any, str | None], object] = field(compare=False)
    # The environment variable for each required option. `sayso init` asks for these, and setting
    # them starts a channel without any settings file.
    variables: Mapping[str, str] = field(default_factory=dict)
    # The options that the console may set, beside `proxy`. None may name a local file or program.
    # A secret is stored encrypted, and is discarded when an address changes.
    console_options: Mapping[str, Literal["secret", "address", "switch"]] = field(
        default_factory=dict
    )
    user_id_pattern: str = "(?s).*"
    chat_id_pattern: str = r"[^#\s]\S*"  # For the id of a group chat.
    group_id_pattern: str | None = None  # For a platform that has groups of its own.
    setup_guides: tuple[Path, ...] = ()  # Text files that `sayso init` prints before it asks.
    rank: int = 100  # Lower ranks are listed first.
    module: str | None = None  # The module that `create` imports, if importing it is slow.
    # The name of the extra that the channel needs, and then the modules that the extra installs.
    extra: tuple[str, ...] = ()


@cache
def built_in_channels() -> dict[str, ChannelSpec]:
    return _discover("sayso.channels")


def channel_option_keys() -> list[str]:
    """The option keys of all built-in platforms together."""
    specs = built_in_channels().values()
    return list(dict.fromkeys(key for spec in specs for key in spec.options.model_fields))


def find_channel(name: str, from_program: Mapping[str, Any]) -> ChannelSpec:
    """Find a type among the built-in platforms, an embedding program's classes and the plug-ins.

    Raises `ValueError` if the type is unknown or broken.
    """
    if spec := built_in_channels().get(name):
        return spec
    channel_class = {key.lower(): value for key, value in from_program.items()}.get(name)
    if channel_class is None:
        channel_class = _load_plugin(name, [*built_in_channels(), *from_program])
    options = getattr(channel_class, "Options", None)
    if not (isinstance(options, type) and issubclass(options, ChannelOptions)):
        raise ValueError(
            f"the type {name} must be a sayso.Channel whose Options is a sayso.ChannelOptions"
        )
    return ChannelSpec(name, options, lambda channel, values, _: channel_class(channel, values))


def _load_plugin(name: str, other_types: list[str]) -> Any:
    """Import the class of one plug-in. Plug-ins that the settings do not name are not imported."""
    installed = entry_points(group="sayso.channels")
    points = [point for point in installed if point.name.lower() == name]
    if not points:
        names = ", ".join([*other_types, *sorted(installed.names)])
        raise ValueError(f"there is no type {name!r}. Install its package, or choose from: {names}")
    if len(targets := sorted({point.value for point in points})) > 1:
        raise ValueError(f"{' and '.join(targets)} both claim the type {name}. Uninstall one")
    try:
        return points[0].load()
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"the type {name} is installed, but {points[0].value} does not load: "
            f"{type(error).__name__}: {error}"
        ) from None


class Provider(ABC):
    """A value of a model's `provider`. Subclass `HostedProvider` or `LocalProvider`."""

    name: str
    description: str  # For editors. It completes a sentence that begins with the name.
    menu_line: str  # For the menu of `sayso init`.
    options: type[Table] = Table  # The keys that it takes beside those of `ModelSettings`.
    trace_name: str | None = None  # Its name in traces, if that differs from `name`.
    rank: int = 100  # Lower ranks are listed first, and are preferred when several have a key.

    def validate(self, model: "ModelSettings") -> None:
        """Raise `ValueError` if these settings do not suit this provider."""
        return


class HostedProvider(Provider):
    """A provider whose models are reached over HTTP."""

    default_model: str
    model_prefix: str  # How the names of its models begin.
    context_tokens: int  # The window to assume when nothing else states it.
    addresses: tuple[str, ...]  # Its own servers. The first is the default.
    operations: tuple[str, ...]  # The paths of its API that a pasted address may end in.
    regions: tuple[str, ...] = ()  # The values of its `region` option. The first is the default.
    is_default = False  # Whether it serves a table that implies no other provider.

    @property
    def key_variable(self) -> str:
        return f"{self.name.upper()}_API_KEY"

    @property
    def url_variable(self) -> str:
        return f"{self.name.upper()}_BASE_URL"

    def recognizes(self, base_url: str) -> bool:
        """Whether this address implies this provider, in a table that names no provider."""
        return False

    def address(self, model: "ModelSettings") -> str:
        return model.base_url or self.addresses[0]

    def client_arguments(self, model: "ModelSettings") -> dict[str, Any]:
        """The constructor arguments that the model classes of all hosted providers take."""
        return {
            "base_url": model.address,
            "query": dict(model.endpoint.query),
            "api_key": model.key,
            "headers": model.request_headers,
            "context_tokens": model.context_tokens or self.context_tokens,
            "timeout": model.effective_timeout,
            "vision": model.vision,
        }

    def listing(self, model: "ModelSettings") -> tuple[str, dict[str, str]]:
        """The address and the headers of the request that lists the server's models."""
        key = {"Authorization": f"Bearer {model.key}"} if model.api_key else {}
        return f"{model.address}/models", key | model.request_headers

    @abstractmethod
    def create(self, model: "ModelSettings", adaptations: "Adaptations | None") -> "Model": ...


class LocalProvider(Provider):
    """A provider that runs its models on this machine, and needs no key."""

    @abstractmethod
    async def start(
        self, model: "ModelSettings", folder: Path, say: Callable[[str], None]
    ) -> "Model":
        """Start the model, keeping its files in `folder`. Raises `ModelError`."""

    @abstractmethod
    def diagnose(self) -> "Finding":
        """Check for `sayso doctor` that a model could start, without starting one."""


@cache
def providers() -> dict[str, HostedProvider | LocalProvider]:
    return _discover("sayso.adapters.models")


def hosted_providers() -> dict[str, HostedProvider]:
    return {name: spec for name, spec in providers().items() if isinstance(spec, HostedProvider)}


def default_provider() -> HostedProvider:
    return next(spec for spec in hosted_providers().values() if spec.is_default)


def local_provider() -> LocalProvider:
    """The provider to use when there is no key."""
    return next(spec for spec in providers().values() if isinstance(spec, LocalProvider))


def provider_option_keys() -> list[str]:
    """The option keys of all providers together."""
    specs = providers().values()
    return list(dict.fromkeys(key for spec in specs for key in spec.options.model_fields))
