"""Build the configured models, and find each model's context window and price."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from sayso.adapters import child_process
from sayso.adapters.models import catalog, local_window
from sayso.adapters.models.missing import NoModel
from sayso.config import Settings
from sayso.config.endpoints import endpoint
from sayso.config.models import ModelSettings
from sayso.config.registry import HostedProvider
from sayso.datadir import CannotStart
from sayso.runtime.core import clock
from sayso.runtime.core.values import Json, digest
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.models.router import ModelFacts, Models, Price
from sayso.runtime.ports.model import Model, ModelError
from sayso.runtime.tools.toolbox import SourceStatus, Toolbox

log = logging.getLogger(__name__)

RECHECK_SECONDS = 60  # A local server may be restarted with another window.
CACHE_WRITE_FACTOR = 1.25  # Of the input price, at Anthropic and OpenAI.
# These models cannot be self-hosted. A local address that serves one is a proxy, and the model
# costs money.
_PROPRIETARY = re.compile(
    r"(^|[/.])(gpt-\d|o\d\b|claude-|gemini-|grok-\d|qwen[\d.]*-(plus|max|flash|turbo))"
)


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model's client, with the settings that it was built from and what is known about it."""

    entry: ModelSettings
    model: Model
    adaptations: Adaptations
    finder: "FactFinder | None"


async def load_models(
    settings: Settings, say: Callable[[str], None], earlier: Mapping[str, LoadedModel]
) -> dict[str, LoadedModel]:
    """Build the models. Each earlier one whose settings are unchanged is used again."""
    loaded = {}
    async with contextlib.AsyncExitStack() as on_error:
        for name, entry in settings.models.items():
            if name in earlier and earlier[name].entry == entry:
                loaded[name] = earlier[name]
                continue
            adaptations = Adaptations(_fingerprint(entry))
            try:
                if name == "default" and settings.lacks_model:
                    model = await _model_for_none(entry, settings, say, is_start=not earlier)
                else:
                    model = await create_model(entry, settings, say, adaptations)
            except ModelError as error:
                raise CannotStart(str(error)) from None
            on_error.push_async_callback(model.close)
            is_hosted = isinstance(entry.spec, HostedProvider)
            finder = FactFinder(entry, adaptations) if is_hosted else None
            loaded[name] = LoadedModel(entry, model, adaptations, finder)
        on_error.pop_all()
    return loaded


async def _model_for_none(
    entry: ModelSettings, settings: Settings, say: Callable[[str], None], *, is_start: bool
) -> Model:
    """Start the embedded model if that works. Otherwise go on, so that the console can add one."""
    if is_start:  # A later change must not wait for a download.
        try:
            return await create_model(entry, settings, say)
        except ModelError as error:
            say(f"{error} Or add a model in the console.")
    return NoModel()


def router(loaded: Mapping[str, LoadedModel]) -> Models:
    entries = {name: each.entry for name, each in loaded.items()}
    return Models(
        {name: each.model for name, each in loaded.items()},
        {name: entry.fallback for name, entry in entries.items() if entry.fallback},
        {name: price for name, entry in entries.items() if (price := stated_price(entry))},
        {name: each.finder for name, each in loaded.items() if each.finder},
        {name: each.adaptations for name, each in loaded.items()},
        {name: entry.spec.trace_name or entry.provider for name, entry in entries.items()},
    )


def announce(loaded: Mapping[str, LoadedModel], say: Callable[[str], None]) -> None:
    default = loaded["default"]
    provider = "" if isinstance(default.model, NoModel) else f" ({default.entry.provider})"
    say(f"Model: {default.model.name}{provider}")
    others = [f"{name} ({each.model.name})" for name, each in loaded.items() if name != "default"]
    if others:
        say(f"Also, for /model and for agents: {', '.join(others)}")


async def create_model(
    entry: ModelSettings,
    settings: Settings,
    say: Callable[[str], None],
    adaptations: Adaptations | None = None,
) -> Model:
    if isinstance(provider := entry.spec, HostedProvider):
        return provider.create(entry, adaptations)
    return await provider.start(entry, settings.data_dir / "models", say)


def _fingerprint(entry: ModelSettings) -> str:
    """A digest of the settings that a model's stored adaptations depend on. It holds no secret."""
    ignored = {"api_key", "headers", "base_url", "fallback", "price", "timeout"}
    address = entry.base_url and endpoint(entry.base_url).url
    shared = entry.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
    return digest(address, shared | entry.options.model_dump(mode="json", exclude_defaults=True))


def refused_tools(models: Mapping[str, Model], toolbox: Toolbox) -> Iterator[SourceStatus]:
    """A condition for each tool whose schema some model has refused."""
    from sayso.adapters.models.remote import RemoteModel

    remote = {name: model for name, model in models.items() if isinstance(model, RemoteModel)}
    for name, tool in toolbox.items():
        if refusing := [key for key, model in remote.items() if model.refuses(tool.spec)]:
            problem = f"The model {', '.join(refusing)} refuses its schema, and goes without it."
            yield SourceStatus("tool", name, "", problem, tool.tenants)


def stated_price(entry: ModelSettings) -> Price | None:
    if (price := entry.price) is None:
        return None
    cached = price.input if price.cached is None else price.cached
    written = price.input * CACHE_WRITE_FACTOR if price.cache_write is None else price.cache_write
    return Price(price.input, price.output, cached, written)


class FactFinder:
    """Finds a hosted model's context window and price, and caches them.

    They come from the model's settings, from its server or from the price catalog.
    """

    def __init__(self, entry: ModelSettings, adaptations: Adaptations) -> None:
        self._entry, self._adaptations, self._endpoint = entry, adaptations, entry.endpoint
        self._name = entry.model_name
        self._self_hosted = self._endpoint.at_ollama_port or (
            self._endpoint.is_local and not _PROPRIETARY.search(self._name.lower())
        )
        self._lock = asyncio.Lock()
        self._facts = ModelFacts(self._window(None), stated_price(entry))
        self._valid_until = 0.0
        self._window_stated = False  # Whether the server has ever stated a window.
        self._warned: set[str] = set()

    async def __call__(self, load: bool) -> ModelFacts:
        """With `load`, a request is about to be sent, so a local server may load the model."""
        if clock.now() >= self._valid_until:
            async with self._lock:
                if clock.now() >= self._valid_until:
                    await self._refresh(load)
        return self._facts

    async def _refresh(self, load: bool) -> None:
        # Ollama forwards the requests for a cloud model, and those get the model's full window.
        if self._self_hosted and not self._name.endswith((":cloud", "-cloud")):
            await self._ask_server(load)
        elif self._entry.price and self._entry.context_tokens:
            self._valid_until = float("inf")
        else:
            await self._ask_catalog()

    async def _ask_server(self, load: bool) -> None:
        entry = self._entry
        headers = {"Authorization": f"Bearer {entry.key}"} | entry.request_headers
        try:
            served = await local_window.fetch_window(
                self._endpoint.url, self._name, headers, load_seconds=entry.effective_timeout * load
            )
        except local_window.Unreachable:
            return  # The model request itself will report this.
        if served is None and (self._window_stated or not self._endpoint.at_ollama_port):
            self._valid_until = clock.now() + RECHECK_SECONDS * (1 if self._window_stated else 10)
            return
        served = served or local_window.ServedWindow("Ollama", None)
        tokens = served.tokens
        self._window_stated = self._window_stated or bool(tokens)
        if tokens or (load and served.server == "Ollama"):
            self._valid_until = clock.now() + RECHECK_SECONDS
        if tokens and tokens < (entry.context_tokens or 0):
            self._warn(
                f"{served.server} serves {self._name} with a window of {tokens:,} tokens, so Sayso "
                f"uses that in place of context_tokens = {entry.context_tokens}."
            )
        if not tokens and load and served.server == "Ollama" and not entry.context_tokens:
            tokens = local_window.OLLAMA_DEFAULT
        if tokens and tokens <= local_window.OLLAMA_DEFAULT and served.server == "Ollama":
            self._warn(
                f"A window of {tokens:,} tokens leaves {self._name} little room for tool results. "
                "Start Ollama with OLLAMA_CONTEXT_LENGTH=16384 or more."
            )
        if tokens:
            window = min(tokens, entry.context_tokens or tokens)
            self._facts = replace(self._facts, context_tokens=window)

    async def _ask_catalog(self) -> None:
        listing: Json | None = self._adaptations.get("listing")
        if listing is None:
            try:
                listing = await catalog.look_up(self._name, self._endpoint.url, clock.now())
            except (child_process.Unreadable, OSError) as error:
                self._warn(f"The price of {self._name} could not be looked up: {error}")
                self._valid_until = clock.now() + RECHECK_SECONDS
                return
            self._adaptations.put("listing", listing, listing["until"] - clock.now())
        price = stated_price(self._entry)
        if price is None and listing["tiers"]:
            base, *higher = (Price(**tier) for tier in listing["tiers"])
            price = replace(base, tiers=tuple(higher))
        if price is None:
            self._warn(
                f"No price is known for {self._name}, so only the token budgets limit it. "
                "Set its price to count it in the money budgets."
            )
        self._facts = ModelFacts(self._window(listing["context_tokens"]), price)
        self._valid_until = listing["until"]

    def _window(self, listed: int | None) -> int:
        return self._entry.context_tokens or listed or self._entry.hosted.context_tokens

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)
