"""Find a model's context window and price: in its settings, from its server or in the catalog."""

import asyncio
import logging
import re
from dataclasses import replace

from sayso.adapters import child_process
from sayso.adapters.models import catalog, local_window
from sayso.config.providers import PROVIDERS
from sayso.config.schema import ModelSettings
from sayso.runtime.core import clock
from sayso.runtime.core.values import Json
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.models.router import Facts, Price

log = logging.getLogger(__name__)

RECHECK_SECONDS = 60  # A local server may be restarted with another window.
CACHE_WRITE_FACTOR = 1.25  # Of the input price, at Anthropic and OpenAI.
# Nobody can host these, so a local address that serves one is a proxy, and the model costs money.
_PROPRIETARY = re.compile(
    r"(^|[/.])(gpt-\d|o\d\b|claude-|gemini-|grok-\d|qwen[\d.]*-(plus|max|flash|turbo))"
)


def stated_price(entry: ModelSettings) -> Price | None:
    if (price := entry.price) is None:
        return None
    cached = price.input if price.cached is None else price.cached
    written = price.input * CACHE_WRITE_FACTOR if price.cache_write is None else price.cache_write
    return Price(price.input, price.output, cached, written)


class FactFinder:
    """For one remote model. It keeps what it finds, so most calls return at once."""

    def __init__(self, entry: ModelSettings, adaptations: Adaptations) -> None:
        self._entry, self._adaptations, self._endpoint = entry, adaptations, entry.endpoint
        self._name = entry.model_name
        self._self_hosted = self._endpoint.at_ollama_port or (
            self._endpoint.is_local and not _PROPRIETARY.search(self._name.lower())
        )
        self._lock = asyncio.Lock()
        self._facts = Facts(self._window(None), stated_price(entry))
        self._until = 0.0
        self._told = False  # Whether the server has ever stated a window.
        self._warned: set[str] = set()

    async def __call__(self, load: bool) -> Facts:
        """With `load`, a request is about to be sent, so a local server may load the model."""
        if clock.now() >= self._until:
            async with self._lock:
                if clock.now() >= self._until:
                    await self._refresh(load)
        return self._facts

    async def _refresh(self, load: bool) -> None:
        # Ollama passes the requests for a cloud model on, and they get its full window.
        if self._self_hosted and not self._name.endswith((":cloud", "-cloud")):
            await self._ask_server(load)
        elif self._entry.price and self._entry.context_tokens:
            self._until = float("inf")
        else:
            await self._ask_catalog()

    async def _ask_server(self, load: bool) -> None:
        entry = self._entry
        headers = {"Authorization": f"Bearer {entry.key}"} | entry.plain_headers
        try:
            served = await local_window.served(
                self._endpoint.url, self._name, headers, load_seconds=entry.patience * load
            )
        except local_window.Unreachable:
            return  # The request itself reports that.
        if served is None and (self._told or not self._endpoint.at_ollama_port):
            self._until = clock.now() + RECHECK_SECONDS * (1 if self._told else 10)
            return
        served = served or local_window.Served("Ollama", None)
        tokens = served.tokens
        self._told = self._told or bool(tokens)
        if tokens or (load and served.server == "Ollama"):
            self._until = clock.now() + RECHECK_SECONDS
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
                self._until = clock.now() + RECHECK_SECONDS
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
        self._facts = Facts(self._window(listing["context_tokens"]), price)
        self._until = listing["until"]

    def _window(self, listed: int | None) -> int:
        return (
            self._entry.context_tokens or listed or PROVIDERS[self._entry.provider].context_tokens
        )

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)
